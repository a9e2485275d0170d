// The operators that compute nothing: one refuses a backward pass, and the others let tests and tuning override a
// choice that the library makes.
#include <algorithm>

#include "bindings/op_context.h"
#include "kernels/attention/attention.h"
#include "kernels/gemm/wgmma_tiling.h"

namespace kbuild_kernels {
namespace {

// This is an operator rather than a Python exception, so that torch.compile can trace a backward pass that may never be
// called.
Tensor refuse_backward(const Tensor&, const Tensor&, std::string op) {
  const bool has_alternative = op.rfind("quantized_attention", 0) == 0;
  throw std::runtime_error(op + " has no backward pass: detach its inputs, or " +
                           (has_alternative ? "train with block_sparse_attention or scaled_dot_product_attention"
                                            : "call it under torch.no_grad()"));
}

// Returns the height and the width of each of Hopper's GEMM tiles, one after the other.
std::vector<int64_t> gemm_tile_shapes() {
  std::vector<int64_t> sides;
  for (const hopper::TileShape shape : hopper::kTileShapes) sides.insert(sides.end(), {shape.height, shape.width});
  return sides;
}

// `fields` are those of a hopper::Tiling, or are empty to restore the library's own choice.
void force_gemm_tiling([[maybe_unused]] std::vector<int64_t> fields) {
#ifdef HAVE_WGMMA
  if (fields.empty()) return hopper::force_tiling(std::nullopt);
  auto within = [&](int index, int lowest, int highest) { return fields[index] >= lowest && fields[index] <= highest; };
  if (fields.size() != 6 || !within(2, 0, 1) || !within(3, 1, fields[2] ? 1 : hopper::kMaxSplits) ||
      !within(4, 1, fields[0] == 64 ? 2 : 1) || !within(5, 0, fields[3] == 1)) {
    throw std::runtime_error("force_gemm_tiling: these are not the fields of a valid tiling");
  }
  hopper::force_tiling(
      {{{int(fields[0]), int(fields[1])}, fields[2] == 1, int(fields[3]), int(fields[4]), fields[5] == 1}});
#endif
}

void force_attention_quantization([[maybe_unused]] std::optional<bool> quantize) {
#ifdef HAVE_WGMMA
  attention::force_quantization(quantize);
#endif
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(kbuild_kernels, m) {
  m.def("refuse_backward(Tensor gradient, Tensor like, str op) -> Tensor");
  m.def("_gemm_tile_shapes() -> int[]");
  m.def("_force_gemm_tiling(int[] fields) -> ()");
  m.def("_force_attention_quantization(bool? quantize) -> ()");
}

KB_IMPLEMENT(m) {
  m.impl("refuse_backward", TORCH_BOX(&refuse_backward));
  m.impl("_gemm_tile_shapes", TORCH_BOX(&gemm_tile_shapes));
  m.impl("_force_gemm_tiling", TORCH_BOX(&force_gemm_tiling));
  m.impl("_force_attention_quantization", TORCH_BOX(&force_attention_quantization));
}

}  // namespace kbuild_kernels
