// The host interface of the scaled GEMMs, which compute out = (a @ b.T) * scales + bias on 8-bit and 4-bit matrices.
// Each GPU family has its own kernel, because each has its own matrix instruction.
#pragma once

#include "kernels/ops.h"

namespace kbuild_kernels {

enum class GemmMode {
  // Tensor cores accumulate FP8 with reduced precision, so this mode promotes to float32 after every 128 products.
  kFp8,
  kFp8Fast,  // The whole sum stays in the tensor cores' accumulators.
  kFp8Blockwise,
  kInt8,
  kFp4,
};

// These modes add each k-tile's partial result to a separate float32 accumulator.
constexpr bool promotes_to_fp32(GemmMode mode) { return mode == GemmMode::kFp8 || mode == GemmMode::kFp8Blockwise; }

// Every mainloop advances along k by one k-tile of this many bytes. It is also the side of a blockwise scale's block.
constexpr int kTileK = 128;

struct Operand {
  const uint8_t* data;  // Each row has k bytes and is aligned to 16 bytes.
  int64_t stride;
  const float* scales;
  // The stride of `scales` between rows, or between blocks of rows in a blockwise b. It is 0 for a single scale.
  int64_t scale_stride;
  int64_t scale_k_stride;  // The stride of blockwise `scales` between k-tiles.
  const uint8_t* blocks;   // The block scales of FP4, in the layout of fp4_layout.h.
  // The strides of `data` and `scales` between groups. They are 0 if all groups share the operand.
  int64_t group_stride;
  int64_t scale_group_stride;
};

// One row of output tiles in a grouped product, and the rows of the group that it belongs to.
struct alignas(16) TileRow {
  int group;  // It equals the number of groups for the rows after the last group, which are filled with zeros.
  int first_row;
  int rows;            // It is 0 in the unused entries at the end of the table.
  int first_tile_row;  // The index of the group's first entry in the table.
};

constexpr int kMaxGroups = 1024;
constexpr int kMinTileHeight = 32;

// Returns the most rows of tiles that a grouped product can have, since each group may end in a partial tile.
__host__ __device__ constexpr int max_tile_rows(int m, int groups, int tile_height) {
  return m / tile_height + groups + 1;
}

// A plain product has one group. A batched product has `groups` products of the same shape. In a grouped product, the
// groups are consecutive ranges of the rows of a, and each has its own b.
struct Gemm {
  GemmMode mode;
  Operand a;
  Operand b;
  uint16_t* out;  // The output is contiguous.
  const uint16_t* bias;
  bool bfloat16;  // The output and the bias are float16 if this is false.
  int m;
  int n;
  int k;  // It counts bytes, and is a multiple of 16.
  int groups = 1;
  const int* group_sizes = nullptr;  // Only a grouped product has them. They are in device memory.
  TileRow* tile_rows = nullptr;      // Scratch memory for a grouped product, with room for tiles of kMinTileHeight.
};

// Fills `gemm.tile_rows` for tiles of this height, and asserts that the group sizes are valid.
cudaError_t list_tile_rows(const Gemm& gemm, int tile_height, Gpu gpu);

cudaError_t gemm_mma_int8(const Gemm& gemm, Gpu gpu);
cudaError_t gemm_mma_fp8(const Gemm& gemm, Gpu gpu);
cudaError_t gemm_mma_fp4(const Gemm& gemm, Gpu gpu);
cudaError_t gemm_wgmma(const Gemm& gemm, Gpu gpu);
cudaError_t gemm_tcgen05(const Gemm& gemm, Gpu gpu);

}  // namespace kbuild_kernels
