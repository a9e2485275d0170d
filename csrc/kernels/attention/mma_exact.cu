#include "kernels/attention/mma_sync.cuh"

namespace kbuild_kernels {

cudaError_t block_sparse_attention_mma(const Attention& call, const Allocate& allocate, Gpu gpu) {
  return attention::with_exact_method(call, attention::run_mma(call, allocate, gpu));
}

}  // namespace kbuild_kernels
