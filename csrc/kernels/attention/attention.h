// softmax(q @ k.T * scale) @ v, forward. Queries and keys are taken in blocks.
#pragma once

#include <functional>

#include "kernels/ops.h"

namespace kbuild_kernels {

constexpr int kBlock = 128;

// [batches, heads, tokens, head size] of 16-bit elements. Each token is dense and starts on 16 bytes.
struct Sequences {
  uint16_t* data;
  int64_t batch_stride, head_stride, token_stride;
};

// [batches, heads, query blocks, key blocks], where the first two may be shared by a stride of 0.
struct BlockMask {
  const bool* data;
  int64_t batch_stride, head_stride, row_stride, column_stride;
};

struct Attention {
  Sequences q, k, v, out;
  float* lse;  // Dense, or null.
  BlockMask mask;
  int batches, heads, key_heads, queries, keys, head_size;  // None is 0.
  float scale;
  bool causal;
  bool bfloat16;  // Or else float16.
};

// Device memory that lasts until the call's kernels have run, aligned to 16 bytes at least.
using Allocate = std::function<void*(int64_t bytes)>;

namespace attention {

cudaError_t quantized_mma_half(const Attention& attention, const Allocate& allocate, Gpu gpu);
cudaError_t quantized_mma_fp8(const Attention& attention, const Allocate& allocate, Gpu gpu);
cudaError_t quantized_wgmma(const Attention& attention, const Allocate& allocate, Gpu gpu);
cudaError_t block_sparse_mma(const Attention& attention, const Allocate& allocate, Gpu gpu);
cudaError_t block_sparse_wgmma(const Attention& attention, const Allocate& allocate, Gpu gpu);

}  // namespace attention
}  // namespace kbuild_kernels
