// The compile-time traits, the parameters and the shared storage of the kernel in wgmma_kernel.cuh.
//
// A tile of 64 rows goes straight from registers to global memory, because its kernel is short and that ends it sooner.
// A taller one passes through shared memory in chunks of 64 rows by 64 columns. Beside the pipeline there is room for
// only some of a wide tile's chunks. Such a tile therefore takes one extra pipeline stage after its last k-tile, the
// epilogue stage, which holds the other chunks. In a ping-pong kernel that would hold up the other warpgroup's
// mainloop, so a wide tile passes through in two rounds of 64 rows instead.
#pragma once

#include <algorithm>
#include <numeric>

#include "kernels/gemm/tile.cuh"
#include "kernels/gemm/wgmma_tiling.h"
#include "kernels/ptx/wgmma.cuh"

namespace kbuild_kernels::hopper {

constexpr int kWarpRows = 16;  // wgmma gives each warp this many rows.
constexpr int kChunkSide = 64;
constexpr int kChunkBytes = kChunkSide * kChunkSide * 2;
// Blockwise scales are loaded for this many k-tiles at a time, which is a whole sector of row-major scales.
constexpr int kScaleKTiles = 8;
constexpr int kQueuedTiles = 4;

template <GemmMode kModeArg, int kHeightArg, int kWidthArg, bool kPingPongArg>
struct KernelTraits {
  static constexpr GemmMode kMode = kModeArg;
  static constexpr int kHeight = kHeightArg;
  static constexpr int kWidth = kWidthArg;
  static constexpr bool kPingPong = kPingPongArg;
  static constexpr bool kBlockwise = kMode == GemmMode::kFp8Blockwise;
  static constexpr int kWarpgroups = kHeight / 64;
  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kWarpsPerTile = kPingPong ? 4 : kConsumerWarps;
  static constexpr int kRowBlocks = kPingPong ? 2 : 1;  // A warpgroup has this many blocks of 64 rows in a tile.
  static constexpr int kThreads = 128 * (kWarpgroups + 1);
  static constexpr int kMaxStages = kHeight == 64 ? 16 : 8;
  // A tile's columns fall into runs of this length, none of which crosses from one blockwise scale to the next.
  static constexpr int kRunColumns = std::gcd(kWidth, kTileK);
  static constexpr int kRuns = kWidth / kRunColumns;
  static constexpr int kOutputRounds = kPingPong && kWidth > 128 ? 2 : 1;
  static constexpr int kChunksDown = kWarpgroups / kOutputRounds;
  static constexpr int kChunks = kHeight == 64 ? 0 : ceil_div(kWidth, kChunkSide) * kChunksDown;
  static constexpr int kOwnChunks = kPingPong ? kChunks : std::min(kChunks, kBlockwise&& kChunks > 4 ? 3 : 4);
  static constexpr int kStoreWarps = kChunks ? 2 : 0;
  static constexpr int kChunksInStage = kChunks - kOwnChunks;

  // Returns the room for a in a stage. A short tile takes only what it needs, which leaves room for more stages.
  __host__ __device__ static int a_bytes(int rows) { return (kHeight == 64 ? (rows + 7) & ~7 : kHeight) * kTileK; }

  static_assert(kHeight == 64 || kHeight == 128, "Each of one or two consumer warpgroups takes 64 rows.");
  static_assert(kWidth % 16 == 0 && kWidth <= 256, "INT8 wgmma and stmatrix take 16 columns, and wgmma at most 256.");
  static_assert(kHeight == 128 || kWidth <= 128, "Two blocks on an SM have too few registers for a wider tile.");
  static_assert(!kPingPong || (kHeight == 128 && kWidth <= 192 && !kPromotesToFp32<kMode>),
                "Ping-pong takes two warpgroups, each with the registers for a whole tile.");
  static_assert(kChunksInStage * kChunkBytes <= (kHeight + kWidth) * kTileK, "The chunks must fit in one stage.");
};

// TMA needs every row to be aligned to 16 bytes.
__host__ __device__ inline bool has_aligned_output(const Gemm& gemm) { return gemm.n % 8 == 0; }

// Stores four adjacent results, or the first `room` of them. With `aligned` rows, there is room for all or for none.
__device__ inline void store_four(uint16_t* dst, uint2 pairs, int room, bool aligned) {
  if (aligned) {
    if (room > 0) *reinterpret_cast<uint2*>(dst) = pairs;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < room) dst[i] = (i < 2 ? pairs.x : pairs.y) >> i % 2 * 16;
  }
}

struct KernelParams {
  CUtensorMap a;
  CUtensorMap last_a;  // Its box has `last_a_rows` rows.
  CUtensorMap b;
  CUtensorMap out;
  Gemm gemm;
  TileScheduler scheduler;  // It schedules the tiles of whole clusters.
  bool multicast;
  int splits;
  int cluster_size;
  int clusters;
  int stages;
  // TMA loads this many rows of a for each tile. If that is fewer than the tile's height, wgmma also reads whatever
  // follows them, which affects only results that are never stored.
  int a_rows;
  int last_a_rows;          // This replaces `a_rows` in the last row of tiles, if it is less.
  int row_scales_per_copy;  // This many blockwise scales of a row are adjacent and aligned.
  uint64_t b_cache_policy;
};

// A work tile is the part of the product that one thread block computes at a time.
struct alignas(16) WorkTile : TilePosition {
  int first_k_tile;
  int k_tiles;
  int epilogue_stage;
  int last;  // It is not 0 if the thread block has no more tiles after this one.
};

// One value for each column, ordered so that a thread reads its four out of every 16 columns with one load.
template <int kWidth>
struct PerColumn {
  Vector<float, 4> quads[kWidth / 16][4];

  __device__ float& operator[](int column) {
    return quads[column / 16][column % 8 / 2].values[column / 8 % 2 * 2 + column % 2];
  }
};

template <typename Traits>
struct RowwiseScales {
  PerColumn<Traits::kWidth> columns;
  float rows[Traits::kHeight];
};

template <typename Traits>
struct BlockwiseScales {
  static constexpr int kStages = Traits::kHeight == 64 ? 3 : 2;

  alignas(16) float rows[kStages][Traits::kHeight][kScaleKTiles];
  Vector<float, 4> runs[kStages][kScaleKTiles][ceil_div(Traits::kRuns, 4)];
  Pipeline<kStages> pipeline;
};

// The pipeline's stages follow this struct. Each holds a tile of a and then a tile of b.
template <typename Traits>
struct alignas(1024) SharedStorage {
  uint8_t own_chunks[std::max(Traits::kOwnChunks * kChunkBytes, 1)];
  alignas(128) std::conditional_t<Traits::kBlockwise, BlockwiseScales<Traits>, RowwiseScales<Traits>> scales;
  PerColumn<Traits::kWidth> biases;
  WorkTile tiles[kQueuedTiles];
  Pipeline<kQueuedTiles> tile_pipeline;
  Pipeline<Traits::kMaxStages> operand_pipeline;
  Pipeline<1> epilogue_pipeline;  // It guards the biases and the rowwise scales.
  Pipeline<1> output_pipeline;    // It guards the chunks.
};

__device__ inline int lane() { return threadIdx.x % 32; }

// Returns the first of a consumer thread's two rows in a tile. The second is 8 after it.
__device__ inline int first_row(int warp) { return warp * kWarpRows + lane() / 4; }

// What all the roles of a thread block have in common.
template <typename Traits>
struct Role {
  const KernelParams& params;
  SharedStorage<Traits>& shared;

  __device__ int a_bytes() const { return Traits::a_bytes(params.a_rows); }
  __device__ int stage_bytes() const { return a_bytes() + Traits::kWidth * kTileK; }
  __device__ uint8_t* a_tile(int stage) const {
    return reinterpret_cast<uint8_t*>(&shared + 1) + stage * stage_bytes();
  }
  __device__ uint8_t* b_tile(int stage) const { return a_tile(stage) + a_bytes(); }
  // Chunks are numbered down the tile, and then across it.
  __device__ uint8_t* output_chunk(int epilogue_stage, int chunk) const {
    if (chunk < Traits::kChunksInStage) return a_tile(epilogue_stage) + chunk * kChunkBytes;
    return shared.own_chunks + (chunk - Traits::kChunksInStage) * kChunkBytes;
  }
  __device__ bool has_epilogue_params() const { return !Traits::kBlockwise || params.gemm.bias; }

  // Calls `process` with each tile that the operand loader announces.
  template <typename Process>
  __device__ void for_each_tile(Process process) const {
    PipelineState<kQueuedTiles> state;
    for (bool last = false; !last; state.advance()) {
      shared.tile_pipeline.consumer_wait(state);
      const WorkTile& tile = shared.tiles[state.stage];
      // The vote tells the compiler that the loop condition is warp-uniform.
      last = __any_sync(~0u, tile.last);
      process(tile);
      __syncwarp();
      if (lane() == 0) shared.tile_pipeline.empty[state.stage].arrive();
    }
  }
};

// Hands stages back to the operand loader. With multicast each block writes into both, so both must hear of it.
template <typename Traits>
class StageReleaser {
 public:
  // The shuffle makes the compiler keep the address, which it would otherwise compute again for each stage.
  __device__ explicit StageReleaser(const Role<Traits>& role) {
    const uint32_t address = cluster_address(role.shared.operand_pipeline.empty, cluster_rank() ^ lane() % 2);
    first_barrier_ = __shfl_sync(~0u, lane() <= role.params.multicast ? address : 0, lane());
  }

  // All lanes of a warp call this.
  __device__ void release(int stage, int arrivals = 1) const {
    if (first_barrier_) Barrier::arrive_at(first_barrier_ + stage * sizeof(Barrier), arrivals);
  }

 private:
  uint32_t first_barrier_;  // It is 0 in the lanes that have no block to tell.
};

}  // namespace kbuild_kernels::hopper
