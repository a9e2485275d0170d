#include "kernels/attention/mma_sync.cuh"

namespace kbuild_kernels {

cudaError_t quantized_attention_mma_fp8(const Attention& call, const Allocate& allocate, Gpu gpu) {
  return attention::with_method<Format::kInt8, Format::kFp8>(call, attention::run_mma(call, allocate, gpu));
}

}  // namespace kbuild_kernels
