static __global__ void square(float* x, long count) {
  const long at = blockIdx.x * 256L + threadIdx.x;
  if (at < count) x[at] = x[at] * x[at];
}

void launch_square(float* x, long count, cudaStream_t stream) { square<<<count / 256 + 1, 256, 0, stream>>>(x, count); }
