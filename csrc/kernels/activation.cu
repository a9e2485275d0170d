// Gated activations: out = activation(first half of a row) * second half.
#include <climits>
#include <type_traits>

#include "kernels/pack.cuh"

namespace kbuild_kernels {
namespace {

constexpr int kThreads = 256;

template <typename T>
__device__ float silu(float x) {
  if constexpr (std::is_same_v<T, float>) return x / (1 + expf(-x));
  // The fast forms err far below a 16-bit result's rounding, and keep the kernel bound by memory.
  return __fdividef(x, 1 + __expf(-x));
}

// A block covers blockDim.x packs of blockDim.y rows. Consecutive blocks go along a row.
template <typename P>
__global__ void __launch_bounds__(kThreads)
    silu_and_mul_kernel(Rows out, Rows x, int64_t rows, int64_t packs, unsigned blocks_per_row) {
  const int64_t row = static_cast<int64_t>(blockIdx.x / blocks_per_row) * blockDim.y + threadIdx.y;
  const int64_t at = static_cast<int64_t>(blockIdx.x % blocks_per_row) * blockDim.x + threadIdx.x;
  if (row >= rows || at >= packs) return;

  const P* in = row_of<P>(x, row);
  P gate = in[at];
  const P up = in[packs + at];
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) gate.set(i, silu<typename P::Element>(gate.get(i)) * up.get(i));
  row_of<P>(out, row)[at] = gate;
}

}  // namespace

cudaError_t silu_and_mul(Rows out, Rows x, Shape shape, cudaStream_t stream) {
  return with_pack(shape, {out, x}, [&](auto pack) {
    using P = decltype(pack);
    const int64_t packs = shape.columns / P::kSize;
    const int threads = threads_for(packs, kThreads);
    const dim3 block(threads, kThreads / threads);
    const int64_t blocks_per_row = ceil_div<int64_t>(packs, block.x);
    const int64_t blocks = blocks_per_row * ceil_div<int64_t>(shape.rows, block.y);
    if (blocks > INT_MAX) return cudaErrorInvalidConfiguration;
    silu_and_mul_kernel<P><<<blocks, block, 0, stream>>>(out, x, shape.rows, packs, blocks_per_row);
    return cudaGetLastError();
  });
}

}  // namespace kbuild_kernels
