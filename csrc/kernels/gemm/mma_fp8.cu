#include "kernels/gemm/mma_sync.cuh"

namespace kbuild_kernels {

cudaError_t gemm_mma_fp8(const Gemm& gemm, Gpu gpu) {
  if (gemm.product == Product::kFp8Blockwise) return run_mma<Product::kFp8Blockwise>(gemm, gpu);
  return gemm.product == Product::kFp8Fast ? run_mma<Product::kFp8Fast>(gemm, gpu) : run_mma<Product::kFp8>(gemm, gpu);
}

}  // namespace kbuild_kernels
