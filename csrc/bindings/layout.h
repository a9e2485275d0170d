// Reading a tensor's sizes and strides as the shapes that kernels take.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "kernels/ops.h"

namespace kbuild_kernels {

using torch::stable::Tensor;
using Sizes = std::vector<int64_t>;

Sizes sizes_of(const Tensor& tensor);
Sizes with_last(Sizes sizes, int64_t last);
int64_t last_size(const Tensor& tensor);

// Empty unless the last dimension is dense and the others step evenly.
std::optional<Rows> as_rows(const Tensor& tensor);
// The tensor itself where `as_rows` takes it, and otherwise a contiguous copy.
Tensor with_rows(const Tensor& tensor);
// The first `leading` dimensions count tokens. Then come [heads, size] or [heads * size].
std::optional<Heads> as_heads(const Tensor& tensor, int64_t leading, int64_t size);

// The bytes of a tensor that is not empty.
class Footprint {
 public:
  explicit Footprint(const Tensor& tensor);
  // Both may say so of a layout that is too tangled to tell.
  bool repeats() const;
  bool meets(const Footprint& other) const;

 private:
  struct Step {
    int64_t count, stride;
  };

  int64_t start_, bytes_;
  std::vector<Step> steps_;  // In bytes, shortest first.
};

// `input` itself, or a copy where a kernel would write to it through one of the others.
Tensor apart_from(const Tensor& input, const Tensor& written, const Tensor& also_written);

}  // namespace kbuild_kernels
