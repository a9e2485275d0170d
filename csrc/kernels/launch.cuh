// The helpers that launch every kernel. From sm_90 on, kernels use programmatic dependent launch: a kernel may start
// while the previous one in the stream is finishing, which hides most of the launch latency.
#pragma once

#include <climits>

#include "kernels/ops.h"

namespace kbuild_kernels {

template <typename T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// Waits for the previous kernel in the stream, and then lets the next one start. Every kernel must call this before it
// touches global memory. No pointer may be __restrict__, because the compiler would then be free to move its loads
// above the wait.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// The range must be aligned to 16 bytes. This does nothing before sm_90.
__device__ inline void prefetch_range_to_l2(const void* pointer, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(pointer), "r"(bytes));
#endif
}

// Prefetches into L2 if the grid is small. Call it before `wait_for_previous_kernel`. L2 is coherent, so the prefetch
// cannot read stale data, and it gets addresses and parameters ready while the previous kernel still runs.
template <typename... Pointers>
__device__ void prefetch_inputs(const Pointers*... pointers) {
#if __CUDA_ARCH__ >= 900
  if (gridDim.x <= 512) (prefetch_to_l2(pointers), ...);
#endif
}

struct LaunchConfig {
  int64_t blocks;
  dim3 threads;
  int shared_bytes = 0;
  unsigned cluster = 0;  // The number of thread blocks in a cluster, or 0 to launch without clusters.
  // The percentage of an SM's largest shared memory to set aside, or 0 to set aside only what the kernel needs.
  int carveout = 0;
};

template <typename... Parameters, typename... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), LaunchConfig requested, Gpu gpu, const Arguments&... arguments) {
  if (requested.blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  if (requested.shared_bytes) {
    const void* function = reinterpret_cast<const void*>(kernel);
    if (const cudaError_t error = allow_shared_memory(function, requested.shared_bytes, gpu)) return error;
  }
  cudaLaunchAttribute attributes[3] = {};
  cudaLaunchConfig_t config = {
      dim3(requested.blocks), requested.threads, size_t(requested.shared_bytes), gpu.stream, attributes, 0};
  if (gpu.arch >= 90) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs].val.programmaticStreamSerializationAllowed = 1;
    ++config.numAttrs;
  }
  if (requested.cluster) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs].val.clusterDim = {requested.cluster, 1, 1};
    ++config.numAttrs;
  }
  if (requested.carveout) {
    attributes[config.numAttrs].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[config.numAttrs].val.sharedMemCarveout = requested.carveout;
    ++config.numAttrs;
  }
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace kbuild_kernels
