# The functions that the kernels backend calls in the CMakeLists.txt which it writes for a build.toml project.

function(_kbuild_add_kernel_library project_folder)
  set(_kbuild_source_folder "${project_folder}" PARENT_SCOPE)
  kbuild_add_extension(_C SOURCES ${ARGN})
  set_property(GLOBAL PROPERTY KBUILD_EXTENSIONS "") # The backend has chosen each source's architectures already.

  # These projects are not built through torch's CUDAExtension, and they use the operators of half that it would hide.
  get_target_property(definitions kbuild_torch INTERFACE_COMPILE_DEFINITIONS)
  list(FILTER definitions EXCLUDE REGEX "__CUDA_NO_|TORCH_API_INCLUDE_EXTENSION_H")
  set_property(TARGET kbuild_torch PROPERTY INTERFACE_COMPILE_DEFINITIONS ${definitions})

  # Hugging Face's builder gives every project these settings, so projects rely on them.
  target_compile_definitions(_C PRIVATE CUDA_KERNEL "$<$<COMPILE_LANGUAGE:CUDA>:ENABLE_FP8>")
  target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-extended-lambda>")
  target_include_directories(_C PRIVATE "${project_folder}/csrc")

  # build.toml has no key for libraries. The linker keeps only those that are used, and torch brings them at run time.
  foreach(library IN ITEMS cublas cublasLt cufft curand cusolver cusparse nvrtc)
    if(CUDA_${library}_LIBRARY)
      target_link_libraries(_C PRIVATE "${CUDA_${library}_LIBRARY}")
    endif()
  endforeach()

  # The folder's name lets a source in another folder find "../torch-ext/registration.h" too.
  target_include_directories(_C PRIVATE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/torch-ext")
  if(KBUILD_TORCH_TARGET)
    target_include_directories(_C PRIVATE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/no-python")
  endif()
endfunction()

function(_kbuild_kernel_property source property)
  set_property(SOURCE "${source}" APPEND PROPERTY ${property} ${ARGN})
endfunction()
