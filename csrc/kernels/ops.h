// The kernels' interface: pointers, sizes and a stream. No kernel file includes a torch header.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace kbuild_kernels {

enum class DType { kHalf, kBFloat16, kFloat };

// A matrix whose rows are dense and `stride` elements apart.
struct Rows {
  void* data;
  int64_t stride;
};

struct Shape {
  DType dtype;
  int64_t rows;
  int64_t columns;
};

cudaError_t rmsnorm(Rows out, Rows x, const void* weight, float eps, Shape shape, cudaStream_t stream);

cudaError_t fused_add_rmsnorm(Rows x, Rows residual, const void* weight, float eps, Shape shape,
                              cudaStream_t stream);

// `shape` is the output's. The rows of `x` are twice as long.
cudaError_t silu_and_mul(Rows out, Rows x, Shape shape, cudaStream_t stream);

}  // namespace kbuild_kernels
