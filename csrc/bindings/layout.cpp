#include "bindings/layout.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

namespace kbuild_kernels {
namespace {

// The one stride that steps through the first `dimensions`, or `fallback` where they hold a single element.
std::optional<int64_t> even_stride(const Tensor& tensor, int64_t dimensions, int64_t fallback) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t stride = fallback, count = 1;
  for (int64_t i = dimensions - 1; i >= 0; --i) {
    if (sizes[i] == 1) continue;  // Its stride means nothing.
    if (count == 1) stride = strides[i];
    if (strides[i] != stride * count) return std::nullopt;
    count *= sizes[i];
  }
  return stride;
}

bool ends_dense(const Tensor& tensor) { return last_size(tensor) <= 1 || tensor.strides().back() == 1; }

}  // namespace

Sizes sizes_of(const Tensor& tensor) { return {tensor.sizes().begin(), tensor.sizes().end()}; }

Sizes with_last(Sizes sizes, int64_t last) {
  sizes.back() = last;
  return sizes;
}

int64_t last_size(const Tensor& tensor) { return tensor.size(tensor.dim() - 1); }

std::optional<Rows> as_rows(const Tensor& tensor) {
  const auto stride = even_stride(tensor, tensor.dim() - 1, last_size(tensor));
  if (!stride || !ends_dense(tensor)) return std::nullopt;
  return Rows{tensor.data_ptr(), *stride};
}

Tensor with_rows(const Tensor& tensor) { return as_rows(tensor) ? tensor : torch::stable::contiguous(tensor); }

std::optional<Heads> as_heads(const Tensor& tensor, int64_t leading, int64_t size) {
  const auto token_stride = even_stride(tensor, leading, 0);
  if (!token_stride || !ends_dense(tensor)) return std::nullopt;
  const bool split = tensor.dim() == leading + 2;
  const int64_t count = split ? tensor.size(leading) : last_size(tensor) / size;
  return Heads{tensor.data_ptr(), *token_stride, split && count > 1 ? tensor.stride(leading) : size, count};
}

Footprint::Footprint(const Tensor& tensor)
    : start_(reinterpret_cast<intptr_t>(tensor.data_ptr())), bytes_(tensor.element_size()) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 1) steps_.push_back({sizes[i], strides[i] * bytes_});
  }
  std::sort(steps_.begin(), steps_.end(), [](Step a, Step b) { return a.stride < b.stride; });
}

bool Footprint::repeats() const {
  int64_t reach = bytes_;
  for (const Step step : steps_) {
    if (step.stride < reach) return true;
    reach += (step.count - 1) * step.stride;
  }
  return false;
}

// Views of one buffer may interleave, as q and k do in a fused projection. They are apart if, modulo one of
// the strides or without any, each keeps to its own stretch.
bool Footprint::meets(const Footprint& other) const {
  auto reach = [](const Footprint& of, int64_t period) {
    int64_t bytes = of.bytes_;
    for (const Step step : of.steps_) bytes += (step.count - 1) * (period ? step.stride % period : step.stride);
    return bytes;
  };
  const Footprint &low = start_ <= other.start_ ? *this : other, &high = start_ <= other.start_ ? other : *this;
  const int64_t distance = high.start_ - low.start_;
  if (distance >= reach(low, 0)) return false;
  return std::none_of(low.steps_.begin(), low.steps_.end(), [&](Step step) {
    if (step.stride == 0) return false;
    const int64_t within = distance % step.stride;
    return within >= reach(low, step.stride) && within + reach(high, step.stride) <= step.stride;
  });
}

Tensor apart_from(const Tensor& input, const Tensor& written, const Tensor& also_written) {
  const Footprint own(input);
  return own.meets(Footprint(written)) || own.meets(Footprint(also_written)) ? torch::stable::clone(input) : input;
}

}  // namespace kbuild_kernels
