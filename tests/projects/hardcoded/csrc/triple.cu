static __global__ void triple(float* x, long count) {
  const long at = blockIdx.x * 256L + threadIdx.x;
  if (at < count) x[at] = 3 * x[at];
}

void launch_triple(float* x, long count, cudaStream_t stream) { triple<<<count / 256 + 1, 256, 0, stream>>>(x, count); }
