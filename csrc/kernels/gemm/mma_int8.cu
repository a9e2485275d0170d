#include "kernels/gemm/mma_sync.cuh"

namespace kbuild_kernels {

cudaError_t gemm_mma_int8(const Gemm& gemm, Gpu gpu) { return run_mma<Product::kInt8>(gemm, gpu); }

}  // namespace kbuild_kernels
