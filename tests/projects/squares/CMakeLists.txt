cmake_minimum_required(VERSION 3.26)
set(CMAKE_CUDA_ARCHITECTURES native)
project(squares LANGUAGES CXX CUDA)
find_package(Torch REQUIRED)

add_library(_C MODULE csrc/ops.cpp csrc/square.cu)
set_target_properties(_C PROPERTIES PREFIX "" INSTALL_RPATH_USE_LINK_PATH ON)
target_link_libraries(_C PRIVATE ${TORCH_LIBRARIES} CUDA::cublas)
install(TARGETS _C LIBRARY DESTINATION squares)
