#ifdef TORCH_TARGET_VERSION
#include <torch/csrc/stable/library.h>
#else
#include <torch/library.h>
#endif

#include <cstdint>

#include "../torch-ext/registration.h"
#include "kernels.h"

namespace {

int64_t value(int64_t index) {
  const int values[] = {BINDING_VALUE, text_length(), host_value(), ampere_value(), hopper_value()};
  return values[index];
}

int64_t fill(int64_t address, int64_t count) { return fill_with_ones(reinterpret_cast<float*>(address), count); }

}  // namespace

#ifdef TORCH_TARGET_VERSION
STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) {
  ops.def("value(int index) -> int");
  ops.def("fill(int address, int count) -> int");
}
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, ops) {
  ops.impl("value", TORCH_BOX(&value));
  ops.impl("fill", TORCH_BOX(&fill));
}
#else
TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) { ops.def("value(int index) -> int"); }
TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, ops) { ops.impl("value", &value); }
#endif

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
