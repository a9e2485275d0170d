# Builds the extension kbuild_kernels._C. kbuild runs this file, and supplies the Kbuild module and KBUILD_* variables.
cmake_minimum_required(VERSION 3.25)
project(kbuild_kernels LANGUAGES CXX CUDA)

# The test builds of recipes/on-hopper.toml also compile the code of an older GPU for sm_90, so that an H100 can run it.
if(KBUILD_FAMILIES MATCHES "^(ampere|ada)onhopper$")
  list(FILTER KBUILD_ARCHS EXCLUDE REGEX "^90")
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_${KBUILD_ARCHS},code=sm_90>")
endif()

include(Kbuild)

kbuild_add_extension(_C SOURCES bindings/*.cpp kernels/*.cu kernels/*.cpp kernels/ptx/*.cpp kernels/gemm/tile_rows.cu
                     kernels/attention/backward.cu kernels/attention/block_lists.cu)
target_include_directories(_C PRIVATE .)
target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

# Compiles some sources only for the listed architectures, and defines HAVE_<name> if this wheel has any of them.
# bindings/dispatch.cpp also gets the list as ARCHS_<name>, and BUILT_<name> as true or false.
function(kernel_set name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "SM;SOURCES")
  kbuild_sources(_C SM ${ARG_SM} DEFINE HAVE_${name} SOURCES ${ARG_SOURCES})
  get_target_property(definitions _C COMPILE_DEFINITIONS)
  set(built false)
  if(HAVE_${name} IN_LIST definitions)
    set(built true)
  endif()
  list(JOIN ARG_SM "," archs)
  set_property(SOURCE bindings/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS ARCHS_${name}=${archs} BUILT_${name}=${built})
endfunction()

# This is the library's only table of architectures.
set(ampere 80 86 87 88)
set(data_center_blackwell 100 101 103 110)
set(blackwell ${data_center_blackwell} 120 121)
kernel_set(MMA SM ${ampere} 89 ${blackwell} SOURCES kernels/gemm/mma_int8.cu kernels/attention/mma_block_sparse.cu
           kernels/attention/quantize.cu)
kernel_set(MMA_HALF SM ${ampere} SOURCES kernels/attention/mma_quantized_half.cu)
kernel_set(MMA_FP8 SM 89 ${blackwell} SOURCES kernels/gemm/mma_fp8.cu kernels/attention/mma_quantized_fp8.cu)
kernel_set(MMA_FP4 SM 120 121 SOURCES kernels/gemm/mma_fp4.cu)
kernel_set(WGMMA SM 90 SOURCES kernels/gemm/wgmma_*.cu kernels/gemm/wgmma_*.cpp kernels/attention/wgmma_*.cu)
kernel_set(TCGEN05 SM ${data_center_blackwell} SOURCES kernels/gemm/tcgen05.cu)
kernel_set(QUANT_FP4 SM ${blackwell} SOURCES kernels/quant_fp4.cu)
