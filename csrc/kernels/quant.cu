// Quantization to FP8 and INT8.
#include "kernels/quant.cuh"

namespace kbuild_kernels {
namespace {

template <typename Loaded>
struct Plain {
  using P = Loaded;
  static constexpr bool kNorm = false;
  Rows x;

  __device__ const P* address(int64_t row, int64_t at) const { return row_of<P>(x, row) + at; }
  __device__ P load(int64_t row, int64_t at) const { return *address(row, at); }
  __device__ P values(P pack) const { return pack; }
};

template <typename Format>
cudaError_t run(Quantized out, Rows x, Shape shape, Gpu gpu) {
  return with_pack(shape, {x, step_of(out.group)},
                   [&](auto pack) { return quantize<Format>(out, Plain<decltype(pack)>{x}, shape, gpu); });
}

}  // namespace

cudaError_t quant_fp8(Quantized out, Rows x, Shape shape, Gpu gpu) { return run<Fp8>(out, x, shape, gpu); }

cudaError_t quant_int8(Quantized out, Rows x, Shape shape, Gpu gpu) { return run<Int8>(out, x, shape, gpu); }

}  // namespace kbuild_kernels
