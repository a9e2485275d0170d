// The two warps that load for the kernel in wgmma_kernel.cuh. They are separate so that the operands never wait for a
// scale.
#pragma once

#include "kernels/gemm/wgmma_storage.cuh"

namespace kbuild_kernels::hopper {

// Schedules the thread block's tiles, announces them to the other warps, and loads a and b with TMA. One thread runs
// it.
template <typename Traits>
class OperandLoader : Role<Traits> {
  using Role<Traits>::params;
  using Role<Traits>::shared;

 public:
  __device__ explicit OperandLoader(Role<Traits> role) : Role<Traits>(role) {}

  __device__ WorkTile first_tile() const { return work_tile(params.scheduler.at(params.gemm, cluster_index())); }

  // Finds the first tile and starts its first loads. A short kernel waits for little else, so this comes before the
  // other warps are ready. It needs only the operand pipeline's `full` barriers.
  __device__ void start() {
    if (params.gemm.group_sizes) wait_for_previous_kernel();
    tile_ = first_tile();
    if (!params.gemm.group_sizes) wait_for_previous_kernel();
    early_k_tiles_ = tile_.end_row ? min(tile_.k_tiles, kEarlyKTiles) : 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < early_k_tiles_; ++k_tile) load_k_tile(k_tile, true);
  }

  __device__ void run() {
    PipelineState<kQueuedTiles> queue;
    WorkTile& tile = tile_;
    for (int index = cluster_index() + params.clusters;; index += params.clusters) {
      tile.last = !params.scheduler.has_tile(params.gemm, index);
      shared.tile_pipeline.producer_acquire(queue);
      shared.tiles[queue.stage] = tile;
      shared.tile_pipeline.full[queue.stage].arrive();
      queue.advance();
#pragma unroll 1
      for (int k_tile = early_k_tiles_; k_tile < tile.k_tiles; ++k_tile) {
        shared.operand_pipeline.producer_acquire(state_);
        load_k_tile(k_tile, false);
      }
      if (Traits::kChunksInStage && params.splits == 1) {
        shared.operand_pipeline.producer_acquire(state_);
        shared.operand_pipeline.full[state_.stage].arrive();
        state_.advance(params.stages);
      }
      if (tile.last) return;
      tile = work_tile(params.scheduler.at(params.gemm, index));
      early_k_tiles_ = 0;
    }
  }

 private:
  static constexpr int kEarlyKTiles = 3;  // Every pipeline has at least this many stages.

  // Returns this block's share of its cluster's tile.
  __device__ WorkTile work_tile(TilePosition position) const {
    const Gemm& gemm = params.gemm;
    const unsigned rank = cluster_rank();
    const unsigned k_tiles = position.group < gemm.groups ? ceil_div(gemm.k, kTileK) : 0;
    WorkTile tile = {position, 0, int(k_tiles)};
    if (params.multicast) tile.row += rank * Traits::kHeight;
    // TMA is much slower on a box that reaches past the edge of its tensor. The last row of tiles therefore has a
    // shorter box, and any other such tile is moved back inside where it can be. It then overlaps its neighbor, and
    // both store the same values there.
    if (!gemm.group_sizes) tile.row = min(tile.row, gemm.m - params.last_a_rows);
    const int alignment = Traits::kBlockwise ? Traits::kRunColumns : 8;
    if (gemm.n % alignment == 0 && gemm.n >= Traits::kWidth) tile.column = min(tile.column, gemm.n - Traits::kWidth);
    if (params.splits > 1) {
      tile.first_k_tile = k_tiles * rank / params.splits;
      tile.k_tiles = k_tiles * (rank + 1) / params.splits - tile.first_k_tile;
    }
    if (Traits::kChunksInStage) tile.epilogue_stage = (state_.stage + k_tiles) % params.stages;
    return tile;
  }

  __device__ void load_k_tile(int index, bool early) {
    const int k = (tile_.first_k_tile + index) * kTileK;
    Barrier& full = shared.operand_pipeline.full[state_.stage];
    const bool is_short = params.last_a_rows < params.a_rows && tile_.row + params.a_rows > params.gemm.m;
    full.arrive_and_expect_tx(((is_short ? params.last_a_rows : params.a_rows) + Traits::kWidth) * kTileK);
    if (params.multicast && !early) {
      const int first = cluster_rank() * Traits::kWidth / 2;
      tma_load_to_pair(this->b_tile(state_.stage) + first * kTileK, params.b, {tile_.group, tile_.column + first, k},
                       full, params.b_cache_policy);
    } else {
      tma_load(this->b_tile(state_.stage), params.b, {tile_.group, tile_.column, k}, full, params.b_cache_policy);
    }
    // The other block may not have initialized its barriers yet, so an early load fetches both halves of b itself.
    if (params.multicast && early) {
      constexpr int kHalf = Traits::kWidth / 2;
      tma_load(this->b_tile(state_.stage) + kHalf * kTileK, params.b, {tile_.group, tile_.column + kHalf, k}, full,
               params.b_cache_policy);
    }
    const int batch = params.gemm.group_sizes ? 0 : tile_.group;
    tma_load(this->a_tile(state_.stage), is_short ? params.last_a : params.a, {batch, tile_.row, k}, full,
             kEvictNormal);
    state_.advance(params.stages);
  }

  PipelineState<Traits::kMaxStages> state_;
  WorkTile tile_;
  int early_k_tiles_;
};

// The first stage of blockwise scales. The operands' first loads fill the queues of memory for microseconds, and scales
// that the scale loader asked for would arrive behind them. The consumers have nothing to do yet, so they copy this
// stage ahead of those loads. A grouped product finds its first tile too late for that.
template <typename Traits>
class FirstScales : Role<Traits> {
  using Role<Traits>::params;
  using Role<Traits>::shared;

 public:
  __device__ explicit FirstScales(Role<Traits> role) : Role<Traits>(role) {}

  __device__ bool is_for_consumers() const { return !params.gemm.group_sizes; }

  // Each consumer thread copies half of a row's scales.
  __device__ void start(const WorkTile& tile) const {
    constexpr int kPerThread = kScaleKTiles / 2;
    static_assert(kPerThread == 4 && Traits::kRuns * kScaleKTiles <= 2 * Traits::kHeight, "One pass must be enough.");
    const Gemm& gemm = params.gemm;
    const int row = threadIdx.x / 2;
    const int first_step = threadIdx.x % 2 * kPerThread;
    const int steps = tile.row + row < gemm.m ? min(tile.k_tiles - first_step, kPerThread) : 0;
    float* dst = &shared.scales.rows[0][row][first_step];
    const float* src = &row_block_scale(gemm, tile.row + row, tile.first_k_tile + first_step);
    wait_for_previous_kernel();
    if (steps == kPerThread && params.row_scales_per_copy == kPerThread) {
      cp_async<kPerThread>(dst, src);
    } else {
#pragma unroll
      for (int step = 0; step < kPerThread; ++step) {
        if (step < steps) cp_async(dst + step, src + step * gemm.a.scale_k_stride);
      }
    }
    const int run = threadIdx.x / kScaleKTiles;
    if (const int step = threadIdx.x % kScaleKTiles; run < Traits::kRuns && step < tile.k_tiles) {
      cp_async(&shared.scales.runs[0][step][run / 4].values[run % 4],
               &column_block_scale(gemm, tile.column + run * Traits::kRunColumns, tile.first_k_tile + step));
    }
    cp_async_commit();
  }

  // The consumer warps arrive in place of the scale loader's 32 lanes.
  __device__ void finish() const {
    cp_async_wait<0>();
    __syncwarp();
    if (lane() < 32 / Traits::kConsumerWarps) shared.scales.pipeline.full[0].arrive();
  }
};

// Loads the scales and the biases, which may have any strides.
template <typename Traits>
class ScaleLoader : Role<Traits> {
  using Role<Traits>::params;
  using Role<Traits>::shared;

 public:
  __device__ explicit ScaleLoader(Role<Traits> role) : Role<Traits>(role) {}

  __device__ void run() {
    int copied_k_tiles = 0;
    if (Traits::kBlockwise && FirstScales<Traits>(*this).is_for_consumers()) {
      copied_k_tiles = kScaleKTiles;
      scale_state_.advance();
    }
    this->for_each_tile([&](const WorkTile& tile) {
      const Gemm gemm = product_of_group(params.gemm, tile.group, tile.end_row);
      if constexpr (Traits::kBlockwise) load_blockwise_scales(gemm, tile, copied_k_tiles);
      copied_k_tiles = 0;
      if (this->has_epilogue_params()) load_epilogue_params(gemm, tile);
    });
  }

 private:
  __device__ void load_blockwise_scales(const Gemm& gemm, const WorkTile& tile, int copied_k_tiles) {
#pragma unroll 1
    for (int done = copied_k_tiles; done < tile.k_tiles; done += kScaleKTiles) {
      shared.scales.pipeline.producer_acquire(scale_state_);
      if (const int step = lane() % kScaleKTiles; done + step < tile.k_tiles) {
        for (int run = lane() / kScaleKTiles; run < Traits::kRuns; run += 32 / kScaleKTiles) {
          cp_async(&shared.scales.runs[scale_state_.stage][step][run / 4].values[run % 4],
                   &column_block_scale(gemm, tile.column + run * Traits::kRunColumns, tile.first_k_tile + done + step));
        }
      }
      // Many small copies would hold up the consumers' reads of shared memory.
      if (params.row_scales_per_copy == 4) {
        copy_row_scales<4>(gemm, tile, done);
      } else if (params.row_scales_per_copy == 2) {
        copy_row_scales<2>(gemm, tile, done);
      } else {
        copy_row_scales<1>(gemm, tile, done);
      }
      shared.scales.pipeline.full[scale_state_.stage].arrive_after_copies();
      scale_state_.advance();
    }
  }

  template <int kPerCopy>
  __device__ void copy_row_scales(const Gemm& gemm, const WorkTile& tile, int done) {
    constexpr int kLanesPerRow = kScaleKTiles / kPerCopy;
    constexpr int kRowsPerPass = 32 / kLanesPerRow;
    const int step = lane() % kLanesPerRow * kPerCopy;
    if (done + step >= tile.k_tiles) return;
    const int rows = min(Traits::kHeight, tile.end_row - tile.row);
    const float* src = &row_block_scale(gemm, tile.row + lane() / kLanesPerRow, tile.first_k_tile + done + step);
#pragma unroll 4
    for (int row = lane() / kLanesPerRow; row < rows; row += kRowsPerPass) {
      cp_async<kPerCopy>(&shared.scales.rows[scale_state_.stage][row][step], src);
      src += kRowsPerPass * gemm.a.scale_stride;
    }
  }

  __device__ void load_epilogue_params(const Gemm& gemm, const WorkTile& tile) {
    constexpr int kColumnsPerLane = ceil_div(Traits::kWidth, 32);
    constexpr int kRowsPerLane = Traits::kHeight / 32;
    ColumnParams columns[kColumnsPerLane];
    float rows[kRowsPerLane];
#pragma unroll
    for (int i = 0; i < kColumnsPerLane; ++i) {
      columns[i] = load_column_params<Traits::kMode>(gemm, tile.column + 32 * i + lane());
    }
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) rows[i] = row_scale<Traits::kMode>(gemm, tile.row + 32 * i + lane());

    shared.epilogue_pipeline.producer_acquire(epilogue_state_);
#pragma unroll
    for (int i = 0; i < kColumnsPerLane; ++i) {
      if (const int column = 32 * i + lane(); column < Traits::kWidth) {
        shared.biases[column] = columns[i].bias;
        if constexpr (!Traits::kBlockwise) shared.scales.columns[column] = columns[i].scale;
      }
    }
    if constexpr (!Traits::kBlockwise) {
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) shared.scales.rows[32 * i + lane()] = rows[i];
    }
    shared.epilogue_pipeline.full[0].arrive();
    epilogue_state_.advance();
  }

  PipelineState<BlockwiseScales<Traits>::kStages> scale_state_;
  PipelineState<1> epilogue_state_;
};

}  // namespace kbuild_kernels::hopper
