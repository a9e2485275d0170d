"""Runners turn the description of a sandbox into an argument list."""
