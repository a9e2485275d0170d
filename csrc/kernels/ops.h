// The kernels' interface: pointers, sizes and a stream. No kernel file includes a torch header.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace kbuild_kernels {

enum class DType { kHalf, kBFloat16, kFloat };

struct Gpu {
  cudaStream_t stream;
  int arch;  // Of the code that the driver chose, which may be older than the GPU: 80 on an sm_86.
  int multiprocessors;
};

// For the current device. Fails where the library has no code for it.
cudaError_t loaded_arch(int* arch);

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

// `offset` is added to the weight.
cudaError_t rmsnorm(Rows out, Rows x, const void* weight, float offset, float eps, Shape shape, Gpu gpu);
cudaError_t fused_add_rmsnorm(Rows x, Rows residual, const void* weight, float eps, Shape shape, Gpu gpu);

enum class Activation { kSilu, kGelu, kGeluTanh };

// `shape` is the output's. The rows of `x` are twice as long.
cudaError_t act_and_mul(Activation activation, Rows out, Rows x, Shape shape, Gpu gpu);

// [tokens, count, size], where each head is dense.
struct Heads {
  void* data;
  int64_t token_stride;
  int64_t head_stride;
  int64_t count;
};

// One for each token. Each must be under `limit`.
struct Indices {
  const void* data;
  bool wide;  // int64, or else int32.
  int64_t limit;
};

struct Rotation {
  Rows cache;  // For each position, the cosines and then the sines.
  bool float_cache;
  bool neox;
};

// `shape` is tokens by the rotated part of a head.
cudaError_t rotary_embedding(Heads query, Heads key, Indices positions, Rotation rotation, Shape shape, Gpu gpu);

struct Cache {
  Heads page;
  int64_t page_stride;
  const float* scale;  // For FP8. Null means 1.
};

struct Caches {
  Cache keys, values;
  int64_t page_size;
  bool fp8;
};

// `shape` is tokens by head size.
cudaError_t store_kv_cache(Heads key, Heads value, Caches caches, Indices slots, Shape shape, Gpu gpu);

// The largest magnitude of a matrix, in parts that its consumer combines. That saves a launch.
struct Maxima {
  float* data;
  int count;
};

constexpr int kMostMaxima = 512;

// `maxima` has room for kMostMaxima, and its count is set.
cudaError_t find_maxima(Maxima* maxima, Rows x, Shape shape, Gpu gpu);

// A dense matrix of bytes, each of which stands for itself times its group's scale.
struct Quantized {
  void* data;
  float* scales;
  int64_t row_stride, group_stride;  // Of the scales. 0 shares one.
  int64_t group;                     // In columns.
  bool given;                        // The scales are read, not found.
  Maxima maxima;                     // Where one scale is found for the whole matrix.
};

cudaError_t quant_fp8(Quantized out, Rows x, Shape shape, Gpu gpu);
cudaError_t quant_int8(Quantized out, Rows x, Shape shape, Gpu gpu);
cudaError_t rmsnorm_quant_fp8(Quantized out, Rows x, const void* weight, float eps, Shape shape, Gpu gpu);
cudaError_t silu_and_mul_quant_fp8(Quantized out, Rows x, Shape shape, Gpu gpu);
// `out` has one scale. `blocks` gets the FP8 scale of every 16 columns, laid out as fp4_layout.h says.
cudaError_t quant_fp4(Quantized out, uint8_t* blocks, Rows x, Shape shape, Gpu gpu);

}  // namespace kbuild_kernels
