// The mainloop of quantized attention on Hopper. In 8 bits the softmax takes longer than the MMAs, and one warp cannot
// keep its warp scheduler busy. Three or four consumer warpgroups therefore run side by side, although that leaves none
// of them enough registers to overlap its own softmax and MMAs.
#include <cmath>

#include "kernels/attention/wgmma_queries.cuh"

namespace kbuild_kernels::attention {
namespace {

// Without this, the warps of one warp scheduler fall into lockstep and compete for the same execution unit. Each warp
// therefore starts its softmax only when the previous warp of its scheduler is well into its own.
template <int kConsumerWarpgroups>
class SoftmaxStagger {
 public:
  __device__ void init() {
    for (Barrier& barrier : barriers_) barrier.init(1);
  }

  __device__ void wait(int warp, uint32_t blocks_done) { barriers_[warp].wait((blocks_done + (warp < 4)) % 2); }

  // ptxas would be free to move the arrival anywhere, so its predicate depends on some packed probabilities. The
  // predicate always holds, because those never have the bit pattern of a negative zero.
  __device__ void signal_next(int warp, uint32_t dependency = 0) {
    asm volatile(
        "{\n .reg .pred one;\n elect.sync _|one, -1;\n setp.ne.and.u32 one, %1, 0x80000000, one;\n"
        "@one mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(
            barriers_[warp < 4 * (kConsumerWarpgroups - 1) ? warp + 4 : warp % 4].address()),
        "r"(dependency)
        : "memory");
  }

 private:
  Barrier barriers_[4 * kConsumerWarpgroups];
};

template <typename Traits>
class Mainloop {
 public:
  static constexpr int kConsumerWarpgroups = Traits::kHeadSize == 64 ? 4 : 3;
  using TensorMaps = CUtensorMap;  // Only q needs one, because the quantized blocks are contiguous.

  __device__ void init(const CUtensorMap& q_map) {
    if (const unsigned i = threadIdx.x; i < kStages * kOnesBytes / 16) {
      const uint4 ones = {Traits::kOnes, Traits::kOnes, Traits::kOnes, Traits::kOnes};
      reinterpret_cast<uint4*>(v_[i % kStages] + ValueLayout::kBytes)[i / kStages] = ones;
      fence_async_proxy();
    }
    if (threadIdx.x != 128 * kConsumerWarpgroups) return;
    prefetch_tensor_map(q_map);
    queries_.init();
    stagger_.init();
    scheduler_.init(1, 4 * kConsumerWarpgroups);
    kv_pipeline_.init(1, 4 * kConsumerWarpgroups);
  }

  __device__ void produce(const Params& params, const CUtensorMap& q_map) {
    PipelineState<1> query_state;
    PipelineState<kStages> state;
    scheduler_.template schedule<Traits, kTileQueries>(params, [&](const WorkTile& tile, int tile_stage) {
      queries_.load(q_map, tile, query_state);
      Barrier& tile_barrier = scheduler_.full[tile_stage];
      tile_barrier.arrive_and_expect_tx(sizeof value_scales_[0]);
      bulk_load(value_scales_[tile_stage], params.value_scales(tile), sizeof value_scales_[0], tile_barrier);
      int64_t block = params.first_key_block(tile.sequence, params.key_head(tile.head)) + tile.num_key_blocks - 1;
#pragma unroll 1
      for (int step = 0; step < tile.num_key_blocks; ++step) {
        Barrier& barrier = kv_pipeline_.full[state.stage];
        kv_pipeline_.producer_acquire(state);
        barrier.arrive_and_expect_tx(KeyLayout::kBytes + ValueLayout::kBytes + sizeof key_scales_[0]);
        bulk_load(k_[state.stage], params.quantized.k + block * KeyLayout::kBytes, KeyLayout::kBytes, barrier);
        bulk_load(v_[state.stage], params.quantized.v + block * ValueLayout::kBytes, ValueLayout::kBytes, barrier);
        bulk_load(key_scales_[state.stage], params.quantized.key_scales + block * kKeyGroups, sizeof key_scales_[0],
                  barrier);
        --block;
        state.advance();
      }
    });
  }

  __device__ void consume(const Params& params, int warp) {
    PipelineState<kStages> state;
    // This counts the tiles in one register, where a PipelineState would take two.
    unsigned tiles_done = 0;
    auto tile_state = [&](unsigned ahead) {
      return PipelineState<2>{(tiles_done + ahead) % 2, (tiles_done + ahead) / 2 % 2};
    };
    KeyBlocks blocks = prepare_tile(params, warp, tile_state(0));
    for (; blocks.of_tile != scheduler_.kNoMoreTiles; tiles_done = __shfl_sync(~0u, tiles_done + 1, 0)) {
      const WorkTile& tile = scheduler_.tiles[tile_state(0).stage];
      // The shuffle makes the compiler keep the index. It would otherwise read it from a special register, which is
      // slow, several times for each key block.
      const unsigned thread = __shfl_sync(~0u, threadIdx.x, threadIdx.x);
      RunningState running = {Softmax<Traits>(thread)};
      attend(running, params, tile, blocks, warp, thread, state);
      // The fence that follows the quantization would wait for the epilogue's stores, so the next tile comes first.
      blocks = prepare_tile(params, warp, tile_state(1));
      const PerRow row_sums = {__shfl_sync(~0u, running.row_sum, 0, 4), __shfl_sync(~0u, running.row_sum, 1, 4)};
      epilogue(params, tile, first_query(params, tile, warp), running.acc, row_sums, running.softmax,
               tile.num_key_blocks ? value_scales_[tile_state(0).stage] : nullptr);
      consumer_release(scheduler_, tile_state(0));
    }
  }

 private:
  using KeyLayout = typename Traits::KeyLayout;
  using ValueLayout = typename Traits::ValueLayout;
  static constexpr int kStages = 4;
  static constexpr int kTileQueries = 64 * kConsumerWarpgroups;
  static constexpr int kAccumulators = Traits::kHeadSize / 2;
  // Head size 64 is faster without staggering.
  static constexpr bool kStaggered = Traits::kHeadSize == 128;
  static_assert(kStages % 2 == 0, "The stagger takes the parity of the blocks done from the stage index.");
  // Eight channels of ones follow the values in each stage. P @ V then also yields the row sums, from the same rounded
  // probabilities.
  static constexpr int kOnesBytes = 8 * kBlock;

  static_assert(kStages * kOnesBytes / 16 <= 128 * kConsumerWarpgroups, "Each thread writes at most 16 of the ones.");

  // Exponentials limit the kernel, so this many quarters of the probabilities are approximated. Each quarter makes the
  // kernel about 4% faster, and adds 0.07 points to its error of 3.65%. The exact ones carry a NaN to the result.
  static constexpr int kApproximatedQuarters = 3;
  static_assert(kApproximatedQuarters < 4, "An approximation turns a NaN into 0.");
  // The largest probability is 320. An approximation does not saturate, and 448 is only one step below FP8's NaN, which
  // the rounding of a score near a million could reach.
  static constexpr float kLog2MaxProbability = 8.3219f;

  struct RunningState {
    Softmax<Traits> softmax;
    float acc[kAccumulators] = {};
    float row_sum = 0;  // The softmax denominator of `owned_row()`.
  };

  // A warpgroup may lie past the last query, or need fewer key blocks than the others under a causal mask.
  struct KeyBlocks {
    int of_tile;
    int needed;
    int unmasked;  // All of the warpgroup's queries see all the keys of this many blocks.
  };

  // Waits for a tile, and quantizes its queries.
  __device__ KeyBlocks prepare_tile(const Params& params, int warp, PipelineState<2> tile_state) {
    scheduler_.consumer_wait(tile_state);
    const WorkTile& tile = scheduler_.tiles[tile_state.stage];
    const int warpgroup_query = tile.query_block * kTileQueries + warp / 4 * 64;
    const int last_query = min(warpgroup_query + 64, tile.sequence.queries) - 1;
    const Visibility visibility(params, tile.sequence);
    // The shuffles tell the compiler that the counts are warp-uniform.
    const KeyBlocks blocks = {
        __shfl_sync(~0u, tile.num_key_blocks, 0),
        __shfl_sync(~0u, warpgroup_query <= last_query ? visibility.key_blocks(last_query) : 0, 0),
        __shfl_sync(~0u, visibility.end_key(warpgroup_query) / kBlock, 0)};
    if (blocks.of_tile > 0) queries_.quantize(params, tile, warp, blocks.needed > 0);
    return blocks;
  }

  // Takes a tile's key blocks, from the last downwards.
  __device__ void attend(RunningState& running, const Params& params, const WorkTile& tile, KeyBlocks blocks, int warp,
                         unsigned thread, PipelineState<kStages>& state) {
    int block = blocks.of_tile - 1;
#pragma unroll 1
    for (; block >= blocks.needed; --block) {
      kv_pipeline_.consumer_wait(state);
      if (kStaggered) {
        stagger_.wait(warp, state.stage);
        stagger_.signal_next(warp);
      }
      consumer_release(kv_pipeline_, state);
      state.advance();
    }
    int raw_scores[kScoresPerThread];
#pragma unroll 1
    for (; block >= blocks.unmasked; --block) {
      const PerRow scale = compute_qk(raw_scores, warp, thread, state);
      float scores[kScoresPerThread];
      mask_scores(scores, raw_scores, scale, Visibility(params, tile.sequence), block, first_query(params, tile, warp));
      softmax_and_pv(running, scores, {1, 1}, warp, state);
    }
#pragma unroll 1
    for (; block >= 0; --block) {
      const PerRow scale = compute_qk(raw_scores, warp, thread, state);
      softmax_and_pv(running, raw_scores, scale, warp, state);
    }
  }

  // Computes Q @ K.T in INT8, and returns the scale that turns the integer results into scores.
  __device__ PerRow compute_qk(int (&raw_scores)[kScoresPerThread], int warp, unsigned thread,
                               PipelineState<kStages> state) {
    const uint64_t queries = queries_.descriptor(warp);
    const uint64_t keys = make_smem_desc<Traits::kHeadSize>(k_[state.stage]);
    kv_pipeline_.consumer_wait(state);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < KeyLayout::kSlices; ++i) {
      wgmma(raw_scores, queries + i * kDescriptorSliceStep, keys + i * kDescriptorSliceStep, i);
    }
    wgmma_commit();
    const float key_scale = key_scales_[state.stage][thread % 4];
    const PerRow scale = queries_.scales(thread);
    if (kStaggered) stagger_.wait(warp, state.stage);
    wgmma_wait_for(raw_scores);
    return {scale[0] * key_scale, scale[1] * key_scale};
  }

  template <typename Score>
  __device__ void softmax_and_pv(RunningState& running, const Score (&raw_scores)[kScoresPerThread], PerRow scale,
                                 int warp, PipelineState<kStages>& state) {
    const uint64_t values = make_smem_desc<128>(v_[state.stage]);
    const PerRow rescale = running.softmax.update_max(raw_scores, scale, kLog2MaxProbability);
    float float_probs[kScoresPerThread];
    running.softmax.exponentiate(float_probs, raw_scores, scale);
    ProbabilityFragments<Traits> probs;
    probs.round(float_probs);
#pragma unroll
    for (int word = 0; word < 4 * Traits::kValueSlices; ++word) {
      if (word / 2 % 4 < kApproximatedQuarters) probs.approximate(word, running.softmax, raw_scores, scale);
    }
    if (kStaggered) {
      // These words are ready soon after the row maxima.
      uint32_t dependency = 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) dependency |= probs.words[2 * i + 1];
      stagger_.signal_next(warp, dependency);
    }

    // FP8 tensor cores accumulate with reduced precision, so they sum only one block, and blocks are added in float32.
    float partial[kAccumulators + 4];
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < Traits::kValueSlices; ++i) {
      wgmma_rs<Format::kFp8, false>(partial, probs.words + 4 * i, values, i * kDescriptorSliceStep, i);
    }
    wgmma_commit();
    wgmma_wait_for(partial);
    consumer_release(kv_pipeline_, state);
    state.advance();
    running.row_sum = running.softmax.owned_row() ? fmaf(running.row_sum, rescale[1], partial[kAccumulators + 2])
                                                  : fmaf(running.row_sum, rescale[0], partial[kAccumulators]);
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) running.acc[i] = fmaf(running.acc[i], rescale.for_element(i), partial[i]);
  }

  QuantizedQueries<Traits, kTileQueries> queries_;
  uint8_t k_[kStages][KeyLayout::kBytes];
  uint8_t v_[kStages][ValueLayout::kBytes + kOnesBytes];
  float key_scales_[kStages][kKeyGroups];
  alignas(16) float value_scales_[2][Traits::kHeadSize];  // Each belongs to a stage of the scheduler.
  TileScheduler<2> scheduler_;
  Pipeline<kStages> kv_pipeline_;
  SoftmaxStagger<kConsumerWarpgroups> stagger_;
};

thread_local std::optional<bool> forced_quantization;

// The microseconds that a kernel takes for each work tile, and for each of its key blocks, measured on an H200.
struct TileCosts {
  int queries;
  float fixed;
  float per_key_block;
};

float estimate_microseconds(const Attention& problem, TileCosts costs, Gpu gpu) {
  const float sequences_per_batch = float(problem.sequences) / problem.batches;
  // Only the device knows the lengths of packed sequences, and most of the work is in those longer than the mean.
  const float share = std::min(2 / sequences_per_batch, 1.f);
  const float queries = share * problem.queries;
  float keys = share * problem.keys;
  if (problem.causal) {
    const float mean_position = problem.align_last_key ? keys - queries / 2 : queries / 2;
    keys = std::clamp(mean_position + kBlock, 1.f, std::max(keys, 1.f));
  }
  const float tiles =
      std::ceil(problem.queries / sequences_per_batch / costs.queries) * problem.sequences * problem.heads;
  // Tiles of equal length run in waves, and others fill each other's gaps.
  const bool equal = !problem.query_starts && (!problem.causal || keys > 2 * queries);
  const float waves = equal ? std::ceil(tiles / gpu.multiprocessors) : std::max(tiles / gpu.multiprocessors, 2.f);
  return waves * (costs.fixed + std::ceil(keys / kBlock) * costs.per_key_block);
}

// Quantizing takes another kernel, and a pass over the keys and values that short sequences do not repay.
bool quantization_pays(const Attention& problem, Gpu gpu) {
  const bool small_head = problem.head_size == 64;
  const TileCosts exact = small_head ? TileCosts{128, 1.8f, 1.15f} : TileCosts{128, 1.5f, 1.57f};
  const TileCosts quantized = small_head ? TileCosts{256, 1.5f, 1.5f} : TileCosts{192, 2.2f, 1.38f};
  // The pass reads each key and value in 16 bits and writes it in 8, at about 3.5 TB/s.
  const float bytes = 6.f * problem.batches * problem.key_heads * problem.keys * problem.head_size;
  const float pass = 4 + bytes / 3.5e6f;
  return pass + estimate_microseconds(problem, quantized, gpu) < estimate_microseconds(problem, exact, gpu);
}

}  // namespace

void force_quantization(std::optional<bool> quantize) { forced_quantization = quantize; }

cudaError_t quantized_wgmma(const Attention& problem, const Allocate& allocate, Gpu gpu) {
  if (!forced_quantization.value_or(quantization_pays(problem, gpu))) return block_sparse_wgmma(problem, allocate, gpu);
  return dispatch_head_size<Format::kInt8, Format::kFp8>(problem, [&](auto traits) {
    using Traits = decltype(traits);
    CUtensorMap q_map;
    const int box_tokens = 64 * Mainloop<Traits>::kConsumerWarpgroups;
    const cudaError_t error = make_sequence_map(&q_map, problem, problem.q, problem.heads, problem.queries, box_tokens);
    return error ? error : launch_persistent<Traits, Mainloop<Traits>>(problem, allocate, gpu, q_map);
  });
}

}  // namespace kbuild_kernels::attention
