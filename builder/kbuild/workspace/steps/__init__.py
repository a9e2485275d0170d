"""Runs each compile as separate steps, and takes those that it can from a cache."""
