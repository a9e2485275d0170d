// RMSNorm, with or without a residual. A row stays in registers between its sum and its scaling, so
// memory is read once and written once.
#include <algorithm>
#include <climits>

#include "kernels/pack.cuh"

namespace kbuild_kernels {
namespace {

// Packs per thread: one keeps too few loads in flight, and four take registers from other warps.
// What is left of a very long row is read again, from L2.
constexpr int kHeld = 2;
constexpr int kMostThreads = 1024;
constexpr int kFewestThreads = 128;  // Short rows share a block, one for each threadIdx.y.

// Over the blockDim.x threads of one row, which is a power of two. Every thread gets the same sum.
__device__ float row_sum(float value) {
  const int width = min(blockDim.x, 32);
  for (int step = width / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  if (blockDim.x <= 32) return value;

  __shared__ float partial[kMostThreads / 32];
  const int warps = blockDim.x / 32;
  float* own = partial + threadIdx.y * warps;
  if (threadIdx.x % 32 == 0) own[threadIdx.x / 32] = value;
  __syncthreads();
  value = own[threadIdx.x % warps];
  for (int step = warps / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

template <typename P>
__device__ P add(P a, P b) {
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) a.set(i, a.get(i) + b.get(i));
  return a;
}

template <typename P>
__device__ float sum_of_squares(P pack) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) sum = fmaf(pack.get(i), pack.get(i), sum);
  return sum;
}

template <typename P>
__device__ P scaled(P pack, P weight, float scale) {
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) pack.set(i, pack.get(i) * scale * weight.get(i));
  return pack;
}

// out = norm(in). With kAdd, first in += out: `in` is the residual and `out` is x.
template <typename P, bool kAdd>
__global__ void __launch_bounds__(kMostThreads)
    rmsnorm_kernel(Rows out_rows, Rows in_rows, const P* __restrict__ weight, float eps, int64_t rows, int length) {
  const int64_t row = static_cast<int64_t>(blockIdx.x) * blockDim.y + threadIdx.y;
  // A thread past the last row has nothing to move, but must still take part in the shuffles.
  const unsigned packs = row < rows ? length : 0;
  const unsigned first_unheld = threadIdx.x + kHeld * blockDim.x;
  P* out = row_of<P>(out_rows, row);
  P* in = row_of<P>(in_rows, row);

  // All loads come before any store, so that they are in flight together.
  P held[kHeld], addend[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (const unsigned at = threadIdx.x + i * blockDim.x; at < packs) {
      held[i] = in[at];
      if constexpr (kAdd) addend[i] = out[at];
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
  for (unsigned at = first_unheld; at < packs; at += blockDim.x) {
    P pack = in[at];
    if constexpr (kAdd) in[at] = pack = add(pack, out[at]);
    sum += sum_of_squares(pack);
  }

  const float scale = rsqrtf(row_sum(sum) / (static_cast<float>(length) * P::kSize) + eps);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (const unsigned at = threadIdx.x + i * blockDim.x; at < packs) out[at] = scaled(held[i], weight[at], scale);
  }
  for (unsigned at = first_unheld; at < packs; at += blockDim.x) out[at] = scaled(in[at], weight[at], scale);
}

template <bool kAdd>
cudaError_t launch(Rows out, Rows in, const void* weight, float eps, Shape shape, cudaStream_t stream) {
  return with_pack(shape, {out, in, Rows{const_cast<void*>(weight), 0}}, [&](auto pack) {
    using P = decltype(pack);
    const int64_t packs = shape.columns / P::kSize;
    const int threads = threads_for(ceil_div<int64_t>(packs, kHeld), kMostThreads);
    const dim3 block(threads, std::max(1, kFewestThreads / threads));
    const int64_t blocks = ceil_div<int64_t>(shape.rows, block.y);
    if (blocks > INT_MAX || packs > INT_MAX) return cudaErrorInvalidConfiguration;
    rmsnorm_kernel<P, kAdd>
        <<<blocks, block, 0, stream>>>(out, in, static_cast<const P*>(weight), eps, shape.rows, packs);
    return cudaGetLastError();
  });
}

}  // namespace

cudaError_t rmsnorm(Rows out, Rows x, const void* weight, float eps, Shape shape, cudaStream_t stream) {
  return launch<false>(out, x, weight, eps, shape, stream);
}

cudaError_t fused_add_rmsnorm(Rows x, Rows residual, const void* weight, float eps, Shape shape,
                              cudaStream_t stream) {
  return launch<true>(x, residual, weight, eps, shape, stream);
}

}  // namespace kbuild_kernels
