// What a warp does around the mainloop: it loads its queries into registers, and at the end normalizes and stores its
// output rows.
#pragma once

#include "kernels/attention/softmax.cuh"
#include "kernels/ptx/shared.cuh"

namespace kbuild_kernels::attention {

// Returns the first of this thread's two queries. A warp has 16 queries, and the thread's second is 8 after its first.
__device__ inline int first_query(const Params& params, const WorkTile& tile, int warp) {
  return tile.query_block * params.tile_queries + warp * 16 + threadIdx.x % 32 / 4;
}

// A warp's queries, as the A operand of Q @ K.T.
template <typename Traits>
struct QueryFragments {
  uint32_t slices[Traits::KeyLayout::kSlices][4];

  __device__ QueryFragments(const uint8_t* block, int warp) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < Traits::KeyLayout::kSlices; ++i) {
      ldmatrix(slices[i], shared_address(block) + Traits::KeyLayout::offset(warp * 16 + lane % 16, 2 * i + lane / 16));
    }
  }

  // Moves the sign of a scale into 16-bit queries, and returns the positive scale that goes with them. The largest
  // product is then the largest score, and a masked product stays -inf when it is scaled.
  __device__ float take_sign_of(float scale) {
    if (scale > 0) return scale;
#pragma unroll
    for (int i = 0; i < 4 * Traits::KeyLayout::kSlices; ++i) {
      slices[i / 4][i % 4] = scale == 0 ? 0 : slices[i / 4][i % 4] ^ 0x80008000;
    }
    return scale == 0 ? 1 : -scale;
  }
};

// Stores a row that four threads hold, where `pair(j)` is this thread's two elements out of the j-th eight. Neighboring
// lanes exchange halves, so that four threads write a whole 32-byte sector. All lanes of the warp must call this.
template <int kHeadSize, typename Pair>
__device__ void store_row(uint16_t* row, bool in_bounds, Pair pair) {
  const int lane = threadIdx.x % 4;
  uint16_t* out = row + lane % 2 * 8 + lane / 2 * 4;
#pragma unroll
  for (int j = 0; j < kHeadSize / 8; j += 2) {
    const uint32_t left = pair(j);
    const uint32_t right = pair(j + 1);
    const uint32_t received = __shfl_xor_sync(~0u, lane % 2 ? left : right, 1);
    if (in_bounds) *reinterpret_cast<uint2*>(out + 8 * j) = lane % 2 ? uint2{received, right} : uint2{left, received};
  }
}

// Undoes the quantization of V, and stores two rows whose channels are in the order of `value_row_of_channel`.
template <typename T, int kCount>
__device__ void store_quantized_rows(uint16_t* const (&rows)[2], const bool (&in_bounds)[2], const float (&acc)[kCount],
                                     PerRow factors, const float* value_scales) {
#pragma unroll
  for (int group = 0; group < kCount / 16; ++group) {
    const int vector = 4 * group + threadIdx.x % 4;
    Vector<float, 8> scales = {};
    if (value_scales) scales = reinterpret_cast<const Vector<float, 8>*>(value_scales)[vector];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto results = make_vector<Vector<T, 8>>(
          [&](int i) { return acc[16 * group + i / 2 * 4 + 2 * r + i % 2] * factors[r] * scales.get(i); });
      if (in_bounds[r]) reinterpret_cast<uint4*>(rows[r])[vector] = reinterpret_cast<const uint4&>(results);
    }
  }
}

// Divides the accumulators by the softmax denominators, and stores two rows. Only quantized attention has
// `value_scales`, and only for a tile that has keys.
template <typename Traits>
__device__ void epilogue(const Params& params, const WorkTile& tile, int query,
                         const float (&acc)[Traits::kHeadSize / 2], PerRow row_sums, const Softmax<Traits>& softmax,
                         const float* value_scales = nullptr) {
  uint16_t* const first_row = token_ptr(params.out, tile.sequence.batch, tile.head, tile.sequence.first_query + query);
  uint16_t* const rows[2] = {first_row, first_row + 8 * params.out.token_stride};
  const bool in_bounds[2] = {query < tile.sequence.queries, query + 8 < tile.sequence.queries};
  PerRow factors;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    // The sum is 0 only for a query that sees no key.
    factors[r] = row_sums[r] == 0 ? 0 : reciprocal(row_sums[r]);
    if (params.lse && in_bounds[r] && threadIdx.x % 4 == 0) {
      float& lse = params.lse[query_index(params, tile.sequence, tile.head, query + 8 * r)];
      // The quantization of the queries has left there what subtracting the mean key took from the scores.
      const float shift = Traits::kQuantized && row_sums[r] != 0 ? lse : 0;
      lse = shift + softmax.log_sum_exp(r, row_sums[r]);
    }
  }
  if constexpr (Traits::kQuantized) {
    if (params.bfloat16) return store_quantized_rows<__nv_bfloat16>(rows, in_bounds, acc, factors, value_scales);
    store_quantized_rows<__half>(rows, in_bounds, acc, factors, value_scales);
  } else {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      store_row<Traits::kHeadSize>(rows[r], in_bounds[r], [&](int j) {
        const float* elements = acc + 4 * j + 2 * r;
        return round_to_pair(elements[0] * factors[r], elements[1] * factors[r],
                             Traits::kValueFormat == Format::kBFloat16);
      });
    }
  }
}

}  // namespace kbuild_kernels::attention
