cmake_minimum_required(VERSION 3.25)
project(@PACKAGE@ LANGUAGES CXX CUDA)
include(Kbuild)

kbuild_add_extension(_C SOURCES kernels/*.cpp kernels/*.cu)

# Sources for some GPUs only:
# kbuild_sources(_C FAMILIES 90 DEFINE HAVE_HOPPER SOURCES kernels/hopper/*.cu)
