#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

void launch_slow_fill(float* x, int count, float value, void* stream);

static void slow_fill(torch::stable::Tensor x, double value) {
  void* stream = nullptr;
  aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream);
  launch_slow_fill(x.mutable_data_ptr<float>(), x.numel(), value, stream);
}

STABLE_TORCH_LIBRARY(tiles, m) { m.def("slow_fill(Tensor(a!) x, float value) -> ()"); }
STABLE_TORCH_LIBRARY_IMPL(tiles, CUDA, m) { m.impl("slow_fill", TORCH_BOX(&slow_fill)); }
