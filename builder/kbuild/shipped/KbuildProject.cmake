# Included after project(), whether or not the project includes Kbuild: adds to the flags, where a cache
# variable would replace the user's, and says which tools were found.
include_guard(GLOBAL)

if(CMAKE_CUDA_COMPILER_LOADED)
  set(CMAKE_CUDA_ARCHITECTURES ${KBUILD_CUDA_ARCHITECTURES})
endif()

# Line tables are always made and always stripped, so that keeping them cannot change the wheel.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-g1>" "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-g1>")
# The linker would hash the symbol table, where nvcc writes its process id. kbuild fills the id in later.
add_link_options("LINKER:--build-id=0x${KBUILD_BUILD_ID}" "LINKER:-z,noexecstack" "LINKER:--as-needed")

function(_kbuild_write_tools)
  file(WRITE "${CMAKE_BINARY_DIR}/kbuild-tools.txt"
    "cmake;${CMAKE_VERSION}\n"
    "cxx;${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\n"
    "nvcc;${CMAKE_CUDA_COMPILER_VERSION}\n")
endfunction()
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL _kbuild_write_tools)
