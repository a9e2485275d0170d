// The warps of the kernel in wgmma_kernel.cuh that copy a tile's output from shared to global memory, while the
// consumers work on the next tile.
#pragma once

#include "kernels/gemm/wgmma_storage.cuh"

namespace kbuild_kernels::hopper {

template <typename Traits>
class OutputWriter : Role<Traits> {
  using Role<Traits>::params;
  using Role<Traits>::shared;
  static constexpr int kStoreWarps = Traits::kStoreWarps;

 public:
  __device__ explicit OutputWriter(Role<Traits> role) : Role<Traits>(role) {}

  // The store warps take the chunks in turns. `first_chunk` is this warp's index among them.
  __device__ void run(int first_chunk) {
    PipelineState<1> state;
    this->for_each_tile([&](WorkTile tile) {
#pragma unroll 1
      for (int round = 0; round < Traits::kOutputRounds; ++round) {
        shared.output_pipeline.consumer_wait(state);
        store_chunks(tile, tile.row + (round + first_chunk % Traits::kChunksDown) * kChunkSide, first_chunk);
        wait_for_reads();
        if (lane() == 0) shared.output_pipeline.empty[0].arrive();
        state.advance();
      }
    });
  }

 private:
  static_assert(Traits::kConsumerWarps % kStoreWarps == 0,
                "The store warps release the epilogue stage for the consumers.");
  static_assert(!Traits::kChunksInStage || Traits::kOwnChunks >= kStoreWarps,
                "Each warp releases the epilogue stage when it reaches its first chunk outside it.");

  __device__ static void wait_for_reads() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncwarp();
  }

  // TMA works in order and all SMs finish a tile at about the same time, so loads would starve if all chunks were
  // stored at once. Only those in the epilogue stage are urgent. The others are spread over half the time of the next
  // tile.
  __device__ void store_chunks(const WorkTile& tile, int row, int first_chunk) {
    constexpr int kKTileCycles = 4 * Traits::kWidth;
    const unsigned interval =
        tile.last ? 0 : tile.k_tiles * (kKTileCycles / 2 / (Traits::kOwnChunks * Traits::kOutputRounds));
    const unsigned start = clock();
    bool holds_stage = Traits::kChunksInStage > 0;
#pragma unroll 1
    for (int chunk = first_chunk; chunk < Traits::kChunks; chunk += kStoreWarps) {
      if (holds_stage && chunk >= Traits::kChunksInStage) {
        wait_for_reads();
        StageReleaser<Traits>(*this).release(tile.epilogue_stage, Traits::kConsumerWarps / kStoreWarps);
        holds_stage = false;
      }
      const unsigned delay = (chunk - Traits::kChunksInStage + (Traits::kChunksInStage > 0)) * interval;
      // A single long sleep can take twice the time that it asks for.
      while (!holds_stage && unsigned(clock()) - start < delay) __nanosleep(100);
      __syncwarp();
      store_chunk(tile, row, chunk);
    }
  }

  __device__ void store_chunk(const WorkTile& tile, int row, unsigned chunk) {
    const Gemm& gemm = params.gemm;
    const uint8_t* src = this->output_chunk(tile.epilogue_stage, chunk);
    const int column = tile.column + chunk / Traits::kChunksDown * kChunkSide;
    const int end_row = min(row + kChunkSide, tile.end_row);
    const int end_column = min(min(column + kChunkSide, tile.column + Traits::kWidth), gemm.n);
    if (row >= end_row || column >= end_column) return;
    const int batch = gemm.group_sizes ? 0 : tile.group;
    // TMA stops at the edge of the output, but not at the end of a group or of a tile.
    const bool whole = end_row == min(row + kChunkSide, gemm.m) && end_column == min(column + kChunkSide, gemm.n);
    if (whole && has_aligned_output(gemm)) {
      if (elect_one()) tma_store(params.out, {batch, row, column}, src);
      return;
    }
    uint16_t* dst = gemm.out + (int64_t{batch} * gemm.m + row) * gemm.n + column;
    if (has_aligned_output(gemm)) {
      copy_chunk<uint4>(dst, src, end_row - row, end_column - column);
    } else {
      copy_chunk<uint16_t>(dst, src, end_row - row, end_column - column);
    }
  }

  template <typename Piece>
  __device__ void copy_chunk(uint16_t* dst, const uint8_t* src, int rows, int columns) {
    constexpr int kPieceColumns = sizeof(Piece) / 2;
    // A row takes a power of two of lanes, which is quick to divide by.
    const int log2_row_pieces = 32 - __clz(columns / kPieceColumns - 1);
#pragma unroll 4
    for (unsigned piece = lane(); piece < rows << log2_row_pieces; piece += 32) {
      const int row = piece >> log2_row_pieces;
      const int column = (piece - (row << log2_row_pieces)) * kPieceColumns;
      const Piece value = *reinterpret_cast<const Piece*>(src + swizzled(row, column / 8) + column % 8 * 2);
      if (column < columns) *reinterpret_cast<Piece*>(dst + int64_t{row} * params.gemm.n + column) = value;
    }
  }
};

}  // namespace kbuild_kernels::hopper
