// The epilogue of the kernel in wgmma_kernel.cuh when k is not split. It scales and rounds a consumer warp's results,
// and stores them or hands them to the store warps.
#pragma once

#include "kernels/gemm/wgmma_storage.cuh"

namespace kbuild_kernels::hopper {

template <typename Traits>
class Epilogue : Role<Traits> {
  using Role<Traits>::params;
  using Role<Traits>::shared;
  using RowBlock = AccumulatorOf<Traits::kMode>[Traits::kWidth / 2];
  using Quad = Vector<float, 4>;
  static constexpr int kSteps = Traits::kWidth / 16;
  // Otherwise the accumulators leave no registers for the columns' scales, and each is read just before it is used.
  static constexpr bool kKeepsColumnScales = Traits::kRowBlocks * Traits::kWidth <= 256;

 public:
  // Reads the rowwise scales. `warp` counts the warps that share the tile.
  __device__ Epilogue(Role<Traits> role, int warp) : Role<Traits>(role), warp_(warp) {
    if constexpr (!Traits::kBlockwise) {
#pragma unroll
      for (int i = 0; i < 2 * Traits::kRowBlocks; ++i) {
        row_scales_[i / 2][i % 2] = shared.scales.rows[first_row(warp) + i / 2 * 64 + i % 2 * 8];
      }
#pragma unroll
      for (int i = 0; i < (kKeepsColumnScales ? kSteps : 0); ++i) column_scales_[i] = read_column_scales(i);
    }
  }

  // Writes the results to shared memory for the store warps, in the layout that TMA stores. `tile_state` counts the
  // tiles of the thread block.
  __device__ void write_chunks(const RowBlock (&acc)[Traits::kRowBlocks], int epilogue_stage,
                               PipelineState<1> tile_state) const {
    // The compiler would otherwise compute the addresses before the mainloop, which has no registers to hold them.
    int this_lane = lane();
    fence_operand(this_lane);
#pragma unroll
    for (int block = 0; block < Traits::kRowBlocks; ++block) {
      const bool has_own_round = Traits::kOutputRounds > 1;
      const PipelineState<1> round = has_own_round ? PipelineState<1>{0, uint32_t(block)} : tile_state;
      const int chunk_row = Traits::kPingPong ? block % Traits::kChunksDown : warp_ / 4;
      finish(acc[block], block, [&](int index, const uint32_t (&pairs)[4]) {
        // Earlier results may still be in the chunks outside the epilogue stage.
        const bool reaches_own_chunks = index == Traits::kChunksInStage / Traits::kChunksDown * 4;
        if (reaches_own_chunks && (has_own_round || block == 0)) shared.output_pipeline.producer_acquire(round);
        const uint8_t* chunk = this->output_chunk(epilogue_stage, index / 4 * Traits::kChunksDown + chunk_row);
        const int row = warp_ % 4 * kWarpRows + this_lane % 16u;
        stmatrix(shared_address(chunk) + swizzled(row, index % 4 * 2 + this_lane / 16u), pairs);
      });
      if (has_own_round || block == Traits::kRowBlocks - 1) {
        fence_async_proxy();
        __syncwarp();
        if (lane() == 0) shared.output_pipeline.full[0].arrive();
      }
    }
  }

  __device__ void store_directly(const RowBlock& acc, const WorkTile& tile) const {
    const Gemm& gemm = params.gemm;
    const int row = tile.row + first_row(warp_);
    const int rows_left = tile.end_row - row;
    // Neighboring lanes exchange pairs, so that each has four adjacent columns and four lanes write a whole sector.
    const bool odd = lane() % 2;
    const int column = tile.column + odd * 8 + lane() % 4 / 2 * 4;
    const int columns_left = gemm.n - column;
    uint16_t* first = gemm.out + (int64_t{gemm.group_sizes ? 0 : tile.group} * gemm.m + row) * gemm.n + column;
    uint32_t results[kSteps][4];
    finish(acc, 0, [&](int index, const uint32_t (&pairs)[4]) { memcpy(results[index], pairs, sizeof pairs); });
    auto store_all = [&](auto aligned) {
#pragma unroll
      for (int i = 0; i < Traits::kWidth / 8; ++i) {
        const uint32_t left = results[i / 2][i % 2];
        const uint32_t right = results[i / 2][2 + i % 2];
        const uint32_t received = __shfl_xor_sync(~0u, odd ? left : right, 1);
        const int room = i % 2 * 8 < rows_left ? columns_left - i / 2 * 16 : 0;
        store_four(first + i % 2 * 8 * int64_t{gemm.n} + i / 2 * 16,
                   odd ? uint2{received, right} : uint2{left, received}, room, decltype(aligned)::value);
      }
    };
    has_aligned_output(gemm) ? store_all(std::true_type{}) : store_all(std::false_type{});
    __syncwarp();
  }

 private:
  // Returns the scales of this thread's four out of 16 columns.
  __device__ Quad read_column_scales(int index) const {
    if constexpr (!Traits::kBlockwise) return shared.scales.columns.quads[index][lane() % 4];
    return {};
  }

  // Scales and rounds the results, and calls `store` with the index of each 16 columns and this thread's pairs of them.
  template <typename Store>
  __device__ void finish(const RowBlock& acc, int block, Store store) const {
    if (params.gemm.bias) {
      params.gemm.bfloat16 ? finish<true, true>(acc, block, store) : finish<false, true>(acc, block, store);
    } else {
      params.gemm.bfloat16 ? finish<true, false>(acc, block, store) : finish<false, false>(acc, block, store);
    }
  }

  template <bool kBFloat16, bool kBias, typename Store>
  __device__ void finish(const RowBlock& acc, int block, Store store) const {
    Quad biases[kSteps];
    Quad scales[kSteps];
    auto read = [&](int index) {
      if (kBias) biases[index] = shared.biases.quads[index][lane() % 4];
      scales[index] = kKeepsColumnScales ? column_scales_[index] : read_column_scales(index);
    };
    read(0);
#pragma unroll
    for (int index = 0; index < kSteps; ++index) {
      // A load cannot move above a store to shared memory, so each is made one step early.
      if (index + 1 < kSteps) read(index + 1);
      auto result = [&](int i) -> float {
        const int column = i / 4 * 2 + i % 2;
        const float sum = acc[8 * index + i];
        if (Traits::kBlockwise) return kBias ? sum + biases[index].get(column) : sum;
        const float scaled = sum * row_scales_[block][i / 2 % 2];
        const float scale = scales[index].get(column);
        return kBias ? fmaf(scaled, scale, biases[index].get(column)) : scaled * scale;
      };
      auto pair = [&](int i) { return round_to_pair(result(2 * i), result(2 * i + 1), kBFloat16); };
      store(index, {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  const int warp_;
  float row_scales_[Traits::kRowBlocks][2] = {};
  Quad column_scales_[kSteps] = {};
};

}  // namespace kbuild_kernels::hopper
