cmake_minimum_required(VERSION 3.25)
project(kbuild_kernels LANGUAGES CXX CUDA)
include(Kbuild)

kbuild_add_extension(_C SOURCES bindings/*.cpp kernels/*.cu)
target_include_directories(_C PRIVATE .)
target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
