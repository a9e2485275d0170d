// The activation functions that the plain and the quantizing kernels share. T is the element type of the input.
#pragma once

#include "kernels/convert.cuh"

namespace kbuild_kernels {

// Returns x * sigmoid(y). For 16-bit types the error of the fast intrinsics is far below the rounding of the result,
// and they keep the kernels memory-bound.
template <typename T>
__device__ float mul_sigmoid(float x, float y) {
  if constexpr (sizeof(T) == sizeof(float)) return x / (1 + expf(-y));
  return __fdividef(x, 1 + __expf(-y));
}

// Returns the standard normal distribution function. erff would keep the 16-bit kernels from being memory-bound, so
// they use a polynomial for the base-2 logarithm of the tail, which is a minimax fit. The tail's relative error is
// below 4e-6 up to |x| = 4.5, and below 1e-4 up to 6, where the tail is 1e-9. The polynomial keeps falling from there.
template <typename T>
__device__ float normal_cdf(float x) {
  if constexpr (sizeof(T) == sizeof(float)) return 0.5f * (1 + erff(x * 0.70710678f));
  constexpr float kCoefficients[] = {
      5.92144315e-5f, -9.13386059e-4f, 8.44634604e-3f, -5.38442731e-2f, -0.458573341f, -1.15120745f, -1};
  float log2_tail = -1.70455007e-6f;
#pragma unroll
  for (const float coefficient : kCoefficients) log2_tail = fmaf(log2_tail, fabsf(x), coefficient);
  const float tail = exp2_approx(log2_tail);
  return x > 0 ? 1 - tail : tail;
}

template <Activation kActivation, typename T>
__device__ float activate(float x) {
  if constexpr (kActivation == Activation::kSilu) return mul_sigmoid<T>(x, x);
  if constexpr (kActivation == Activation::kGelu) return x * normal_cdf<T>(x);
  // (1 + tanh(u)) / 2 equals sigmoid(2u), and the second form has no cancellation for negative x.
  return mul_sigmoid<T>(x, 1.59576912f * x * (1 + 0.044715f * x * x));
}

struct ValueAndSlope {
  float value;
  float slope;
};

// Returns an activation and its derivative.
template <Activation kActivation, typename T>
__device__ ValueAndSlope activate_with_slope(float x) {
  if constexpr (kActivation == Activation::kGelu) {
    const float cdf = normal_cdf<T>(x);
    const float exponent = -0.5f * x * x;
    const float density = 0.39894228f * (sizeof(T) == sizeof(float) ? expf(exponent) : __expf(exponent));
    return {x * cdf, fmaf(x, density, cdf)};
  }
  // The other two are x * sigmoid(u), for some function u of x.
  constexpr bool kSilu = kActivation == Activation::kSilu;
  const float sigmoid = mul_sigmoid<T>(1, kSilu ? x : 1.59576912f * x * (1 + 0.044715f * x * x));
  // The sigmoid has long saturated where x * x overflows, and the limit keeps 0 from meeting an infinity there.
  const float u_slope = kSilu ? 1 : 1.59576912f * (1 + 3 * 0.044715f * fminf(x * x, 1e4f));
  const float value = x * sigmoid;
  return {value, fmaf(value * (1 - sigmoid), u_slope, sigmoid)};
}

}  // namespace kbuild_kernels
