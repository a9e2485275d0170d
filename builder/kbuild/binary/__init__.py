"""Readers of ELF files and GPU code. They take their input as hostile, and never run it."""
