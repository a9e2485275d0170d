// The thread layout of elementwise kernels, with one thread for each entry of a matrix. A thread block covers
// blockDim.x columns of blockDim.y rows, and consecutive blocks advance along a row.
#pragma once

#include "kernels/vector.cuh"

namespace kbuild_kernels {

class ElementwiseGrid {
 public:
  static constexpr int kThreads = 128;

  ElementwiseGrid(int64_t rows, int64_t columns) : rows_(rows), columns_(columns) {}

  // Launches `kernel` with this object as its first argument.
  template <typename Kernel, typename... Arguments>
  cudaError_t run(Kernel kernel, Gpu gpu, const Arguments&... arguments) {
    const int width = power_of_two_threads(columns_, kThreads);
    const int height = kThreads / width;
    const int64_t blocks_per_row = ceil_div<int64_t>(columns_, width);
    // If this overflows, the grid is too large as well, and `launch` refuses it.
    blocks_per_row_ = blocks_per_row;
    // With this reciprocal, rounded up, the quotient is exact for every block index, which is below 2^31.
    shift_ = 31;
    while (shift_ < 62 && int64_t{1} << (shift_ - 31) < blocks_per_row) ++shift_;
    reciprocal_ = ceil_div(int64_t{1} << shift_, blocks_per_row);
    const LaunchConfig grid = {blocks_per_row * ceil_div<int64_t>(rows_, height), dim3(width, height)};
    return launch(kernel, grid, gpu, *this, arguments...);
  }

  __device__ int64_t row() const { return static_cast<int64_t>(block_row()) * blockDim.y + threadIdx.y; }
  __device__ int64_t column() const {
    return static_cast<int64_t>(blockIdx.x - block_row() * blocks_per_row_) * blockDim.x + threadIdx.x;
  }
  __device__ int64_t columns() const { return columns_; }
  __device__ bool out_of_bounds() const { return row() >= rows_ || column() >= columns_; }

 private:
  // A division would come before the first load, and would be a tenth of a short kernel's time.
  __device__ unsigned block_row() const { return uint64_t{blockIdx.x} * reciprocal_ >> shift_; }

  int64_t rows_;
  int64_t columns_;
  unsigned blocks_per_row_ = 0;
  unsigned reciprocal_ = 0;  // It is 2^shift_ / blocks_per_row_.
  int shift_ = 0;
};

}  // namespace kbuild_kernels
