#include "bindings/call.h"

#include <torch/csrc/stable/ops.h>

namespace kbuild_kernels {

using torch::headeronly::ScalarType;

Call::Call(const char* op, const Tensor& x) : op_(op), x_(x) {
  require(x.defined(), "x must be a tensor");
  const ScalarType type = x.scalar_type();
  require(type == ScalarType::Half || type == ScalarType::BFloat16 || type == ScalarType::Float,
          "x must be float16, bfloat16 or float32, but is ", x);
  require(x.dim() >= 1, "x must have at least one dimension");
  require(x.is_cuda(), "x must be on a CUDA device, but is ", x);
  dtype_ = type == ScalarType::Half ? DType::kHalf : type == ScalarType::BFloat16 ? DType::kBFloat16 : DType::kFloat;
  guard_.emplace(x.get_device_index());
}

void Call::require_like_x(const char* name, const Tensor& other) const {
  require(other.defined(), name, " must be a tensor");
  require(other.is_cuda() && other.get_device_index() == x_.get_device_index() &&
              other.scalar_type() == x_.scalar_type(),
          name, " must have the dtype and device of x (", x_, "), but is ", other);
}

Rows Call::writable_rows(const char* name, const Tensor& tensor) const {
  const std::optional<Rows> rows = as_rows(tensor);
  require(rows && rows->stride >= last_size(tensor), name,
          " is written in place, so its rows must be dense, evenly spaced and apart: pass ", name, ".contiguous()");
  return *rows;
}

Shape Call::shape_of(const Tensor& tensor) const {
  return {dtype_, tensor.numel() / last_size(tensor), last_size(tensor)};
}

cudaStream_t Call::stream() const {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x_.get_device_index(), &stream));
  return static_cast<cudaStream_t>(stream);
}

void Call::check(cudaError_t launched) const {
  require(launched != cudaErrorNoKernelImageForDevice, "this wheel has no code for the GPU of x (", x_,
          "): install the wheel for that GPU's SM family");
  require(launched == cudaSuccess, "the kernel did not launch: ", cudaGetErrorString(launched));
}

void Call::write(std::ostream& out, const Tensor& tensor) {
  out << torch::headeronly::toString(tensor.scalar_type()) << '[';
  for (int64_t i = 0; i < tensor.dim(); ++i) out << (i ? ", " : "") << tensor.size(i);
  out << "] on ";
  if (tensor.is_cuda()) {
    out << "cuda:" << tensor.get_device_index();
  } else {
    out << (tensor.is_cpu() ? "cpu" : "another kind of device");
  }
}

int64_t last_size(const Tensor& tensor) { return tensor.size(tensor.dim() - 1); }

std::optional<Rows> as_rows(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  if (sizes.back() > 1 && strides.back() != 1) return std::nullopt;
  int64_t stride = sizes.back(), rows = 1;
  for (int64_t i = tensor.dim() - 2; i >= 0; --i) {
    if (sizes[i] == 1) continue;  // Its stride means nothing.
    if (rows == 1) stride = strides[i];
    if (strides[i] != stride * rows) return std::nullopt;
    rows *= sizes[i];
  }
  return Rows{tensor.data_ptr(), stride};
}

Tensor with_rows(const Tensor& tensor) { return as_rows(tensor) ? tensor : torch::stable::contiguous(tensor); }

}  // namespace kbuild_kernels
