from ._kbuild_guard import load_library

load_library("_C")
