#include "kernels/gemm/mma_sync.cuh"

namespace kbuild_kernels {

cudaError_t gemm_mma_fp4(const Gemm& gemm, Gpu gpu) { return run_mma<Product::kFp4>(gemm, gpu); }

}  // namespace kbuild_kernels
