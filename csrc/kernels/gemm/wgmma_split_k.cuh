// The epilogue of a cluster whose blocks divide k among them. Each block leaves its partial sums in its own shared
// memory, and then adds up its share of the tile from all blocks. The order is fixed, so the result is deterministic.
#pragma once

#include "kernels/gemm/wgmma_storage.cuh"

namespace kbuild_kernels::hopper {

// The partial sums take the place of the pipeline's stages. The padding of their rows avoids bank conflicts.
template <typename Traits>
constexpr int kPartialSumStride = Traits::kWidth + 8;

template <typename Traits>
class SplitKEpilogue : Role<Traits> {
  using Role<Traits>::params;
  using Role<Traits>::shared;
  using Acc = AccumulatorOf<Traits::kMode>;
  using Quad = Vector<Acc, 4>;
  static constexpr int kThreads = 32 * Traits::kConsumerWarps;
  static constexpr int kRowQuads = Traits::kWidth / 4;
  static constexpr int kQuadsInFlight = Traits::kHeight / 32;
  // A pair is stored from an even register and the odd one after it, and ptxas keeps the accumulators there throughout.
  // Swapping the pair puts each in the other register bank than the partial result that the mainloop adds to it.
  static constexpr bool kSwapsPairs = kPromotesToFp32<Traits::kMode>;

 public:
  __device__ explicit SplitKEpilogue(Role<Traits> role) : Role<Traits>(role) {}

  __device__ void run(const Acc (&acc)[Traits::kWidth / 2], const WorkTile& tile) {
    const int rows = min(Traits::kHeight, tile.end_row - tile.row);
    // All consumers must have finished reading the stages.
    asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
#pragma unroll
    for (int i = 0; i < Traits::kWidth / 2; i += 2) {
      const int row = threadIdx.x / 32 * kWarpRows + lane() / 4 + i / 2 % 2 * 8;
      // With no promotion, the additions move the pair to adjacent registers here. ptxas would otherwise do that for
      // both epilogues.
      using Pair = Vector<Acc, 2>;
      const Pair pair = kSwapsPairs ? Pair{{acc[i + 1], acc[i]}} : Pair{{acc[i] + 0, acc[i + 1] + 0}};
      *reinterpret_cast<Pair*>(partial_sum(row, i / 4 * 8 + lane() % 4 * 2)) = pair;
    }
    release_shared_to_cluster();
    cluster_arrive();
    cluster_wait();

    const int quads_per_block = ceil_div(rows * kRowQuads, params.splits);
    const int begin = cluster_rank() * quads_per_block;
    const int end = min(begin + quads_per_block, rows * kRowQuads);
#pragma unroll 1
    for (int first = begin + threadIdx.x; first < end; first += kQuadsInFlight * kThreads) {
      Quad sums[kQuadsInFlight] = {};
      add_partial_sums(sums, first, end);
#pragma unroll
      for (int i = 0; i < kQuadsInFlight; ++i) {
        if (const int quad = first + i * kThreads; quad < end) store(sums[i], tile, quad);
      }
    }
  }

 private:
  __device__ Acc* partial_sum(int row, int column) const {
    return reinterpret_cast<Acc*>(this->a_tile(0)) + row * kPartialSumStride<Traits> + column;
  }

  __device__ void add_partial_sums(Quad (&sums)[kQuadsInFlight], int first, int end) const {
    constexpr int kBlocksInFlight = 4;
#pragma unroll 1
    for (int first_rank = 0; first_rank < params.splits; first_rank += kBlocksInFlight) {
      Quad loaded[kBlocksInFlight][kQuadsInFlight] = {};
#pragma unroll
      for (int j = 0; j < kBlocksInFlight * kQuadsInFlight; ++j) {
        const unsigned quad = first + j % kQuadsInFlight * kThreads;
        const int rank = first_rank + j / kQuadsInFlight;
        if (quad < end && rank < params.splits) {
          const uint4 bits = load_from_cluster(partial_sum(quad / kRowQuads, quad % kRowQuads * 4), rank);
          memcpy(&loaded[j / kQuadsInFlight][j % kQuadsInFlight], &bits, sizeof bits);
        }
      }
#pragma unroll
      for (const auto& of_block : loaded) {
#pragma unroll
        for (int i = 0; i < 4 * kQuadsInFlight; ++i) sums[i / 4].values[i % 4] += of_block[i / 4].values[i % 4];
      }
    }
  }

  __device__ void store(const Quad& sums, const WorkTile& tile, unsigned quad) const {
    const Gemm& gemm = params.gemm;
    const int row = quad / kRowQuads;
    const int column = quad % kRowQuads * 4;
    float results[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float bias = gemm.bias ? shared.biases[column + i] : 0;
      const float sum = sums.get(i ^ kSwapsPairs);
      if constexpr (Traits::kBlockwise) {
        results[i] = sum + bias;
      } else {
        results[i] = fmaf(sum * shared.scales.rows[row], shared.scales.columns[column + i], bias);
      }
    }
    const uint2 pairs = {round_to_pair(results[0], results[1], gemm.bfloat16),
                         round_to_pair(results[2], results[3], gemm.bfloat16)};
    const int columns_left = gemm.n - tile.column - column;
    uint16_t* dst = gemm.out + (int64_t{tile.group} * gemm.m + tile.row + row) * gemm.n + tile.column + column;
    store_four(dst, pairs, columns_left, has_aligned_output(gemm));
  }
};

}  // namespace kbuild_kernels::hopper
