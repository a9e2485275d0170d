// A norm or an activation that is quantized to FP8 before it reaches memory.
#include "kernels/activation.cuh"
#include "kernels/quant.cuh"

namespace kbuild_kernels {
namespace {

template <typename P>
struct Two {
  P first, second;
};

template <typename Loaded>
struct Normed {
  using P = Loaded;
  static constexpr bool kNorm = true;
  Rows x;
  const P* weight;
  float share, eps;

  __device__ const P* address(int64_t row, int64_t at) const { return row_of<P>(x, row) + at; }
  __device__ Two<P> load(int64_t row, int64_t at) const { return {*address(row, at), weight[at]}; }
  __device__ auto values(const Two<P>& packs) const {
    return pack_of<Pack<float, P::kSize>>([&](int i) { return packs.first.get(i) * packs.second.get(i); });
  }
  __device__ float squares(const Two<P>& packs) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) sum = fmaf(packs.first.get(i), packs.first.get(i), sum);
    return sum;
  }
  __device__ float factor(float squares) const { return rsqrtf(squares * share + eps); }
};

template <typename Loaded>
struct Gated {
  using P = Loaded;
  static constexpr bool kNorm = false;
  Rows x;
  int64_t half;

  __device__ const P* address(int64_t row, int64_t at) const { return row_of<P>(x, row) + at; }
  __device__ Two<P> load(int64_t row, int64_t at) const {
    const P* gate = address(row, at);
    return {gate[0], gate[half]};
  }
  __device__ auto values(const Two<P>& packs) const {
    return pack_of<Pack<float, P::kSize>>([&](int i) {
      return activate<Activation::kSilu, typename P::Element>(packs.first.get(i)) * packs.second.get(i);
    });
  }
};

}  // namespace

cudaError_t rmsnorm_quant_fp8(Quantized out, Rows x, const void* weight, float eps, Shape shape, Gpu gpu) {
  return with_pack(shape, {x, Rows{const_cast<void*>(weight), 0}}, [&](auto pack) {
    using P = decltype(pack);
    return quantize<Fp8>(out, Normed<P>{x, static_cast<const P*>(weight), 1.0f / shape.columns, eps}, shape, gpu);
  });
}

cudaError_t silu_and_mul_quant_fp8(Quantized out, Rows x, Shape shape, Gpu gpu) {
  return with_pack(shape, {x, step_of(out.group)}, [&](auto pack) {
    using P = decltype(pack);
    return quantize<Fp8>(out, Gated<P>{x, shape.columns / P::kSize}, shape, gpu);
  });
}

}  // namespace kbuild_kernels
