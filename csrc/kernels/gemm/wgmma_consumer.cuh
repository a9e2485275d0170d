// The consumer warpgroups of the kernel in wgmma_kernel.cuh, which run the mainloop and then an epilogue. Each takes 64
// rows of every tile, except in a ping-pong kernel. There the two take whole tiles in turns, so that the epilogue of
// one overlaps the mainloop of the other.
#pragma once

#include "kernels/gemm/wgmma_epilogue.cuh"
#include "kernels/gemm/wgmma_split_k.cuh"

namespace kbuild_kernels::hopper {

template <typename Traits>
class Consumer : Role<Traits> {
  using Role<Traits>::params;
  using Role<Traits>::shared;
  using RowBlock = AccumulatorOf<Traits::kMode>[Traits::kWidth / 2];
  // The registers hold the partial results of at most 192 columns, so a wider tile takes two passes for each k-tile.
  static constexpr int kPasses = Traits::kWidth <= 192 ? 1 : 2;
  // A narrow tile leaves enough registers for two partial results.
  static constexpr int kBuffers = Traits::kWidth <= 128 ? 2 : 1;
  // A branch that is taken leaves the tensor cores idle, so each iteration promotes this many k-tiles. More
  // would cost a wide tile more in misses of the instruction cache than it saves.
  static constexpr int kUnrolled = kBuffers == 2 ? 8 : 4;

 public:
  // The shuffle makes the compiler keep the row, which it would otherwise compute again for each k-tile.
  __device__ Consumer(Role<Traits> role, int warp)
      : Role<Traits>(role),
        warpgroup_(warp / 4),
        warp_(warp % Traits::kWarpsPerTile),
        first_row_(__shfl_sync(~0u, first_row(warp_), lane())),
        releaser_(role),
        a_descriptor_(make_smem_desc<kTileK>(role.a_tile(0) + warp_ / 4 * 64 * kTileK)),
        b_descriptor_(make_smem_desc<kTileK>(role.b_tile(0))) {}

  __device__ void run() {
    // The second warpgroup lets the first one start.
    if (Traits::kPingPong && warpgroup_ == 1) yield_tensor_cores();
    this->for_each_tile([&](const WorkTile& tile) {
      // The shuffle tells the compiler that the count is warp-uniform.
      const int k_tiles = __shfl_sync(~0u, tile.k_tiles, 0);
      if (!Traits::kPingPong || tile_state_.phase == warpgroup_) {
        compute(tile, k_tiles);
      } else {
        const unsigned position = state_.stage + k_tiles;
        state_ = {position % params.stages, state_.phase ^ position / params.stages % 2};
      }
      tile_state_.advance();
    });
  }

 private:
  // The factors of one k-tile's partial results, for each run of columns and each of this thread's two rows.
  struct StepScales {
    float factors[Traits::kRuns][2];
  };

  // The low words of the descriptors of one stage. The high words never change.
  struct StageDescriptors {
    uint32_t a;
    uint32_t b;
  };

  __device__ void compute(const WorkTile& tile, int k_tiles) {
    RowBlock acc[Traits::kRowBlocks];
    const bool has_successor = Traits::kPingPong && !__any_sync(~0u, tile.last);
    if (Traits::kPingPong) wait_for_tensor_cores();
    int last_stage = 0;
    if constexpr (kPromotesToFp32<Traits::kMode>) {
      mainloop_with_promotion(acc[0], k_tiles);
    } else {
      last_stage = mainloop(acc, k_tiles);
    }
    // This comes before the other warpgroup's turn, which could otherwise get two phases ahead on the same barrier.
    if (this->has_epilogue_params()) shared.epilogue_pipeline.consumer_wait(tile_state_);
    if (has_successor) yield_tensor_cores();
    // Shared memory limits the epilogue, so it reads its scales while the last MMAs are still in flight.
    const Epilogue<Traits> epilogue(*this, warp_);
    if constexpr (!kPromotesToFp32<Traits::kMode>) {
#pragma unroll
      for (RowBlock& block : acc) wgmma_wait_for(block);
      releaser_.release(last_stage);
    }

    if constexpr (!Traits::kPingPong) {
      if (params.splits > 1) return SplitKEpilogue<Traits>(*this).run(acc[0], tile);
    }
    if constexpr (Traits::kChunks) {
      if (Traits::kChunksInStage) shared.operand_pipeline.consumer_wait(state_);
      epilogue.write_chunks(acc, state_.stage, tile_state_);
      if (Traits::kChunksInStage) state_.advance(params.stages);
    } else {
      epilogue.store_directly(acc[0], tile);
    }
    if (lane() == 0) shared.epilogue_pipeline.empty[0].arrive();
  }

  // Named barriers 2 and 3 belong to the two warpgroups of a ping-pong kernel.
  __device__ void wait_for_tensor_cores() const { asm volatile("bar.sync %0, 256;" ::"r"(2 + warpgroup_) : "memory"); }
  __device__ void yield_tensor_cores() const { asm volatile("bar.arrive %0, 256;" ::"r"(3 - warpgroup_) : "memory"); }

  __device__ StageDescriptors current_descriptors() const {
    // Descriptors count addresses in units of 16 bytes.
    const uint32_t offset = state_.stage * (this->stage_bytes() / 16);
    return {uint32_t(a_descriptor_) + offset, uint32_t(b_descriptor_) + offset};
  }

  // Issues the wgmma instruction for one slice of a k-tile. It overwrites `acc` unless `accumulate` is true.
  template <typename Acc, int kColumnPairs>
  __device__ void issue_slice(Acc (&acc)[kColumnPairs], StageDescriptors stage, int row, int column, int slice,
                              bool accumulate) const {
    auto descriptor = [&](uint32_t low, int first) {
      return a_descriptor_ >> 32 << 32 | (low + first * kTileK / 16 + slice * kDescriptorSliceStep);
    };
    wgmma(acc, descriptor(stage.a, row), descriptor(stage.b, column), accumulate);
  }

  // Accumulates all of k in the tensor cores. The last MMAs are still in flight on return, and the result is the stage
  // that they read.
  __device__ int mainloop(RowBlock (&acc)[Traits::kRowBlocks], int k_tiles) {
    int previous_stage = 0;
    int k_tile = 0;
#pragma unroll 1
    do {
      shared.operand_pipeline.consumer_wait(state_);
      const StageDescriptors descriptors = current_descriptors();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kSlices * Traits::kRowBlocks; ++i) {
        const int block = i % Traits::kRowBlocks;
        const int slice = i / Traits::kRowBlocks;
        issue_slice(acc[block], descriptors, 64 * block, 0, slice, k_tile > 0 || slice);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (k_tile) releaser_.release(previous_stage);
      previous_stage = state_.stage;
      state_.advance(params.stages);
    } while (++k_tile < k_tiles);
    return previous_stage;
  }

  // Adds each k-tile's result to float32 accumulators. While one warpgroup adds, the other uses the tensor cores.
  __device__ void mainloop_with_promotion(RowBlock& acc, int k_tiles) {
#pragma unroll
    for (float& value : acc) value = 0;
    if (k_tiles == 0) return;
    if constexpr (Traits::kBlockwise) {
      shared.scales.pipeline.consumer_wait(scale_state_);
      read_scales(0);
    }
    shared.operand_pipeline.consumer_wait(state_);
    kBuffers == 1 ? promote_one_by_one(acc, k_tiles) : promote_overlapped(acc, k_tiles);
    if constexpr (Traits::kBlockwise) release_scales();
  }

  // The loop can end after any k-tile, which also keeps ptxas from moving the accumulators between registers. That
  // would put many of them in the same register bank as their partial results.
  __device__ void promote_one_by_one(RowBlock& acc, int k_tiles) {
    StageDescriptors descriptors = current_descriptors();
#pragma unroll 1
    for (unsigned iteration = 0;; ++iteration) {
#pragma unroll
      for (int step = 0; step < kUnrolled; ++step) {
        if (!promote_k_tiles<1>(acc, descriptors, iteration * kUnrolled + step, k_tiles)) return;
      }
    }
  }

  __device__ void promote_overlapped(RowBlock& acc, int k_tiles) {
    StageDescriptors descriptors = current_descriptors();
    int k_tile = 0;
#pragma unroll 1
    for (; k_tile + kUnrolled <= k_tiles; k_tile += kUnrolled) {
      promote_k_tiles<kUnrolled>(acc, descriptors, k_tile, k_tiles);
    }
#pragma unroll 1
    for (; k_tile < k_tiles; ++k_tile) promote_k_tiles<1>(acc, descriptors, k_tile, k_tiles);
  }

  // Computes and promotes kSteps k-tiles, and returns whether more follow. The first stage must be full, and so is the
  // next one on return. With two buffers, the tensor cores compute one pass while the previous one is added. Nothing is
  // in flight at the end, because ptxas serializes wgmma if a loop reads results that its previous iteration issued.
  //
  // Each instruction between a promotion and the next MMAs leaves the tensor cores idle, so whatever can be done while
  // MMAs are in flight is done then.
  template <int kSteps>
  __device__ bool promote_k_tiles(RowBlock& acc, StageDescriptors& descriptors, int first_k_tile, int k_tiles) {
    constexpr int kPassColumns = Traits::kWidth / kPasses;
    constexpr int kLag = kBuffers - 1;
    float partials[kBuffers][kPassColumns / 2];
    StepScales scales;
    int stages[kSteps] = {};
    bool next_is_full = false;
    // `index` counts the passes of all the steps. `pending` later ones stay in flight.
    auto promote_pass = [&](int index, auto pending) {
      const int step = index / kPasses;
      if (index % kPasses == 0) scales = take_scales<kSteps>(first_k_tile, step, k_tiles);
      wgmma_wait_for<pending>(partials[index % kBuffers]);
      if (index % kPasses == kPasses - 1) releaser_.release(stages[step]);
      promote(acc, partials[index % kBuffers], index % kPasses * kPassColumns, scales);
    };
#pragma unroll
    for (int index = 0; index < kSteps * kPasses; ++index) {
      const int step = index / kPasses;
      const bool ends_step = index % kPasses == kPasses - 1;
      wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        issue_slice(partials[index % kBuffers], descriptors, 0, index % kPasses * kPassColumns, slice, slice);
      }
      wgmma_commit();
      if (ends_step) {
        stages[step] = state_.stage;
        state_.advance(params.stages);
        descriptors = current_descriptors();
        // The compiler would otherwise compute the descriptors where they are used.
        asm volatile("" : "+r"(descriptors.a), "+r"(descriptors.b));
        if (step == kSteps - 1) next_is_full = shared.operand_pipeline.is_full(state_);
      }
      if (index >= kLag) promote_pass(index - kLag, std::integral_constant<int, kLag>{});
      if (kLag && index == kSteps * kPasses - 1) promote_pass(index, std::integral_constant<int, 0>{});
      if (ends_step && step < kSteps - 1) shared.operand_pipeline.consumer_wait(state_);
    }
    const bool more = first_k_tile + kSteps < k_tiles;
    if (__builtin_expect(more && next_is_full, true)) return true;
    if (more) shared.operand_pipeline.consumer_wait(state_);
    return more;
  }

  // `index` counts the k-tiles in the current stage of blockwise scales.
  __device__ void read_scales(unsigned index) {
    const int stage = scale_state_.stage;
#pragma unroll
    for (int r = 0; r < 2; ++r) row_scales_[r] = shared.scales.rows[stage][first_row_ + 8 * r][index];
#pragma unroll
    for (int i = 0; i < ceil_div(Traits::kRuns, 4); ++i) run_scales_[i] = shared.scales.runs[stage][index][i];
  }

  __device__ void release_scales() {
    __syncwarp();
    if (elect_one()) shared.scales.pipeline.empty[scale_state_.stage].arrive();
    scale_state_.advance();
  }

  // Returns the factors of the k-tile `first_k_tile + step`, and reads the scales of the next. A load from shared
  // memory is slow while wgmma reads it too, and one that was needed in the same step would hold up the instructions
  // behind it.
  template <int kSteps>
  __device__ StepScales take_scales(unsigned first_k_tile, int step, int k_tiles) {
    static_assert(kScaleKTiles % kSteps == 0, "Only the last step may reach the end of a stage of scales.");
    StepScales scales = {};
    if constexpr (Traits::kBlockwise) {
#pragma unroll
      for (int i = 0; i < 2 * Traits::kRuns; ++i) {
        scales.factors[i / 2][i % 2] = run_scales_[i / 8].get(i / 2 % 4) * row_scales_[i % 2];
      }
      unsigned next = (kSteps == kScaleKTiles ? 0 : first_k_tile % kScaleKTiles) + step + 1;
      if (step == kSteps - 1 && next == kScaleKTiles) {
        next = 0;
        if (first_k_tile + kSteps < k_tiles) {
          release_scales();
          shared.scales.pipeline.consumer_wait(scale_state_);
        }
      }
      read_scales(next);
    }
    return scales;
  }

  // Adds the partial results of the columns from `begin` on to `acc`.
  template <int kPartials>
  __device__ void promote(RowBlock& acc, const float (&partial)[kPartials], int begin, const StepScales& scales) {
#pragma unroll
    for (int j = 0; j < kPartials; ++j) {
      const int i = begin / 2 + j;
      const float scale = Traits::kBlockwise ? scales.factors[i / 4 * 8 / Traits::kRunColumns][i / 2 % 2] : 1;
      acc[i] = fmaf(partial[j], scale, acc[i]);
      fence_operand(acc[i]);
    }
  }

  const int warpgroup_;
  const int warp_;  // It counts the warps that share a tile.
  const int first_row_;
  const StageReleaser<Traits> releaser_;
  const uint64_t a_descriptor_;  // These two describe the first stage.
  const uint64_t b_descriptor_;
  PipelineState<Traits::kMaxStages> state_;
  PipelineState<BlockwiseScales<Traits>::kStages> scale_state_;
  PipelineState<1> tile_state_;
  float row_scales_[2];  // These two hold the blockwise scales of the next k-tile.
  Vector<float, 4> run_scales_[ceil_div(Traits::kRuns, 4)];
};

}  // namespace kbuild_kernels::hopper
