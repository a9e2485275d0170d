#include <cuda_fp16.h>

#include "kernels.h"

#if defined(HOST_VALUE) || !defined(ENABLE_FP8) || !defined(CUDA_KERNEL) || !defined(USE_CUDA)
#error "the definitions are wrong"
#endif

// torch's CUDAExtension would hide this sum of halves.
__global__ void fill(float* out) { out[blockIdx.x] = __half(0.5f) + __half(0.5f); }

int fill_with_ones(float* out, int count) {
  fill<<<count, 1>>>(out);
  return cudaDeviceSynchronize();
}

int text_length() { return sizeof(TEXT) - 1; }
