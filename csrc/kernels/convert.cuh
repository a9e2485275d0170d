// Conversion from float to FP8 and INT8. It rounds to nearest with ties to even, and saturates.
#pragma once

#include <cuda_fp8.h>

#include "kernels/vector.cuh"

namespace kbuild_kernels {

struct Fp8 {
  static constexpr float kMax = 448;
  // Before sm_89, cuda_fp8.h emulates this conversion in software.
  __device__ static uint32_t pair(float low, float high) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  }
};

struct Int8 {
  static constexpr float kMax = 127;
  __device__ static uint32_t pair(float low, float high) {
    uint32_t packed;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(packed) : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
    return packed;
  }
};

// Returns the scale that maps `amax` to `format_max`. It is never 0, so that a row of zeros can be divided by it.
__device__ inline float scale_from_amax(float amax, float format_max) {
  const float scale = amax * (1 / format_max);
  return scale < 0x1p-126f ? 0x1p-126f : scale;
}

// This is a single instruction, and is accurate to one unit in the last place.
__device__ inline float reciprocal(float scale) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(scale));
  return scale;
}

// This is a single instruction too, and is accurate to two units in the last place.
__device__ inline float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Multiplies a vector by `factor`, converts it to Format (Fp8 or Int8) and stores it.
template <typename Format, typename V>
__device__ void store_quantized(uint8_t* dst, const V& vector, float factor) {
  auto pair = [&](int i) { return Format::pair(vector.get(i) * factor, vector.get(i + 1) * factor); };
  if constexpr (V::kSize == 1) {
    *dst = Format::pair(vector.get(0) * factor, 0);
  } else {
    Vector<uint32_t, V::kSize / 4> words;
    static_assert(V::kSize % 4 == 0, "The converted bytes are stored as whole 32-bit words.");
#pragma unroll
    for (int i = 0; i < words.kSize; ++i) words.values[i] = pair(4 * i) | pair(4 * i + 2) << 16;
    *reinterpret_cast<decltype(words)*>(dst) = words;
  }
}

}  // namespace kbuild_kernels
