// RMSNorm, with or without a residual.
#include "kernels/reduce.cuh"

namespace kbuild_kernels {
namespace {

// Packs per thread: one keeps too few loads in flight, and four take registers from other warps.
constexpr int kMostHeld = 2;

template <typename P>
__device__ P add(P a, P b) {
  if constexpr (kHasPairs<P>) {
    auto sums = pairs_of(a);
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i) sums.values[i] = __hadd2(sums.values[i], pairs_of(b).values[i]);
    return from_pairs<P>(sums);
  } else {
    return pack_of<P>([&](int i) { return a.get(i) + b.get(i); });
  }
}

template <typename P>
__device__ float sum_of_squares(P pack) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) sum = fmaf(pack.get(i), pack.get(i), sum);
  return sum;
}

template <typename P>
__device__ P scaled(P pack, P weight, float offset, float scale) {
  return pack_of<P>([&](int i) { return pack.get(i) * scale * (weight.get(i) + offset); });
}

// out = norm(in). With kAdd, first in += out: `in` is the residual and `out` is x.
template <typename P, bool kAdd, int kHeld>
__global__ void __launch_bounds__(kMostThreads)
    rmsnorm_kernel(Rows out_rows, Rows in_rows, const P* weight, float offset, float eps, int64_t rows, int length) {
  const int64_t row = static_cast<int64_t>(blockIdx.x) * blockDim.y + threadIdx.y;
  // A thread past the last row has nothing to move, but must still take part in the shuffles.
  const unsigned packs = row < rows ? length : 0;
  const unsigned first_unheld = kHeld == 1 ? packs : threadIdx.x + kHeld * blockDim.x;
  P* out = row_of<P>(out_rows, row);
  P* in = row_of<P>(in_rows, row);
  if (threadIdx.x < packs) expect_inputs(in + threadIdx.x, weight + threadIdx.x);
  await_inputs();

  // All loads come before any store, so that they are in flight together. With few rows, a first load of
  // the weight after the sum would add a trip to L2 to the whole time.
  P held[kHeld], addend[kHeld], first_weight;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (const unsigned at = threadIdx.x + i * blockDim.x; at < packs) {
      held[i] = in[at];
      if constexpr (kAdd) addend[i] = out[at];
      if (i == 0) first_weight = weight[at];
    }
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (const unsigned at = threadIdx.x + i * blockDim.x; at < packs) {
      if constexpr (kAdd) in[at] = held[i] = add(held[i], addend[i]);
      sum += sum_of_squares(held[i]);
    }
  }
#pragma unroll 1
  for (unsigned at = first_unheld; at < packs; at += blockDim.x) {
    P pack = in[at];
    if constexpr (kAdd) in[at] = pack = add(pack, out[at]);
    sum += sum_of_squares(pack);
  }

  const float scale = rsqrtf(__fdividef(over_row(Sum{sum}).value, static_cast<float>(length) * P::kSize) + eps);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (const unsigned at = threadIdx.x + i * blockDim.x; at < packs) {
      out[at] = scaled(held[i], i == 0 ? P(first_weight) : P(weight[at]), offset, scale);
    }
  }
#pragma unroll 1
  for (unsigned at = first_unheld; at < packs; at += blockDim.x) out[at] = scaled(in[at], weight[at], offset, scale);
}

template <bool kAdd>
cudaError_t run(Rows out, Rows in, const void* weight, float offset, float eps, Shape shape, Gpu gpu) {
  return with_pack(shape, {out, in, Rows{const_cast<void*>(weight), 0}}, [&](auto pack) {
    using P = decltype(pack);
    const int64_t packs = shape.columns / P::kSize;
    if (packs > INT_MAX) return cudaErrorInvalidConfiguration;
    return with_held<P, kMostHeld>(shape.rows, packs, gpu, [&](Grid grid, auto held) {
      return launch(rmsnorm_kernel<P, kAdd, decltype(held)::value>, grid, gpu, out, in, static_cast<const P*>(weight),
                    offset, eps, shape.rows, packs);
    });
  });
}

}  // namespace

cudaError_t rmsnorm(Rows out, Rows x, const void* weight, float offset, float eps, Shape shape, Gpu gpu) {
  return run<false>(out, x, weight, offset, eps, shape, gpu);
}

cudaError_t fused_add_rmsnorm(Rows x, Rows residual, const void* weight, float eps, Shape shape, Gpu gpu) {
  return run<true>(x, residual, weight, 0, eps, shape, gpu);
}

}  // namespace kbuild_kernels
