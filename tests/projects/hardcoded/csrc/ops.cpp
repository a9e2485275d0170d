#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

void launch_triple(float* x, long count, cudaStream_t stream);

static void triple(at::Tensor x) {
  TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "x must be a dense CUDA tensor");
  launch_triple(x.data_ptr<float>(), x.numel(), c10::cuda::getCurrentCUDAStream());
}

TORCH_LIBRARY(hardcoded, m) { m.def("triple(Tensor(a!) x) -> ()", triple); }
