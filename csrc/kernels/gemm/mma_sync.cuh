// Ampere, Ada and sm_120: the warp-wide matrix instruction, fed by asynchronous copies.
#pragma once

#include "kernels/fp4_layout.h"
#include "kernels/gemm/tile.cuh"
#include "kernels/ptx/mma.cuh"

namespace kbuild_kernels {

template <int kSideOf, int kWarpsAcrossOf, int kStagesOf>
struct MmaTile {
  static constexpr int kSide = kSideOf, kWarpsAcross = kWarpsAcrossOf, kStages = kStagesOf;
  static constexpr int kThreads = 2 * kWarpsAcross * 32;
  static constexpr int kDown = kSide / 2 / 16, kAcross = kSide / kWarpsAcross / 8;  // A warp's pieces.
  static constexpr int kOperandBytes = kSide * kStep;
};

using LargeTile = MmaTile<128, 4, 3>;  // 96 KB, and sm_86, sm_89 and sm_120 have 99.
using SmallTile = MmaTile<32, 2, 6>;

template <typename Tile>
__device__ void copy_step(uint32_t to, const Operand& from, int first_row, int rows, int k, int step) {
  const int unit = threadIdx.x % 8, byte = step * kStep + unit * 16;
#pragma unroll
  for (int i = 0; i < Tile::kSide * 8 / Tile::kThreads; ++i) {
    const int line = threadIdx.x / 8 + i * Tile::kThreads / 8;
    const bool inside = first_row + line < rows && byte < k;
    start_copy(to + swizzled(line, unit), from.data + (inside ? (first_row + line) * from.stride + byte : 0), inside);
  }
}

template <Product kProduct>
__device__ uint32_t fp4_scales(const Operand& operand, int row, int chunk, int k) {
  const int chunks = fp4::chunks_per_row(2 * int64_t{k});
  if (kProduct != Product::kFp4 || chunk >= chunks) return 0;
  return *reinterpret_cast<const uint32_t*>(operand.blocks + fp4::offset(row, chunk, chunks));
}

template <Product kProduct, typename Tile>
__global__ void __launch_bounds__(Tile::kThreads) mma_kernel(const __grid_constant__ Gemm gemm) {
  extern __shared__ __align__(128) uint8_t memory[];
  constexpr Format kFormat = kProduct == Product::kInt8  ? Format::kInt8
                             : kProduct == Product::kFp4 ? Format::kFp4
                                                         : Format::kFp8;
  constexpr int kDown = Tile::kDown, kAcross = Tile::kAcross;
  const auto corner = TileOrder(gemm, Tile::kSide, Tile::kSide)[blockIdx.x];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, steps = ceil_div(gemm.k, kStep);
  const int top = warp / Tile::kWarpsAcross * kDown * 16, left = warp % Tile::kWarpsAcross * kAcross * 8;
  const int own_row = corner.row + top + lane / 4;
  auto stage_of = [&](int step) { return shared_address(memory) + step % Tile::kStages * 2 * Tile::kOperandBytes; };
  auto copy = [&](int step) {
    if (step < steps) {
      copy_step<Tile>(stage_of(step), gemm.a, corner.row, gemm.m, gemm.k, step);
      copy_step<Tile>(stage_of(step) + Tile::kOperandBytes, gemm.b, corner.column, gemm.n, gemm.k, step);
    }
    group_copies();
  };
  auto multiply = [&](auto& into, int step) {
#pragma unroll
    for (int slice = 0; slice < kStep / 32; ++slice) {
      const int chunk = step * (kStep / 32) + slice;
      uint32_t a[4], b[kAcross / 2][4], b_scales[kAcross];
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const uint32_t at = swizzled(left + j * 8 + lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2);
        if (j % 2 == 0) load_fragments(b[j / 2], stage_of(step) + Tile::kOperandBytes + at);
        b_scales[j] = fp4_scales<kProduct>(gemm.b, corner.column + left + j * 8 + lane / 4, chunk, gemm.k);
      }
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        load_fragments(a, stage_of(step) + swizzled(top + i * 16 + lane % 16, 2 * slice + lane / 16));
        const uint32_t a_scales = fp4_scales<kProduct>(gemm.a, own_row + i * 16 + lane % 2 * 8, chunk, gemm.k);
#pragma unroll
        for (int j = 0; j < kAcross; ++j) mma<kFormat>(into[i][j], a, b[j / 2] + j % 2 * 2, a_scales, b_scales[j]);
      }
    }
  };
  await_inputs();

  SumOf<kProduct> sums[kDown][kAcross][4] = {};
  for (int step = 0; step < Tile::kStages - 1; ++step) copy(step);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    await_copies<Tile::kStages - 2>();
    copy(step + Tile::kStages - 1);
    if constexpr (kPromotes<kProduct>) {
      constexpr bool kScaled = kProduct == Product::kFp8Blockwise;
      const float block_scale = kScaled ? column_block_scale(gemm, corner.column, step) : 1;
      float part[kDown][kAcross][4] = {}, scales[2 * kDown];
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i) scales[i] = kScaled ? row_block_scale(gemm, own_row + 8 * i, step) : 1;
      multiply(part, step);
#pragma unroll
      for (int at = 0; at < kDown * kAcross * 4; ++at) {
        const int i = at / 4 / kAcross, j = at / 4 % kAcross;
        sums[i][j][at % 4] += part[i][j][at % 4] * (scales[2 * i + at % 4 / 2] * block_scale);
      }
    } else {
      multiply(sums, step);
    }
  }

  float scales[2 * kDown];
#pragma unroll
  for (int i = 0; i < 2 * kDown; ++i) scales[i] = row_scale<kProduct>(gemm, own_row + 8 * i);
#pragma unroll
  for (int j = 0; j < kAcross; ++j) {
    const int column = corner.column + left + j * 8 + lane % 4 * 2;
    const Column first = column_at<kProduct>(gemm, column), second = column_at<kProduct>(gemm, column + 1);
#pragma unroll
    for (int i = 0; i < 2 * kDown; ++i) {
      const auto* two = sums[i / 2][j] + i % 2 * 2;
      store_pair(gemm, own_row + 8 * i, column,
                 rounded_pair(first.apply(two[0] * scales[i]), second.apply(two[1] * scales[i]), gemm.bfloat16));
    }
  }
}

template <Product kProduct>
cudaError_t run_mma(const Gemm& gemm, Gpu gpu) {
  auto run = [&](auto tile) {
    using Tile = decltype(tile);
    const int blocks = TileOrder(gemm, Tile::kSide, Tile::kSide).count();
    return launch(mma_kernel<kProduct, Tile>, {blocks, Tile::kThreads, Tile::kStages * 2 * Tile::kOperandBytes}, gpu,
                  gemm);
  };
  return gemm.m <= kFewRows ? run(SmallTile{}) : run(LargeTile{});
}

}  // namespace kbuild_kernels
