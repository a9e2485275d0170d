"""Compiles TileLang kernels ahead of time, as operators for the cmake backend or into a pep517 package."""
