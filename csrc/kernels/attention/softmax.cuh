// The online softmax of a warp's 16 queries, a block of keys at a time. Both matrix instructions give a thread
// two rows, and element i is in row i / 2 % 2 at column i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include <cfloat>

#include "kernels/attention/job.cuh"
#include "kernels/narrow.cuh"

namespace kbuild_kernels::attention {

constexpr int kScores = kBlock / 2;

// A number for each of a thread's two rows.
struct PerRow {
  float values[2];
  __device__ float& operator[](int row) { return values[row]; }
  __device__ float at(int element) const { return values[element / 2 % 2]; }
};

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline int largest(int a, int b, int c) { return __vimax3_s32(a, b, c); }
__device__ inline float largest(float a, float b, float c) { return fmaxf(fmaxf(a, b), c); }

template <typename M>
class Softmax {
 public:
  // `row` is this thread's first in the block.
  __device__ Softmax(const Job& job, const Work& work, int row) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if constexpr (M::kQuantized) {
        const int64_t block = job.query_sequence(work) * job.query_blocks + work.block;
        scale_[r] = job.quantized.query_scales[block * kBlock + row + 8 * r];
      } else {
        scale_[r] = fabsf(job.scale) * kLog2E;  // The sign goes into the queries.
      }
    }
  }

  // Starts on a block. The result is the factor that brings earlier sums to the unit of its weights.
  template <typename Score>
  __device__ PerRow start(const Score (&scores)[kScores], float key_scale) {
    return start_with(scores, {scale_[0] * key_scale, scale_[1] * key_scale});
  }

  template <int kFirst = 0, int kEnd = kScores, typename Score>
  __device__ void weigh(float (&weights)[kScores], const Score (&scores)[kScores]) {
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
#if MAGIC
      if constexpr (std::is_same_v<Score, int>)
        weights[i] = power_of_two(fmaf(__int_as_float(scores[i] + 0x4B400000), block_scale_.at(i),
                                       fmaf(-12582912.f, block_scale_.at(i), -base_.at(i))));
      else
#endif
        weights[i] = power_of_two(fmaf(scores[i], block_scale_.at(i), -base_.at(i)));
      sum_[i / 2 % 2] += weights[i];
    }
  }

  // Both for the first block, of which keys may lie after the last or after their query.
  __device__ void take_first(float (&weights)[kScores], const typename M::Score (&scores)[kScores], float key_scale,
                             const Job& job, const Work& work, int row) {
    const int own = work.last * kBlock + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const int query = work.block * kBlock + row + i / 2 % 2 * 8,
                last = job.causal ? min(query, job.keys - 1) : job.keys - 1;
      weights[i] = i / 4 * 8 + i % 2 <= last - own ? scores[i] * (scale_.at(i) * key_scale) : -INFINITY;
    }
    start_with(weights, {1, 1});
    weigh(weights, weights);
  }

  // At the end, for one row.
  __device__ float total(int r) {
    float sum = sum_[r];
    sum += __shfl_xor_sync(~0u, sum, 1);
    return sum + __shfl_xor_sync(~0u, sum, 2);
  }
  __device__ float logarithm(int r, float total) { return (base_[r] + log2f(total)) * (1 / kLog2E); }

 private:
  // FP8 has a short range. So a block's own largest weight, and not the row's, comes to just under 448, unless the
  // whole block is too small to count.
  static constexpr float kLargestWeight = 8.807f, kNegligible = 32;

  template <typename Score>
  __device__ PerRow start_with(const Score (&scores)[kScores], PerRow scale) {
    block_scale_ = scale;
    PerRow rescale;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Score own[2] = {scores[2 * r], scores[2 * r]};
#pragma unroll
      for (int i = 2 * r; i < kScores; i += 4) own[i / 4 % 2] = largest(own[i / 4 % 2], scores[i], scores[i + 1]);
      float top = max(own[0], own[1]) * scale[r];
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      top_[r] = fmaxf(top_[r], top);
      const float base = M::kFp8 ? fmaxf(top, top_[r] - kNegligible) - kLargestWeight : top_[r];
      rescale[r] = power_of_two(base_[r] - base);
      base_[r] = base;
      sum_[r] *= rescale[r];
    }
    return rescale;
  }

  PerRow scale_, block_scale_;
  PerRow top_ = {-FLT_MAX, -FLT_MAX};   // The largest score so far.
  PerRow base_ = {-FLT_MAX, -FLT_MAX};  // The score whose weight is 1.
  PerRow sum_ = {};                     // Of this thread's columns.
};

// Rounded, as the left side of the second product. Four words make a slice.
template <typename M>
struct Weights {
  uint32_t words[4 * M::kValueSlices];

  __device__ void round(const float (&weights)[kScores]) {
#pragma unroll
    for (int i = 0; i < 4 * M::kValueSlices; ++i) {
      if constexpr (M::kFp8) {
        const float* four = weights + i / 2 * 8 + i % 2 * 2;
        words[i] = Fp8::pair(four[0], four[1]) | Fp8::pair(four[4], four[5]) << 16;
      } else {
        words[i] = rounded_pair(weights[2 * i], weights[2 * i + 1], M::kValueFormat == Format::kBFloat16);
      }
    }
  }
};

}  // namespace kbuild_kernels::attention
