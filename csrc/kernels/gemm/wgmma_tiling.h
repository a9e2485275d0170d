// The ways in which Hopper's GEMM kernel can divide a product among thread blocks.
#pragma once

#include <optional>

#include "kernels/gemm/gemm.h"

namespace kbuild_kernels::hopper {

struct TileShape {
  int height;
  int width;
};

// Each of these shapes is compiled for each mode.
constexpr TileShape kTileShapes[] = {{64, 32},   {64, 48},   {64, 64},   {64, 96},   {64, 128},
                                     {128, 64},  {128, 80},  {128, 96},  {128, 112}, {128, 128},
                                     {128, 144}, {128, 160}, {128, 192}, {128, 224}, {128, 256}};

// A promotion needs the other warpgroup to fill the tensor cores meanwhile, so it excludes ping-pong.
constexpr bool can_ping_pong(GemmMode mode, TileShape tile) {
  return !promotes_to_fp32(mode) && tile.height == 128 && (tile.width == 128 || tile.width == 192);
}

constexpr int kMaxSplits = 8;  // This is the largest portable cluster size.

// An SM has 228 KB of shared memory, of which the system takes 1 KB for each block.
constexpr int shared_bytes_per_block(int blocks_per_sm) { return (228 / blocks_per_sm - 1) << 10; }

struct Tiling {
  TileShape tile;
  // Two blocks whose tiles lie one above the other form a cluster. Each loads half of b, and multicasts it to both.
  bool multicast;
  int splits;         // This many blocks form a cluster that shares one tile and divides k. It excludes multicast.
  int blocks_per_sm;  // Two blocks fit on an SM if the tile is 64 rows high, each with half the pipeline stages.
  bool ping_pong;     // The two consumer warpgroups take whole tiles in turns. It excludes splits.

  int cluster_size() const { return multicast ? 2 : splits; }
  // Returns the number of rows that one cluster computes at a time.
  int cluster_height() const { return tile.height * (multicast ? 2 : 1); }
};

// Returns the tiling with the shortest estimated time.
Tiling choose_tiling(const Gemm& gemm, Gpu gpu);

// Makes the calling thread's products use this tiling, or restores the choice. Tests and tuning use it.
void force_tiling(std::optional<Tiling> tiling);

// Returns how many clusters the current GPU can run at once. A cluster must fit in one GPC, and cards of the same model
// differ in how many SMs each GPC has.
int resident_clusters(int cluster_size, int blocks_per_sm, Gpu gpu);

// Each mode has a file of its own, so that they compile in parallel.
template <GemmMode kMode>
cudaError_t launch_tiled(const Gemm& gemm, const Tiling& tiling, Gpu gpu);

}  // namespace kbuild_kernels::hopper
