__global__ void twice_kernel(float* x) { x[blockIdx.x] *= 2; }
void launch_twice(float* x, int count, cudaStream_t stream) { twice_kernel<<<count, 1, 0, stream>>>(x); }
