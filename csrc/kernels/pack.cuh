// Moving elements 16 bytes at a time where the layout allows it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <initializer_list>

#include "kernels/ops.h"

namespace kbuild_kernels {

template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  using Element = T;
  static constexpr int kSize = N;
  T values[N];

  __device__ float get(int i) const { return static_cast<float>(values[i]); }
  __device__ void set(int i, float value) { values[i] = static_cast<T>(value); }
};

template <typename P>
__device__ P* row_of(Rows matrix, int64_t row) {
  return reinterpret_cast<P*>(static_cast<typename P::Element*>(matrix.data) + row * matrix.stride);
}

template <typename T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// The smallest power of two that is at least `n`, or `most`.
inline int threads_for(int64_t n, int most) {
  int threads = 1;
  while (threads < n && threads < most) threads *= 2;
  return threads;
}

// Calls `launch` with the widest Pack to which every row of every matrix is aligned.
template <typename Launch>
cudaError_t with_pack(Shape shape, std::initializer_list<Rows> matrices, Launch launch) {
  auto with_element = [&](auto element) {
    using T = decltype(element);
    uintptr_t bits = shape.columns * sizeof(T);
    for (Rows matrix : matrices) bits |= reinterpret_cast<uintptr_t>(matrix.data) | matrix.stride * sizeof(T);
    return bits % 16 == 0 ? launch(Pack<T, 16 / sizeof(T)>{}) : launch(Pack<T, 1>{});
  };
  switch (shape.dtype) {
    case DType::kHalf:
      return with_element(__half{});
    case DType::kBFloat16:
      return with_element(__nv_bfloat16{});
    case DType::kFloat:
      return with_element(float{});
  }
  return cudaErrorInvalidValue;
}

}  // namespace kbuild_kernels
