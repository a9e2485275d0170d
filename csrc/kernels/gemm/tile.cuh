// The parts that all GEMM kernels share: the tile scheduler, the shared-memory swizzle, and the epilogue's loads and
// stores.
#pragma once

#include <type_traits>

#include "kernels/gemm/gemm.h"
#include "kernels/ptx/shared.cuh"
#include "kernels/vector.cuh"

namespace kbuild_kernels {

template <GemmMode kMode>
using AccumulatorOf = std::conditional_t<kMode == GemmMode::kInt8, int, float>;

template <GemmMode kMode>
constexpr bool kPromotesToFp32 = promotes_to_fp32(kMode);

// A slice is the 32 bytes along k that one MMA instruction takes from each row.
constexpr int kSlices = kTileK / 32;
static_assert(kTileK == 128, "The swizzle and the TMA boxes assume rows of 128 bytes.");

// Returns the offset of a row's 16-byte chunk under the 128-byte swizzle, which spreads a column of chunks over all
// banks.
__device__ inline uint32_t swizzled(uint32_t row, uint32_t chunk16) { return row * kTileK + (chunk16 ^ row % 8) * 16; }

// The rows of a and of the output that one matrix of b multiplies, and an output tile among them.
struct TilePosition {
  int group;
  int row;
  int end_row;  // The end of the group's rows. It is 0 for an index past the last tile of a grouped product.
  int column;
};

// Maps a linear index to an output tile. Within a group, tiles go down a band of rows before they move right, so that
// the tiles that run at the same time share their inputs in L2.
class TileScheduler {
 public:
  __host__ __device__ TileScheduler(const Gemm& gemm, int height, int width, int band_tiles = 8)
      : height_(height),
        width_(width),
        band_tiles_(band_tiles),
        tiles_m_(ceil_div(gemm.m, height)),
        tiles_n_(ceil_div(gemm.n, width)) {
    const int64_t tile_rows =
        gemm.group_sizes ? max_tile_rows(gemm.m, gemm.groups, height) : int64_t{tiles_m_} * gemm.groups;
    count_ = tile_rows * tiles_n_;
  }

  // For a grouped product this is an upper bound, because the host does not know the group sizes.
  __host__ __device__ int count() const { return count_; }

  __device__ bool has_tile(const Gemm& gemm, unsigned tile) const {
    return tile < count_ && (!gemm.group_sizes || gemm.tile_rows[tile / tiles_n_].rows > 0);
  }

  __device__ TilePosition at(const Gemm& gemm, unsigned tile) const {
    if (!gemm.group_sizes) {
      const unsigned group = quotient(tile, tiles_m_ * tiles_n_);
      return within_group({int(group), 0, gemm.m, int(group * tiles_m_)}, tiles_m_, tile);
    }
    const TileRow tile_row = gemm.tile_rows[tile / tiles_n_];
    if (tile_row.rows == 0) return {};
    return within_group(tile_row, ceil_div<unsigned>(tile_row.rows, height_), tile);
  }

 private:
  // A division takes over 100 cycles, which a short kernel feels, and most quotients of its first tile are 0.
  __device__ static unsigned quotient(unsigned a, unsigned b) { return a < b ? 0 : a / b; }

  __device__ TilePosition within_group(TileRow group, unsigned tiles_m, unsigned tile) const {
    const unsigned index = tile - group.first_tile_row * tiles_n_;
    const unsigned band_start = quotient(index, band_tiles_ * tiles_n_) * band_tiles_;
    const unsigned index_in_band = index - band_start * tiles_n_;
    const unsigned band_height = min(band_tiles_, tiles_m - band_start);
    const int row = group.first_row + (band_start + index_in_band % band_height) * height_;
    return {group.group, row, group.first_row + group.rows, int(index_in_band / band_height * width_)};
  }

  unsigned height_;
  unsigned width_;
  unsigned band_tiles_;
  unsigned tiles_m_;
  unsigned tiles_n_;
  int count_;
};

// Returns the plain product that a tile belongs to. Its `k` is 0 for the rows after the last group.
__device__ inline Gemm product_of_group(Gemm gemm, int group, int end_row) {
  if (!gemm.group_sizes) gemm.out += int64_t{group} * gemm.m * gemm.n;
  if (group == gemm.groups) gemm.k = 0;
  gemm.m = end_row;
  gemm.a.data += group * gemm.a.group_stride;
  gemm.a.scales += group * gemm.a.scale_group_stride;
  gemm.b.data += group * gemm.b.group_stride;
  gemm.b.scales += group * gemm.b.scale_group_stride;
  return gemm;
}

// The loads below clamp an out-of-bounds row or column to the last one. The results that use them are never stored.
template <GemmMode kMode>
__device__ float row_scale(const Gemm& gemm, int row) {
  return kMode == GemmMode::kFp8Blockwise ? 1 : gemm.a.scales[min(row, gemm.m - 1) * gemm.a.scale_stride];
}

struct ColumnParams {
  float scale;
  float bias;
  __device__ float apply(float sum) const { return fmaf(sum, scale, bias); }
};

template <GemmMode kMode>
__device__ ColumnParams load_column_params(const Gemm& gemm, int column) {
  column = min(column, gemm.n - 1);
  const uint16_t bias = gemm.bias ? gemm.bias[column] : 0;
  return {kMode == GemmMode::kFp8Blockwise ? 1 : gemm.b.scales[column * gemm.b.scale_stride],
          gemm.bfloat16 ? __uint_as_float(uint32_t{bias} << 16) : __half2float(__ushort_as_half(bias))};
}

__device__ inline const float& row_block_scale(const Gemm& gemm, int row, int k_tile) {
  return gemm.a.scales[min(row, gemm.m - 1) * gemm.a.scale_stride + k_tile * gemm.a.scale_k_stride];
}

__device__ inline const float& column_block_scale(const Gemm& gemm, int column, int k_tile) {
  return gemm.b.scales[min(column, gemm.n - 1) / kTileK * gemm.b.scale_stride + k_tile * gemm.b.scale_k_stride];
}

// Stores two adjacent 16-bit results, as far as they are in bounds. `column` must be even.
__device__ inline void store_pair(const Gemm& gemm, int row, int column, uint32_t pair) {
  if (row >= gemm.m || column >= gemm.n) return;
  uint16_t* dst = gemm.out + static_cast<int64_t>(row) * gemm.n + column;
  if (gemm.n % 2 == 0) {
    *reinterpret_cast<uint32_t*>(dst) = pair;
  } else {
    dst[0] = pair;
    if (column + 1 < gemm.n) dst[1] = pair >> 16;
  }
}

}  // namespace kbuild_kernels
