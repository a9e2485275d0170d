// The mainloop of block-sparse attention on Hopper. Two consumer warpgroups alternate on the tensor cores (ping-pong),
// so that the softmax of one overlaps the MMAs of the other. Within a warpgroup, Q @ K.T of the next block is issued
// together with P @ V of the previous one.
#include "kernels/attention/persistent.cuh"
#include "kernels/reduce.cuh"

namespace kbuild_kernels::attention {
namespace {

// The softmax denominators. Each thread sums its own columns, and the four threads of a row combine only at the end.
class RowSums {
 public:
  __device__ void add(PerRow rescale, const float (&probs)[kScoresPerThread]) {
    thread_sums_ = {thread_sums_[0] * rescale[0], thread_sums_[1] * rescale[1]};
#pragma unroll
    for (int i = 0; i < kScoresPerThread; ++i) thread_sums_[i / 2 % 2] += probs[i];
  }

  __device__ PerRow reduce() const {
    return {reduce_lanes(Sum{thread_sums_[0]}, 4).value, reduce_lanes(Sum{thread_sums_[1]}, 4).value};
  }

 private:
  PerRow thread_sums_ = {};
};

struct QkvTensorMaps {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
};

template <typename Traits>
class Mainloop {
 public:
  static constexpr int kConsumerWarpgroups = 2;
  using TensorMaps = QkvTensorMaps;

  __device__ void init(const TensorMaps& maps) {
    if (threadIdx.x > 0) return;
    prefetch_tensor_map(maps.q);
    prefetch_tensor_map(maps.k);
    prefetch_tensor_map(maps.v);
    scheduler_.init(1, 4 * kConsumerWarpgroups);
    k_pipeline_.init(1, 4 * kConsumerWarpgroups);
    v_pipeline_.init(1, 4 * kConsumerWarpgroups);
  }

  __device__ void produce(const Params& params, const TensorMaps& maps) {
    PipelineState<kStages> state;
    scheduler_.template schedule<Traits, kBlock>(params, [&](const WorkTile& tile, int tile_stage) {
      const Sequence& sequence = tile.sequence;
      tma_load_tokens<Layout>(q_, maps.q, sequence.batch, tile.head, sequence.first_query + tile.query_block * kBlock,
                              scheduler_.full[tile_stage]);
      BlockCursor cursor(params.block_list(tile));
      const int head = params.key_head(tile.head);
#pragma unroll 1
      for (int step = 0; step < tile.num_key_blocks; ++step) {
        const ListedBlock block = cursor.next();
        const int key = sequence.first_key + block.index * kBlock;
        k_pipeline_.producer_acquire(state);
        partial_blocks_[state.stage] = block.partial ? block.index : kWholeBlock;
        tma_load_tokens<Layout>(k_[state.stage], maps.k, sequence.batch, head, key, k_pipeline_.full[state.stage]);
        v_pipeline_.producer_acquire(state);
        tma_load_tokens<Layout>(v_[state.stage], maps.v, sequence.batch, head, key, v_pipeline_.full[state.stage]);
        state.advance();
      }
    });
  }

  __device__ void consume(const Params& params, int warp) {
    PipelineState<kStages> state;
    // The second warpgroup lets the first one start.
    if (warp >= 4) yield_tensor_cores(warp);
    scheduler_.for_each_tile([&](const WorkTile& tile, PipelineState<1> tile_state) {
      const int query = first_query(params, tile, warp);
      QueryFragments<Traits> queries(q_, warp);
      const float scale = queries.take_sign_of(params.scale * kLog2E);
      if (!tile.num_key_blocks) consumer_release(scheduler_, tile_state);
      Softmax<Traits> softmax;
      RowSums row_sums;
      float acc[Traits::kHeadSize / 2] = {};
      if (tile.num_key_blocks) {
        float scores[kScoresPerThread];
        ProbabilityFragments<Traits> probs;
        const Visibility visibility(params, tile.sequence, tile.head);
        auto mask = [&](int partial_block) {
          if (partial_block != kWholeBlock) mask_partial_block(scores, visibility, partial_block, query);
        };
        k_pipeline_.consumer_wait(state);
        wait_for_tensor_cores(warp);
        issue_qk(scores, queries, state);
        yield_tensor_cores(warp);
        const int first_partial_block = read_partial_block(state);
        wgmma_wait_for(scores);
        consumer_release(k_pipeline_, state);
        // Only a completed MMA proves that the queries have been read from shared memory.
        consumer_release(scheduler_, tile_state);
        mask(first_partial_block);
        softmax.update_max(scores, {scale, scale});
        softmax.exponentiate_in_place(scores, scale);
        row_sums.add({}, scores);
        probs.round(scores);
        v_pipeline_.consumer_wait(state);
#pragma unroll 1
        for (int step = 1; step < tile.num_key_blocks; ++step) {
          const PipelineState<kStages> previous = state;
          state.advance();
          k_pipeline_.consumer_wait(state);
          wait_for_tensor_cores(warp);
          issue_qk(scores, queries, state);
          issue_pv(acc, probs, previous);
          yield_tensor_cores(warp);
          const int partial_block = read_partial_block(state);
          wgmma_wait_for<1>(scores);
          consumer_release(k_pipeline_, state);
          mask(partial_block);
          const PerRow rescale = softmax.update_max(scores, {scale, scale});
          v_pipeline_.consumer_wait(state);
          wgmma_wait_for(acc);
          consumer_release(v_pipeline_, previous);
          // Late in a long row, most blocks change no maximum.
          if (__any_sync(~0u, rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
            for (int i = 0; i < Traits::kHeadSize / 2; ++i) acc[i] *= rescale.for_element(i);
          }
          softmax.exponentiate_in_place(scores, scale);
          row_sums.add(rescale, scores);
          probs.round(scores);
        }
        issue_pv(acc, probs, state);
        wgmma_wait_for(acc);
        consumer_release(v_pipeline_, state);
        state.advance();
      }
      epilogue(params, tile, query, acc, row_sums.reduce(), softmax);
    });
  }

 private:
  using Layout = typename Traits::KeyLayout;
  static constexpr int kStages = Traits::kHeadSize == 128 ? 3 : 4;
  static constexpr int kWholeBlock = -1;
  static_assert(kConsumerWarpgroups == 2, "The ping-pong barriers count the 256 threads of two warpgroups.");
  static_assert(64 * kConsumerWarpgroups == kBlock, "A work tile must be exactly one row of the block mask.");

  // The shuffle tells the compiler that the result is warp-uniform.
  __device__ int read_partial_block(PipelineState<kStages> state) const {
    return __shfl_sync(~0u, partial_blocks_[state.stage], 0);
  }

  // Named barriers 1 and 2 belong to the two consumer warpgroups.
  __device__ static void wait_for_tensor_cores(int warp) {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4) : "memory");
  }
  __device__ static void yield_tensor_cores(int warp) {
    asm volatile("bar.arrive %0, 256;" ::"r"(2 - warp / 4) : "memory");
  }

  __device__ void issue_qk(float (&scores)[kScoresPerThread], const QueryFragments<Traits>& queries,
                           PipelineState<kStages> state) {
    const uint64_t keys = make_smem_desc<128>(k_[state.stage]);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < Layout::kSlices; ++i) {
      wgmma_rs<Traits::kKeyFormat, false>(scores, queries.slices[i], keys, Layout::offset(0, 2 * i) / 16, i);
    }
    wgmma_commit();
  }

  __device__ void issue_pv(float (&acc)[Traits::kHeadSize / 2], const ProbabilityFragments<Traits>& probs,
                           PipelineState<kStages> state) {
    // The descriptor of a transposed operand also holds the distance to its next 64 columns.
    const uint64_t values = make_smem_desc<128>(v_[state.stage]) | Layout::kPanelBytes / 16 << 16;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < Traits::kValueSlices; ++i) {
      wgmma_rs<Traits::kValueFormat, true>(acc, probs.words + 4 * i, values, Layout::offset(16 * i, 0) / 16, true);
    }
    wgmma_commit();
  }

  uint8_t q_[Layout::kBytes];
  uint8_t k_[kStages][Layout::kBytes];
  uint8_t v_[kStages][Layout::kBytes];
  int partial_blocks_[kStages];  // The index of each stage's key block if it needs masking, and otherwise kWholeBlock.
  TileScheduler<1> scheduler_;
  Pipeline<kStages> k_pipeline_;
  Pipeline<kStages> v_pipeline_;
};

}  // namespace

cudaError_t block_sparse_wgmma(const Attention& problem, const Allocate& allocate, Gpu gpu) {
  QkvTensorMaps maps = {};
  cudaError_t error = make_sequence_map(&maps.q, problem, problem.q, problem.heads, problem.queries);
  if (!error) error = make_sequence_map(&maps.k, problem, problem.k, problem.key_heads, problem.keys);
  if (!error) error = make_sequence_map(&maps.v, problem, problem.v, problem.key_heads, problem.keys);
  if (error) return error;
  return dispatch_16bit_traits(problem, [&](auto traits) {
    using Traits = decltype(traits);
    return launch_persistent<Traits, Mainloop<Traits>>(problem, allocate, gpu, maps);
  });
}

}  // namespace kbuild_kernels::attention
