#include <ATen/cuda/CUDAContext.h>
#include <torch/csrc/utils/pybind.h>

void launch_twice(float* x, int count, cudaStream_t stream);

at::Tensor twice(const at::Tensor& x) {
  TORCH_CHECK(x.scalar_type() == at::kFloat, "twice takes float32");
  if (!x.is_cuda()) return x.mul(2);
  at::Tensor out = x.clone();
  launch_twice(out.data_ptr<float>(), out.numel(), at::cuda::getCurrentCUDAStream());
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", &twice); }
