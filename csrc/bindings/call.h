// What every binding does around its kernel: check the arguments, and launch on the caller's device and stream.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>

#include "kernels/ops.h"

namespace kbuild_kernels {

using torch::stable::Tensor;

// One call of an operator. `x` sets the device and the dtype.
class Call {
 public:
  Call(const char* op, const Tensor& x);

  template <typename... Parts>
  void require(bool holds, const Parts&... parts) const {
    if (holds) return;
    std::ostringstream message;
    message << op_ << ": ";
    (write(message, parts), ...);
    throw std::runtime_error(message.str());
  }

  void require_like_x(const char* name, const Tensor& other) const;
  // For an argument that is written in place, and so cannot be copied into shape.
  Rows writable_rows(const char* name, const Tensor& tensor) const;
  Shape shape_of(const Tensor& tensor) const;
  cudaStream_t stream() const;
  void check(cudaError_t launched) const;

 private:
  template <typename Part>
  static void write(std::ostream& out, const Part& part) {
    out << part;
  }
  static void write(std::ostream& out, const Tensor& tensor);

  const char* op_;
  const Tensor& x_;
  DType dtype_ = DType::kFloat;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
};

int64_t last_size(const Tensor& tensor);
// Empty unless the last dimension is dense and the others step evenly.
std::optional<Rows> as_rows(const Tensor& tensor);
// The tensor itself where `as_rows` takes it, and otherwise a contiguous copy.
Tensor with_rows(const Tensor& tensor);

}  // namespace kbuild_kernels
