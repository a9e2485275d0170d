// out = (a @ b.T) * scales + bias, for 8-bit and 4-bit matrices. Each family has its own matrix instructions.
#pragma once

#include "kernels/ops.h"

namespace kbuild_kernels {

enum class Product {
  kFp8,      // Tensor cores sum with few bits, so every 128 products move on to a float32 sum.
  kFp8Fast,  // The whole sum stays in the tensor cores.
  kFp8Blockwise,
  kInt8,
  kFp4,
};

// Every kernel steps along k by this many bytes. It is also the side of a blockwise scale's block.
constexpr int kStep = 128;

struct Operand {
  const uint8_t* data;  // Rows of k bytes. They start on multiples of 16, and k is one.
  int64_t stride;
  const float* scales;
  int64_t scale_stride;   // From row to row, or from block to block in a blockwise b. 0 shares one.
  int64_t scale_step;     // Blockwise: along k.
  const uint8_t* blocks;  // FP4.
};

struct Gemm {
  Product product;
  Operand a, b;
  uint16_t* out;  // Dense.
  const uint16_t* bias;
  bool bfloat16;  // Or else float16.
  int m, n, k;
};

cudaError_t gemm_mma_int8(const Gemm& gemm, Gpu gpu);
cudaError_t gemm_mma_fp8(const Gemm& gemm, Gpu gpu);
cudaError_t gemm_mma_fp4(const Gemm& gemm, Gpu gpu);
cudaError_t gemm_wgmma(const Gemm& gemm, Gpu gpu);
cudaError_t gemm_tcgen05(const Gemm& gemm, Gpu gpu);

constexpr int kFewRows = 64;
cudaError_t gemm_wgmma_few_rows(const Gemm& gemm, Gpu gpu);

}  // namespace kbuild_kernels
