#pragma once

#include "kernels/ops.h"

namespace kbuild_kernels {

// x * sigmoid(y). The fast forms err far below a 16-bit result's rounding, and keep kernels bound by memory.
template <typename T>
__device__ float gated(float x, float y) {
  if constexpr (sizeof(T) == sizeof(float)) return x / (1 + expf(-y));
  return __fdividef(x, 1 + __expf(-y));
}

template <Activation kActivation, typename T>
__device__ float activate(float x) {
  if constexpr (kActivation == Activation::kSilu) return gated<T>(x, x);
  if constexpr (kActivation == Activation::kGelu) return 0.5f * x * (1 + erff(x * 0.70710678f));
  // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
  return gated<T>(x, 1.59576912f * x * (1 + 0.044715f * x * x));
}

}  // namespace kbuild_kernels
