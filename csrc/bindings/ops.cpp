#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <cmath>
#include <vector>

#include "bindings/call.h"

namespace kbuild_kernels {
namespace {

void check_norm(const Call& call, const Tensor& x, const Tensor& weight, double eps) {
  call.require_like_x("weight", weight);
  call.require(weight.dim() == 1 && weight.size(0) == last_size(x), "weight must have shape [", last_size(x),
               "], like the last dimension of x, but is ", weight);
  call.require(std::isfinite(eps) && eps >= 0, "eps must be finite and not negative, but is ", eps);
}

// Two halves of one buffer's rows interleave without sharing an element, and are allowed.
bool overlap(Rows a, Rows b, Shape shape, int64_t element_size) {
  if (a.data > b.data) std::swap(a, b);
  const int64_t distance = (static_cast<char*>(b.data) - static_cast<char*>(a.data)) / element_size;
  if (distance >= (shape.rows - 1) * a.stride + shape.columns) return false;
  const int64_t within = distance % a.stride;
  return a.stride != b.stride || within < shape.columns || within + shape.columns > a.stride;
}

Tensor rmsnorm_op(const Tensor& x, const Tensor& weight, double eps) {
  const Call call("rmsnorm", x);
  check_norm(call, x, weight, eps);
  Tensor out = torch::stable::new_empty(x, x.sizes());
  if (out.numel() == 0) return out;
  const Tensor input = with_rows(x), dense_weight = with_rows(weight);
  call.check(rmsnorm(*as_rows(out), *as_rows(input), dense_weight.data_ptr(), eps, call.shape_of(x), call.stream()));
  return out;
}

void fused_add_rmsnorm_op(const Tensor& x, const Tensor& residual, const Tensor& weight, double eps) {
  const Call call("fused_add_rmsnorm", x);
  check_norm(call, x, weight, eps);
  call.require_like_x("residual", residual);
  call.require(residual.sizes().equals(x.sizes()), "residual must have the shape of x (", x, "), but is ", residual);
  if (x.numel() == 0) return;
  const Rows x_rows = call.writable_rows("x", x), residual_rows = call.writable_rows("residual", residual);
  const Shape shape = call.shape_of(x);
  call.require(!overlap(x_rows, residual_rows, shape, x.element_size()), "x and residual must not share memory");
  const Tensor dense_weight = with_rows(weight);
  call.check(fused_add_rmsnorm(x_rows, residual_rows, dense_weight.data_ptr(), eps, shape, call.stream()));
}

Tensor silu_and_mul_op(const Tensor& x) {
  const Call call("silu_and_mul", x);
  call.require(last_size(x) % 2 == 0, "the last dimension of x must be even, but x is ", x);
  std::vector<int64_t> sizes(x.sizes().begin(), x.sizes().end());
  sizes.back() /= 2;
  Tensor out = torch::stable::new_empty(x, sizes);
  if (out.numel() == 0) return out;
  const Tensor input = with_rows(x);
  call.check(silu_and_mul(*as_rows(out), *as_rows(input), call.shape_of(out), call.stream()));
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY(kbuild_kernels, m) {
  m.def("rmsnorm(Tensor x, Tensor weight, float eps=1e-6) -> Tensor");
  m.def("fused_add_rmsnorm(Tensor(a!) x, Tensor(b!) residual, Tensor weight, float eps=1e-6) -> ()");
  m.def("silu_and_mul(Tensor x) -> Tensor");
}

// For every device, so that a CPU tensor gets a plain error and not the dispatcher's page of backends.
STABLE_TORCH_LIBRARY_IMPL(kbuild_kernels, CompositeExplicitAutograd, m) {
  m.impl("rmsnorm", TORCH_BOX(&rmsnorm_op));
  m.impl("fused_add_rmsnorm", TORCH_BOX(&fused_add_rmsnorm_op));
  m.impl("silu_and_mul", TORCH_BOX(&silu_and_mul_op));
}

}  // namespace kbuild_kernels
