// Chooses the tiling of a product on Hopper, by estimating the time of each.
//
// The estimate is in nanoseconds, and leaves out what all tilings have in common. Its constants were fitted on an H200,
// to the times of the tilings of the grid in benchmarks/products.py and of random shapes. They only have to rank the
// tilings.
#include "kernels/gemm/wgmma_tiling.h"

#include <algorithm>
#include <cmath>
#include <iterator>

namespace kbuild_kernels {
namespace hopper {
namespace {

// The time that an SM takes for one k-tile of a tile: plainly, with promotion to float32, and with ping-pong.
struct KTileCost {
  TileShape tile;
  float plain;
  float promoting;
  float ping_pong;
};

constexpr KTileCost kKTileCosts[] = {
    {{64, 32}, 100, 103, 0},     {{64, 48}, 106, 113, 0},     {{64, 64}, 126, 142, 0},   {{64, 96}, 150, 184, 0},
    {{64, 128}, 186, 212, 0},    {{128, 64}, 198, 231, 0},    {{128, 80}, 211, 248, 0},  {{128, 96}, 251, 284, 0},
    {{128, 112}, 289, 344, 0},   {{128, 128}, 310, 345, 314}, {{128, 144}, 325, 397, 0}, {{128, 160}, 372, 426, 0},
    {{128, 192}, 453, 490, 445}, {{128, 224}, 502, 593, 0},   {{128, 256}, 573, 630, 0},
};
static_assert(std::size(kKTileCosts) == std::size(kTileShapes), "Every tile needs a cost.");

// Two blocks on an SM get in each other's way a little, both in computing and in reading memory.
constexpr float kSharedSmFactor = 1.02f;
constexpr float kSharedSmMemoryFactor = 1.034f;
// A ping-pong tile takes at least as long as the other warpgroup's epilogue.
constexpr float kPingPongEpiloguePerResult = 0.115f;
// Each stage of the pipeline gets one k-tile in this time at best.
constexpr float kLoadLatency = 1040;
// The GPU is at its power limit, so idle SMs give this share of their time back as a higher clock.
constexpr float kIdleRefund = 0.121f;
constexpr float kL2BytesPerNanosecond = 64400;
constexpr float kMemoryBytesPerNanosecond = 3880;
// A tile of 64 rows stores its results in pieces of 32 bytes, which memory takes more slowly than whole lines.
constexpr float kDirectStoreFactor = 1.91f;
// If k is split, tiles that lie one above the other read b as if it were this much larger.
constexpr float kSplitRereadFactor = 1.28f;
// An SM pays this for each of its tiles of 64 rows, if they promote to float32.
constexpr float kPerShortPromotingTile = 3.02f;
// These are paid for each wave of tiles.
constexpr float kPerTile = 144;
constexpr float kPerResult = 0.0313f;
constexpr float kPerPingPongTile = 105;
constexpr float kPerSplitTile = 563;
constexpr float kPerSplitResult = 0.244f;
constexpr float kPerSplit = 173;
// These are paid once.
constexpr float kPerResultOfLastTile = 0.114f;
constexpr float kPerResultOfLastPingPongTile = 0.152f;
constexpr float kPartialChunk = 619;  // TMA cannot store the end of a tile whose width is no multiple of 64.
constexpr float kMulticastStart = 327;
// The stores of an SM's last tiles of 64 rows take this long for each column, however few rows they have.
constexpr float kPerColumnOfLastShortTile = 3.4f;
// A kernel that asks for only half of the shared memory is this much faster, even with one block on each SM.
constexpr float kHalfMemoryGain = 270;

thread_local std::optional<Tiling> forced_tiling;

// Returns the number of tiles that the rows of one product need. Only the device knows the sizes of groups, which are
// taken to vary by up to half of their mean.
float tiles_down(const Gemm& gemm, float rows, int height) {
  if (!gemm.group_sizes) return std::ceil(rows / height);
  float sum = 0;
  for (const float size : {0.625f, 0.875f, 1.125f, 1.375f}) sum += std::ceil(size * rows / height);
  return sum / 4;
}

// Returns the traffic to and from memory of one product with this many rows, weighted by how efficient it is.
float memory_bytes(const Gemm& gemm, float rows, const Tiling& tiling) {
  float b_bytes = float(gemm.n) * gemm.k;
  if (tiling.splits > 1 && rows > tiling.tile.height) b_bytes *= kSplitRereadFactor;
  float out_bytes = 2 * rows * gemm.n;
  if (tiling.tile.height == 64) out_bytes *= kDirectStoreFactor;
  return rows * gemm.k + b_bytes + out_bytes;
}

// Returns about how many pipeline stages fit beside the rest of the shared storage.
float pipeline_stages(const Tiling& tiling, float tile_rows) {
  if (tiling.tile.height == 64) {
    const float room = shared_bytes_per_block(tiling.blocks_per_sm) - (7 << 10);
    return std::min(16.f, std::floor(room / ((std::ceil(tile_rows / 8) * 8 + tiling.tile.width) * kTileK)));
  }
  const int room = (tiling.ping_pong && tiling.tile.width > 128 ? 200 : 192) << 10;
  return std::min(8, room / ((tiling.tile.height + tiling.tile.width) * kTileK));
}

// Returns the time that an SM computes for each of its tiles. `shared` says that it runs two at once.
float tile_compute_time(const Gemm& gemm, const Tiling& tiling, const KTileCost& cost, float k_tiles, bool shared) {
  if (tiling.ping_pong) {
    return std::max(k_tiles * cost.ping_pong, kPingPongEpiloguePerResult * tiling.tile.height * tiling.tile.width);
  }
  return k_tiles * (promotes_to_fp32(gemm.mode) ? cost.promoting : cost.plain) * (shared ? kSharedSmFactor : 1);
}

// Returns the time that the epilogues and the start add to the mainloops.
float overhead(const Gemm& gemm, const Tiling& tiling, float waves, float tiles_per_sm) {
  const TileShape tile = tiling.tile;
  const float results = float(std::min(gemm.m, tile.height)) * tile.width;
  float time = waves * (tiling.ping_pong ? kPerPingPongTile : kPerTile + kPerResult * tile.height * tile.width);
  if (tiling.multicast) time += kMulticastStart;
  if (tiling.blocks_per_sm == 2) time -= kHalfMemoryGain;
  if (tiling.splits > 1) return time + waves * (kPerSplitTile + kPerSplitResult * results + kPerSplit * tiling.splits);
  if (tile.height == 64) {
    time += kPerColumnOfLastShortTile * tile.width * std::min<float>(tiles_per_sm, tiling.blocks_per_sm);
  }
  if (tile.height == 64 && promotes_to_fp32(gemm.mode)) time += kPerShortPromotingTile * tiles_per_sm;
  if (tile.height > 64 && tile.width % 64) time += kPartialChunk;
  return time + results * (tiling.ping_pong ? kPerResultOfLastPingPongTile : kPerResultOfLastTile);
}

float estimate(const Gemm& gemm, const Tiling& tiling, const KTileCost& cost, int resident) {
  const float groups = gemm.groups;
  const float rows = gemm.group_sizes ? gemm.m / groups : gemm.m;
  const float width = tiling.tile.width;
  const float tile_rows = std::min(gemm.m, tiling.tile.height);
  const float tiles = groups * tiles_down(gemm, rows, tiling.cluster_height()) * std::ceil(gemm.n / width);
  const float k_tiles = std::ceil(std::ceil(float(gemm.k) / kTileK) / tiling.splits);
  const float waves = std::ceil(tiles / resident);

  const float mean_tiles_per_sm = tiles / resident * tiling.blocks_per_sm;
  const float tiles_per_sm = std::ceil(mean_tiles_per_sm);
  const bool shared = tiling.blocks_per_sm == 2 && tiles_per_sm > 1;
  const float compute = (tiles_per_sm - kIdleRefund * (tiles_per_sm - mean_tiles_per_sm)) *
                        tile_compute_time(gemm, tiling, cost, k_tiles, shared);
  const float k_tile_bytes = (tile_rows + width / (tiling.multicast ? 2 : 1)) * kTileK;
  const float l2 = tiles * tiling.cluster_size() * k_tiles * k_tile_bytes / kL2BytesPerNanosecond;
  const float memory =
      groups * memory_bytes(gemm, rows, tiling) / kMemoryBytesPerNanosecond * (shared ? kSharedSmMemoryFactor : 1);
  const float latency = waves * k_tiles * kLoadLatency / pipeline_stages(tiling, tile_rows);
  // The four overlap imperfectly, so this is a little more than the largest of them.
  auto cube = [](float time) { return time * time * time; };
  const float mainloops = std::cbrt(cube(compute) + cube(l2) + cube(memory) + cube(latency));
  return mainloops + overhead(gemm, tiling, waves, tiles_per_sm);
}

// A grouped product cannot split k, and each block of a split needs a k-tile.
int most_splits(const Gemm& gemm) {
  return gemm.group_sizes ? 1 : std::min(kMaxSplits, (gemm.k + kTileK - 1) / kTileK);
}

}  // namespace

void force_tiling(std::optional<Tiling> tiling) { forced_tiling = tiling; }

Tiling choose_tiling(const Gemm& gemm, Gpu gpu) {
  if (forced_tiling) {
    Tiling tiling = *forced_tiling;
    tiling.splits = std::min(tiling.splits, most_splits(gemm));
    return tiling;
  }
  Tiling best = {};
  float best_time = INFINITY;
  for (const KTileCost& cost : kKTileCosts) {
    auto consider = [&](const Tiling& tiling) {
      const int resident = resident_clusters(tiling.cluster_size(), tiling.blocks_per_sm, gpu);
      if (resident == 0) return;
      const float time = estimate(gemm, tiling, cost, resident);
      if (time >= best_time) return;
      best = tiling;
      best_time = time;
    };
    if (cost.tile.height > 64 && gemm.m <= 64) continue;
    // A split pays only if there are too few tiles, and leaving out the others keeps this search short.
    const float tiles =
        gemm.groups * std::ceil(float(gemm.m) / cost.tile.height) * std::ceil(float(gemm.n) / cost.tile.width);
    for (int blocks = 1; blocks <= (cost.tile.height == 64 ? 2 : 1); ++blocks) {
      for (const bool ping_pong : {false, true}) {
        if (ping_pong && !can_ping_pong(gemm.mode, cost.tile)) continue;
        if (gemm.m > cost.tile.height) consider({cost.tile, true, 1, blocks, ping_pong});
        consider({cost.tile, false, 1, blocks, ping_pong});
      }
      for (int splits = 2; splits <= most_splits(gemm) && tiles * splits <= 2 * gpu.multiprocessors; ++splits) {
        consider({cost.tile, false, splits, blocks, false});
      }
    }
  }
  return best;
}

}  // namespace hopper

cudaError_t gemm_wgmma(const Gemm& gemm, Gpu gpu) {
  const hopper::Tiling tiling = hopper::choose_tiling(gemm, gpu);
  switch (gemm.mode) {
    case GemmMode::kFp8:
      return hopper::launch_tiled<GemmMode::kFp8>(gemm, tiling, gpu);
    case GemmMode::kFp8Fast:
      return hopper::launch_tiled<GemmMode::kFp8Fast>(gemm, tiling, gpu);
    case GemmMode::kFp8Blockwise:
      return hopper::launch_tiled<GemmMode::kFp8Blockwise>(gemm, tiling, gpu);
    case GemmMode::kInt8:
      return hopper::launch_tiled<GemmMode::kInt8>(gemm, tiling, gpu);
    default:
      return cudaErrorNotSupported;
  }
}

}  // namespace kbuild_kernels
