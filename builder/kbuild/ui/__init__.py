"""Rendering. Text from wheels, recipes and compilers stays text: it is never markup, an escape or a command."""
