cmake_minimum_required(VERSION 3.25)
project(tiles LANGUAGES CXX CUDA)
include(Kbuild)
kbuild_add_extension(_C TILELANG SOURCES by_hand.cpp by_hand.cu)
