// The online softmax of a warp's 16 queries, one block of keys at a time. mma.sync and wgmma both give a thread two
// rows of scores, where element i is in row i / 2 % 2 and column i / 4 * 8 + lane % 4 * 2 + i % 2. Scores are scaled by
// log2(e), so the exponentials are powers of two. The probabilities are not normalized until the epilogue.
#pragma once

#include <cfloat>

#include "kernels/attention/params.cuh"
#include "kernels/convert.cuh"

namespace kbuild_kernels::attention {

constexpr int kScoresPerThread = kBlock / 2;

// One value for each of a thread's two rows.
struct PerRow {
  float values[2];
  __device__ float& operator[](int row) { return values[row]; }
  __device__ float operator[](int row) const { return values[row]; }
  __device__ float for_element(int element) const { return values[element / 2 % 2]; }
};

__device__ inline int max3(int a, int b, int c) { return __vimax3_s32(a, b, c); }
__device__ inline float max3(float a, float b, float c) { return fmaxf(fmaxf(a, b), c); }

template <typename Traits>
class Softmax {
 public:
  __device__ explicit Softmax(unsigned thread = threadIdx.x) : owned_row_(thread % 2) {}

  // Four threads share two rows. A per-row value that is the same in all four takes one register instead of two if each
  // thread keeps it only for the row that this function returns.
  __device__ int owned_row() const { return owned_row_; }

  // Takes in a new block, whose scores are `raw_scores` times `scale`. Returns the factor by which the caller must
  // rescale the accumulators and row sums of the earlier blocks.
  template <typename Score>
  __device__ PerRow update_max(const Score (&raw_scores)[kScoresPerThread], PerRow scale,
                               float log2_max_probability = kLog2MaxProbability) {
    PerRow rescale;
    PerRow new_max;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Score thread_max[2] = {raw_scores[2 * r], raw_scores[2 * r]};
#pragma unroll
      for (int i = 2 * r; i < kScoresPerThread; i += 4) {
        thread_max[i / 4 % 2] = max3(thread_max[i / 4 % 2], raw_scores[i], raw_scores[i + 1]);
      }
      float row_max = max(thread_max[0], thread_max[1]) * scale[r];
      if (!Traits::kFp8) row_max = fmaxf(row_max, base_[r]);
      if (Traits::kFp8 && owned_row() == r) row_max = fmaxf(row_max, running_max_ - kNegligibleGap);
      row_max = fmaxf(row_max, __shfl_xor_sync(~0u, row_max, 1));
      new_max[r] = fmaxf(row_max, __shfl_xor_sync(~0u, row_max, 2));
      const float base = Traits::kFp8 ? new_max[r] - log2_max_probability : new_max[r];
      rescale[r] = exp2_approx(base_[r] - base);
      base_[r] = base;
    }
    running_max_ = fmaxf(running_max_, owned_row() ? new_max[1] : new_max[0]);
    return rescale;
  }

  template <typename Score>
  __device__ void exponentiate(float (&probs)[kScoresPerThread], const Score (&raw_scores)[kScoresPerThread],
                               PerRow scale) const {
#pragma unroll
    for (int i = 0; i < kScoresPerThread; ++i) {
      probs[i] = exp2_approx(fmaf(raw_scores[i], scale.for_element(i), -base_.for_element(i)));
    }
  }

  // Works like `exponentiate`. Its fused multiply-add leaves the rounding error of the maximum in the exponent, which
  // matters for huge scores. Those are therefore scaled and rounded first, so that the maximum minus itself is 0.
  __device__ void exponentiate_in_place(float (&scores)[kScoresPerThread], float scale) const {
    if (__any_sync(~0u, fmaxf(fabsf(base_[0]), fabsf(base_[1])) > 256)) {
#pragma unroll
      for (float& score : scores) score = __fmul_rn(score, scale);
      scale = 1;
    }
    exponentiate(scores, scores, {scale, scale});
  }

  // Returns the FP8 probability of a score, to within one step of the format and without an exponential. An FP8
  // number's bits are nearly linear in its logarithm: they are 8 * (log2 + 7), less between 0 and 0.7 and on average
  // 0.46. The caller must clamp the result to 0 from below.
  template <typename Score>
  __device__ int approximate_fp8_bits(Score raw_score, PerRow scale, int r) const {
    return __float2int_rn(fmaf(raw_score, 8 * scale[r], 55.54f - 8 * base_[r]));
  }

  __device__ float log_sum_exp(int r, float row_sum) const { return (base_[r] + log2f(row_sum)) * (1 / kLog2E); }

 private:
  // FP8 has a narrow range. Probabilities are therefore scaled so that the largest of each block, rather than of the
  // whole row, is just under 448. The exception is a block whose scores are all more than kNegligibleGap below the
  // row's maximum, which is too small to matter.
  static constexpr float kLog2MaxProbability = 8.807f;
  static constexpr float kNegligibleGap = 32;

  bool owned_row_;
  float running_max_ = -FLT_MAX;        // The largest score so far in `owned_row()`.
  PerRow base_ = {-FLT_MAX, -FLT_MAX};  // The score whose probability is 1.
};

// Applies the softmax scale with its own rounding step, so that a row's maximum minus itself is exactly 0 however large
// it is. A fused multiply-add would leave a remainder.
__device__ inline void scale_scores(float (&scores)[kScoresPerThread], const Params& params) {
#pragma unroll
  for (float& score : scores) score = __fmul_rn(score, params.scale * kLog2E);
}

// Scales a block's scores, and sets them to -inf for keys past the end or, under a causal mask, after the query.
template <typename Score>
__device__ void mask_scores(float (&scores)[kScoresPerThread], const Score (&raw_scores)[kScoresPerThread],
                            PerRow scale, const Visibility& visibility, int block, int query) {
  const int first_key = block * kBlock + threadIdx.x % 4 * 2;
  const int ends[2] = {visibility.end_key(query) - first_key, visibility.end_key(query + 8) - first_key};
#pragma unroll
  for (int i = 0; i < kScoresPerThread; ++i) {
    scores[i] = i / 4 * 8 + i % 2 < ends[i / 2 % 2] ? raw_scores[i] * scale.for_element(i) : -INFINITY;
  }
}

// Masks a partial block of block-sparse attention, whose head may also have a window.
__device__ inline void mask_partial_block(float (&scores)[kScoresPerThread], const Visibility& visibility, int block,
                                          int query) {
  mask_scores(scores, scores, {1, 1}, visibility, block, query);
  if (!visibility.has_window()) return;
  const int first_key = block * kBlock + threadIdx.x % 4 * 2;
  // Counting from this thread's first key makes each key's index a constant.
  Visibility shifted = visibility;
  shifted.sink -= first_key;
#pragma unroll
  for (int i = 0; i < kScoresPerThread; ++i) {
    if (!shifted.in_window(query - first_key + i / 2 % 2 * 8, i / 4 * 8 + i % 2)) scores[i] = -INFINITY;
  }
}

// A block's probabilities, rounded to kValueFormat, as the A operand of P @ V. One MMA instruction takes four words.
template <typename Traits>
struct ProbabilityFragments {
  uint32_t words[4 * Traits::kValueSlices];

  __device__ void round(const float (&probs)[kScoresPerThread]) {
#pragma unroll
    for (int i = 0; i < 4 * Traits::kValueSlices; ++i) {
      if constexpr (Traits::kFp8) {
        const float* source = probs + i / 2 * 8 + i % 2 * 2;
        words[i] = Fp8::pair(source[0], source[1]) | Fp8::pair(source[4], source[5]) << 16;
      } else {
        words[i] = round_to_pair(probs[2 * i], probs[2 * i + 1], Traits::kValueFormat == Format::kBFloat16);
      }
    }
  }

  // Replaces one FP8 word by approximations. The compiler then drops the exponentials that `round` would need for it.
  template <typename Score>
  __device__ void approximate(int word, const Softmax<Traits>& softmax, const Score (&raw_scores)[kScoresPerThread],
                              PerRow scale) {
    const Score* source = raw_scores + word / 2 * 8 + word % 2 * 2;
    auto bits = [&](int i) { return softmax.approximate_fp8_bits(source[i], scale, word % 2); };
    uint32_t high;
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(high) : "r"(bits(5)), "r"(bits(4)));
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(words[word]) : "r"(bits(1)), "r"(bits(0)), "r"(high));
  }
};

}  // namespace kbuild_kernels::attention
