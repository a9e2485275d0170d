// The queries of a work tile in Hopper's quantized attention. Each query is used by one tile only, so the consumers
// quantize it in shared memory, which saves a pass through global memory.
#pragma once

#include "kernels/attention/persistent.cuh"
#include "kernels/reduce.cuh"

namespace kbuild_kernels::attention {

template <typename Traits, int kQueries>
class alignas(1024) QuantizedQueries {
  static constexpr int kWarps = kQueries / 16;
  static constexpr int kVectors = Traits::kHeadSize / 16;  // Two lanes share a query, each with this many vectors.
  using LoadedLayout = SmemLayout<kQueries, 2 * Traits::kHeadSize>;
  using QuantizedLayout = SmemLayout<kQueries, Traits::kHeadSize>;
  static_assert(kQueries % 64 == 0 && kQueries <= 256, "Each warpgroup takes 64 queries, and TMA loads at most 256.");

 public:
  __device__ void init() {
    pipeline_.init(1, kWarps);
    for (uint32_t& phase : phases_) phase = 0;
  }

  // Runs in the producer.
  __device__ void load(const CUtensorMap& map, const WorkTile& tile, PipelineState<1>& state) {
    const int token = tile.sequence.first_query + tile.query_block * kQueries;
    pipeline_.producer_acquire(state);
    tma_load_tokens<LoadedLayout>(loaded_, map, tile.sequence.batch, tile.head, token, pipeline_.full[0]);
    state.advance();
  }

  // Every consumer warp calls this once for each `load`. A warpgroup whose queries are not `needed` only lets them go.
  __device__ void quantize(const Params& params, const WorkTile& tile, int warp, bool needed) {
    const PipelineState<1> state = {0, phases_[warp]};
    pipeline_.consumer_wait(state);
    if (needed) {
      if (params.bfloat16) {
        quantize_rows<__nv_bfloat16>(params, tile, warp);
      } else {
        quantize_rows<__half>(params, tile, warp);
      }
      fence_async_proxy();
      // Named barriers from 1 on belong to the consumer warpgroups.
      asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory");
    }
    consumer_release(pipeline_, state);
    if (threadIdx.x % 32 == 0) phases_[warp] = state.phase ^ 1;
    __syncwarp();
  }

  __device__ uint64_t descriptor(int warp) const {
    return make_smem_desc<Traits::kHeadSize>(quantized_ + warp / 4 * 64 * Traits::kHeadSize);
  }

  __device__ PerRow scales(unsigned thread) const { return scales_[thread / 4]; }

 private:
  template <typename T>
  __device__ void quantize_rows(const Params& params, const WorkTile& tile, int warp) {
    const int row = warp * 16 + threadIdx.x % 16;
    const int half = threadIdx.x % 32 / 16;
    Vector<T, 16> vectors[kVectors / 2];
    AbsMax abs_max = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 bits = *reinterpret_cast<const uint4*>(loaded_ + LoadedLayout::offset(row, half * kVectors + i));
      memcpy(static_cast<void*>(vectors[i / 2].values + i % 2 * 8), &bits, sizeof bits);
    }
#pragma unroll
    for (const auto& vector : vectors) abs_max.update(vector);
    abs_max.reduce_xor(16);
    const QueryScale scale(abs_max.value, params.scale);
#pragma unroll
    for (int i = 0; i < kVectors / 2; ++i) {
      uint8_t* dst = quantized_ + QuantizedLayout::offset(row, half * kVectors / 2 + i);
      store_quantized<Int8>(dst, vectors[i], scale.to_integers);
    }
    if (half == 0) scales_[warp * 8 + row % 8][row % 16 / 8] = scale.of_scores;
    if (!params.lse) return;

    // Subtracting the mean key shifts all scores of a query by the same amount. This writes that shift to the
    // log-sum-exp output, and the epilogue adds the rest.
    const float* means = params.quantized.key_means +
                         params.sequence_head(tile.sequence, params.key_head(tile.head)) * Traits::kHeadSize;
    Sum shift = {};
#pragma unroll 1
    for (int chunk = half * kVectors; chunk < (half + 1) * kVectors; ++chunk) {
      const auto vector = *reinterpret_cast<const Vector<T, 8>*>(loaded_ + LoadedLayout::offset(row, chunk));
      const auto mean = reinterpret_cast<const Vector<float, 8>*>(means)[chunk];
#pragma unroll
      for (int i = 0; i < 8; ++i) shift.value += vector.get(i) * mean.get(i);
    }
    shift.reduce_xor(16);
    const int query = tile.query_block * kQueries + row;
    if (half == 0 && query < tile.sequence.queries) {
      params.lse[query_index(params, tile.sequence, tile.head, query)] = shift.value * params.scale;
    }
  }

  uint8_t loaded_[LoadedLayout::kBytes];
  uint8_t quantized_[QuantizedLayout::kBytes];
  alignas(8) PerRow scales_[kQueries / 2];
  uint32_t phases_[kWarps];  // The mainloop has no register to spare for each warp's phase.
  Pipeline<1> pipeline_;
};

}  // namespace kbuild_kernels::attention
