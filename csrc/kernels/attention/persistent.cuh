// The persistent, warp-specialized kernel that both Hopper attention operators use, and its tile scheduler. One thread
// block stays on each SM. Its producer thread takes work tiles and loads their data with TMA, and each consumer
// warpgroup computes 64 queries.
//
// The Mainloop class is the kernel's shared storage. It supplies kConsumerWarpgroups, TensorMaps, init(), produce() and
// consume(). All threads call init().
#pragma once

#include "kernels/attention/prologue_epilogue.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace kbuild_kernels::attention {

// Hands a stage back to the producer. All lanes of a consumer warp call it once they have read the stage.
template <int kStages>
__device__ void consumer_release(Pipeline<kStages>& pipeline, PipelineState<kStages> state) {
  __syncwarp();
  if (elect_one()) pipeline.empty[state.stage].arrive();
}

// Loads a tile of 16-bit tokens, one panel of 64 columns at a time.
template <typename Layout>
__device__ void tma_load_tokens(uint8_t* dst, const CUtensorMap& map, int batch, int head, int token,
                                Barrier& barrier) {
  barrier.arrive_and_expect_tx(Layout::kBytes);
#pragma unroll
  for (int i = 0; i < Layout::kBytes / Layout::kPanelBytes; ++i) {
    tma_load(dst + i * Layout::kPanelBytes, map, batch, head, token, 64 * i, barrier);
  }
}

// A pipeline that passes work tiles from the producer to the consumers. The mainloop arrives on a stage's barrier, and
// may make it wait for the tile's queries.
template <int kStages>
struct TileScheduler : Pipeline<kStages> {
  static constexpr int kNoMoreTiles = -1;  // This is the number of key blocks in the entry after the last tile.

  WorkTile tiles[kStages];

  // Runs in the producer. Tiles differ in length, so an atomic counter gives each to the first thread block that is
  // free. The assignment does not affect the results.
  template <typename Traits, int kTileQueries, typename Produce>
  __device__ void schedule(const Params& params, Produce produce) {
    PipelineState<kStages> state;
    int index = blockIdx.x;
    while (true) {
      const WorkTile tile =
          index < params.tiles ? params.tile_at<Traits, kTileQueries>(index) : WorkTile{{}, 0, 0, kNoMoreTiles};
      this->producer_acquire(state);
      tiles[state.stage] = tile;
      if (tile.num_key_blocks > 0) {
        produce(tile, state.stage);
      } else {
        this->full[state.stage].arrive();
      }
      if (tile.num_key_blocks == kNoMoreTiles) return;
      index = gridDim.x + atomicAdd(params.tile_counter, 1);
      state.advance();
    }
  }

  // Runs in the consumers, and calls `consume` for each tile. `consume` must release the stage.
  template <typename Consume>
  __device__ void for_each_tile(Consume consume) {
    for (PipelineState<kStages> state;; state.advance()) {
      this->consumer_wait(state);
      WorkTile tile = tiles[state.stage];
      // The shuffle tells the compiler that the count is warp-uniform.
      tile.num_key_blocks = __shfl_sync(~0u, tile.num_key_blocks, 0);
      if (tile.num_key_blocks == kNoMoreTiles) return;
      consume(tile, state);
    }
  }
};

// setmaxnreg works on whole warpgroups, so the single producer thread gets a warpgroup of its own.
template <typename Mainloop>
constexpr int kPersistentThreads = 128 * (Mainloop::kConsumerWarpgroups + 1);

template <typename Mainloop>
__global__ void __launch_bounds__(kPersistentThreads<Mainloop>, 1)
    wgmma_kernel(const __grid_constant__ Params params, const __grid_constant__ typename Mainloop::TensorMaps maps) {
  extern __shared__ __align__(1024) uint8_t smem[];
  Mainloop& mainloop = pinned_shared_storage<Mainloop>(smem);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  mainloop.init(maps);
  __syncthreads();
  wait_for_previous_kernel();

  // The budget is the launch's registers per thread, summed over the warpgroups. The producer keeps at least 24, the
  // minimum of setmaxnreg, and the consumers share the rest in multiples of 8.
  constexpr int kRegisterBudget =
      512 / (Mainloop::kConsumerWarpgroups + 1) / 8 * 8 * (Mainloop::kConsumerWarpgroups + 1);
  constexpr int kConsumerRegisters = (kRegisterBudget - 24) / Mainloop::kConsumerWarpgroups / 8 * 8;
  if (warp >= 4 * Mainloop::kConsumerWarpgroups) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisterBudget -
                                                             Mainloop::kConsumerWarpgroups * kConsumerRegisters));
    if (threadIdx.x == 128 * Mainloop::kConsumerWarpgroups) mainloop.produce(params, maps);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    mainloop.consume(params, warp);
  }
}

inline cudaError_t make_sequence_map(CUtensorMap* map, const Attention& problem, const SequenceTensor& tensor,
                                     int heads, int tokens, int box_tokens = kBlock) {
  return make_tensor_map(
      map, tensor.data, 2, problem.head_size,
      {{tokens, tensor.token_stride}, {heads, tensor.head_stride}, {problem.batches, tensor.batch_stride}}, box_tokens);
}

template <typename Traits, typename Mainloop>
cudaError_t launch_persistent(const Attention& attention, const Allocate& allocate, Gpu gpu,
                              const typename Mainloop::TensorMaps& maps) {
  Params params(attention, 64 * Mainloop::kConsumerWarpgroups, Traits::kValueBytes);
  const auto prepare = Traits::kQuantized ? quantize_in_clusters : list_blocks;
  if (const cudaError_t error = prepare(&params, allocate, gpu)) return error;
  const LaunchConfig config = {std::min(params.tiles, gpu.multiprocessors), kPersistentThreads<Mainloop>,
                               sizeof(Mainloop)};
  return launch(wgmma_kernel<Mainloop>, config, gpu, params, maps);
}

}  // namespace kbuild_kernels::attention
