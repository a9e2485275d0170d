"""TileLang's side of a build: scripts for the sandbox, headers for generated code, and modules for a wheel.

The Python files are copied as one package under another name, so they import each other relatively.
"""
