"""Processes, files and the cache folder: the only ways in which kbuild touches the machine."""
