// Launching a kernel. From sm_90 on it may start while the one before it ends, which hides most of a launch.
#pragma once

#include <climits>

#include "kernels/ops.h"

namespace kbuild_kernels {

template <typename T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// Every kernel must call this before it touches global memory. No pointer may be __restrict__, because
// the compiler would be free to move its loads above this.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// For a small grid, before `await_inputs`. L2 is coherent, so this reads nothing too early, and it gets addresses
// and parameters ready while the kernel before still runs.
template <typename... Pointers>
__device__ void expect_inputs(const Pointers*... pointers) {
#if __CUDA_ARCH__ >= 900
  auto prefetch = [](const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); };
  if (gridDim.x <= 512) (prefetch(pointers), ...);
#endif
}

struct Grid {
  int64_t blocks;
  dim3 threads;
  int shared_bytes = 0;
  unsigned cluster = 0;
};

template <typename... Parameters, typename... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), Grid grid, Gpu gpu, const Arguments&... arguments) {
  if (grid.blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  if (grid.shared_bytes) {
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (const cudaError_t error = cudaFuncSetAttribute(kernel, limit, grid.shared_bytes)) return error;
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {dim3(grid.blocks), grid.threads, size_t(grid.shared_bytes), gpu.stream, attributes, 0};
  if (gpu.arch >= 90) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {grid.cluster, 1, 1};
  }
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace kbuild_kernels
