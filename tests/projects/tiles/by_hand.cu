#include <cuda_runtime_api.h>

// Lets the next kernel start at once if its launch allows that, and writes a millisecond later.
static __global__ void slow_fill(float* x, float value) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  for (const long long start = clock64(); clock64() - start < 2'000'000;) {
  }
  x[threadIdx.x] = value;
}

void launch_slow_fill(float* x, int count, float value, void* stream) {
  slow_fill<<<1, count, 0, static_cast<cudaStream_t>(stream)>>>(x, value);
}
