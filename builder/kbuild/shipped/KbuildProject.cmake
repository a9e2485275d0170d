# CMake includes this after project(), whether or not the project includes Kbuild. It adds kbuild's flags, which as
# cache variables would replace the user's, and records which tools were found.
include_guard(GLOBAL)

if(CMAKE_CUDA_COMPILER_LOADED)
  set(CMAKE_CUDA_ARCHITECTURES ${KBUILD_CUDA_ARCHITECTURES})
endif()

# Line tables are always made and always stripped, so that keeping them cannot change the wheel.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-g1>" "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-g1>")
# The linker would hash the symbol table, where nvcc writes its process id. kbuild fills the id in later.
add_link_options("LINKER:--build-id=0x${KBUILD_BUILD_ID}" "LINKER:-z,noexecstack" "LINKER:--as-needed")

function(_kbuild_cuda_sources out target)
  set(found "")
  get_target_property(folder ${target} SOURCE_DIR)
  get_property(sources TARGET ${target} PROPERTY SOURCES)
  list(FILTER sources EXCLUDE REGEX "[$]<|>$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY "${folder}" NORMALIZE)
    get_property(language SOURCE "${source}" TARGET_DIRECTORY ${target} PROPERTY LANGUAGE)
    if(language STREQUAL "CUDA")
      list(APPEND found "${source}")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES found)
  set(${out} "${found}" PARENT_SCOPE)
endfunction()

function(_kbuild_source_name out source)
  if(NOT _kbuild_source_folder) # A CMakeLists.txt that kbuild wrote lies apart from the sources, and sets this.
    set(_kbuild_source_folder "${CMAKE_SOURCE_DIR}")
  endif()
  cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${_kbuild_source_folder}" OUTPUT_VARIABLE name)
  string(REGEX REPLACE "[^A-Za-z0-9_./+-]" "_" name "${name}")
  set(${out} "${name}" PARENT_SCOPE)
endfunction()

# Writes each CUDA source's name into its fatbin, so that `kbuild verify` can say which one lacks an SM.
function(_kbuild_mark_sources folder)
  get_property(targets DIRECTORY "${folder}" PROPERTY BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    _kbuild_cuda_sources(sources ${target})
    foreach(source IN LISTS sources)
      get_property(marked SOURCE "${source}" TARGET_DIRECTORY ${target} PROPERTY KBUILD_MARKED)
      if(marked) # Another target of this folder has marked it.
        continue()
      endif()
      set_property(SOURCE "${source}" TARGET_DIRECTORY ${target} PROPERTY KBUILD_MARKED ON)
      _kbuild_source_name(name "${source}")
      file(RELATIVE_PATH exact "${CMAKE_SOURCE_DIR}" "${source}")
      string(MD5 hash "${exact}")
      set_property(SOURCE "${source}" TARGET_DIRECTORY ${target} APPEND PROPERTY COMPILE_OPTIONS
        "-Xfatbin=--ident=${name}" "--pre-include=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/unit.h"
        "-DKBUILD_UNIT=kbuild_$<MAKE_C_IDENTIFIER:$<TARGET_PROPERTY:NAME>>_${hash}")
    endforeach()
  endforeach()
  get_property(subfolders DIRECTORY "${folder}" PROPERTY SUBDIRECTORIES)
  foreach(subfolder IN LISTS subfolders)
    _kbuild_mark_sources("${subfolder}")
  endforeach()
endfunction()

function(_kbuild_end_of_project)
  _kbuild_mark_sources("${CMAKE_SOURCE_DIR}")
  file(WRITE "${CMAKE_BINARY_DIR}/kbuild-tools.txt"
    "cmake;${CMAKE_VERSION}\n"
    "cxx;${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\n"
    "nvcc;${CMAKE_CUDA_COMPILER_VERSION}\n")
endfunction()
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL _kbuild_end_of_project)
