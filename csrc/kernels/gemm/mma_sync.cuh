// The warp-wide matrix instruction of Ampere, Ada and sm_120, fed by asynchronous copies. Thread t holds the
// sums i of a 16 x 8 piece at row t / 4 + 8 (i / 2), column 2 (t % 4) + i % 2.
#pragma once

#include "kernels/fp4_layout.h"
#include "kernels/gemm/tile.cuh"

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

// For FP4, `a_scales` and `b_scales` are those of the 64 columns that one instruction takes.
template <Product kProduct, typename Sum>
__device__ void mma(Sum (&sums)[4], const uint32_t (&a)[4], const uint32_t* b, uint32_t a_scales, uint32_t b_scales) {
#define KB_MMA(instruction, kind, scales)                                                                          \
  asm("mma.sync.aligned." instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}" scales ";" \
      : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])                                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales), "r"(b_scales))
  if constexpr (kProduct == Product::kInt8) {
    KB_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r", "");
  } else if constexpr (kProduct == Product::kFp4) {
    KB_MMA("m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3", "+f",
           ", %10, {0, 0}, %11, {0, 0}");
  } else {
    KB_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f", "");
  }
#undef KB_MMA
}

template <typename Tile>
__device__ void copy_step(uint32_t to, const Operand& from, int first_row, int rows, int k, int step) {
  const int unit = threadIdx.x % 8, byte = step * kStep + unit * 16;
#pragma unroll
  for (int i = 0; i < Tile::kSide * 8 / Tile::kThreads; ++i) {
    const int line = threadIdx.x / 8 + i * Tile::kThreads / 8;
    const bool inside = first_row + line < rows && byte < k;  // The rest is filled with zeros.
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + swizzled(line, unit)),
                 "l"(from.data + (inside ? (first_row + line) * from.stride + byte : 0)), "r"(inside ? 16 : 0)
                 : "memory");
  }
}

__device__ inline void load_fragments(uint32_t (&to)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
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
    asm volatile("cp.async.commit_group;" ::: "memory");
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
        for (int j = 0; j < kAcross; ++j) mma<kProduct>(into[i][j], a, b[j / 2] + j % 2 * 2, a_scales, b_scales[j]);
      }
    }
  };
  await_inputs();

  SumOf<kProduct> sums[kDown][kAcross][4] = {};
  for (int step = 0; step < Tile::kStages - 1; ++step) copy(step);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    asm volatile("cp.async.wait_group %0;" ::"n"(Tile::kStages - 2) : "memory");
    __syncthreads();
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
