// The gated activation kernels, which compute activation(first half of a row) * second half.
#include "kernels/activation.cuh"
#include "kernels/elementwise.cuh"

namespace kbuild_kernels {
namespace {

constexpr int kSmallInputElements = 1 << 16;

template <typename V, Activation kActivation>
__global__ void __launch_bounds__(ElementwiseGrid::kThreads)
    act_and_mul_kernel(ElementwiseGrid grid, Rows out, Rows x) {
  if (grid.out_of_bounds()) return;
  const V* in = row_ptr<V>(x, grid.row()) + grid.column();
  V* result = row_ptr<V>(out, grid.row()) + grid.column();
  // The store would otherwise have to translate its address after the loads, instead of beside them.
  if (threadIdx.x == 0) prefetch_inputs(result);
  wait_for_previous_kernel();

  const V gate = in[0];
  const V up = in[grid.columns()];
  *result = make_vector<V>([&](int i) { return activate<kActivation, typename V::Element>(gate.get(i)) * up.get(i); });
}

}  // namespace

cudaError_t act_and_mul(Activation activation, Rows out, Rows x, Shape shape, Gpu gpu) {
  return dispatch_vector(shape, {out, x}, [&](auto vector) {
    using V = decltype(vector);
    // GELU takes many instructions. On a small input the latency of one thread decides the kernel's time, so each
    // thread gets only two elements.
    if (activation == Activation::kGelu && V::kSize > 1 && shape.rows * shape.columns <= kSmallInputElements) {
      using Pair = Vector<typename V::Element, 2>;
      return ElementwiseGrid(shape.rows, shape.columns / 2)
          .run(act_and_mul_kernel<Pair, Activation::kGelu>, gpu, out, x);
    }
    auto kernel = act_and_mul_kernel<V, Activation::kSilu>;
    if (activation == Activation::kGelu) kernel = act_and_mul_kernel<V, Activation::kGelu>;
    if (activation == Activation::kGeluTanh) kernel = act_and_mul_kernel<V, Activation::kGeluTanh>;
    return ElementwiseGrid(shape.rows, shape.columns / V::kSize).run(kernel, gpu, out, x);
  });
}

}  // namespace kbuild_kernels
