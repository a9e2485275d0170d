// The backward pass of RMSNorm. With r = 1 / sqrt(mean(x²) + eps) and g = the result's gradient times the weight, the
// gradient of x is r * (g - x * r² * mean(g * x)). The weight's gradient sums the result's gradient * x * r over rows.
//
// One thread block stays on each SM, and each thread keeps the same columns for all the block's rows. The weight's
// gradient therefore adds up in registers, and a second kernel adds the blocks' sums in a fixed order.
#include "kernels/ptx/shared.cuh"
#include "kernels/reduce.cuh"

namespace kbuild_kernels {
namespace {

constexpr int kCached = 2;  // The vectors of a row that a thread keeps in registers.
// The kernel is close to being bound by its instructions. With this few threads, each has the registers to convert its
// inputs only once.
constexpr int kThreads = 512;
// These leave enough registers and shared memory that the second kernel can start, and wait, beside the first.
constexpr int kRegisters = 96;
constexpr int kCarveout = 55;
constexpr int kSumThreads = 256;
constexpr int kRowsAhead = 2;  // More would not fit in the 99 KB of shared memory that some GPUs have.

struct RowSums {
  Sum squares;
  Sum products;
  __device__ void reduce_xor(int lane_mask) {
    squares.reduce_xor(lane_mask);
    products.reduce_xor(lane_mask);
  }
  __device__ void reduce_warp() {
    squares.reduce_warp();
    products.reduce_warp();
  }
};

struct Arguments {
  NormGradients gradients;
  Rows x;
  const void* weight;
  float offset;
  float eps;
  int64_t rows;
  unsigned vectors;
  uint64_t cache_policy;
};

template <typename V>
using FloatsOf = Vector<float, V::kSize>;

template <typename V>
__device__ FloatsOf<V> to_floats(const V& vector, float offset) {
  return make_vector<FloatsOf<V>>([&](int i) { return vector.get(i) + offset; });
}

template <int kCount>
__device__ void add_to(Vector<float, kCount>& sum, const Vector<float, kCount>& term) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum.values[i] += term.values[i];
}

// One vector of each input of a row.
template <typename V>
struct Inputs {
  V x;
  V gradient;
  V residual;
};

// The arithmetic of one row, one vector at a time.
template <typename V, bool kAddsResidual>
class Row {
 public:
  __device__ void accumulate(const Inputs<V>& inputs, const FloatsOf<V>& weight) {
#pragma unroll
    for (int i = 0; i < V::kSize; ++i) {
      sums_.squares.value += inputs.x.get(i) * inputs.x.get(i);
      sums_.products.value += inputs.gradient.get(i) * weight.get(i) * inputs.x.get(i);
    }
  }

  // Every thread of the block must call this. `parity` must alternate between calls.
  __device__ void reduce(int parity, float inverse_columns, float eps) {
    const RowSums sums = reduce_row<RowSums, 2>(sums_, parity);
    scale_ = rsqrtf(sums.squares.value * inverse_columns + eps);
    projection_ = sums.products.value * inverse_columns * scale_;
  }

  // Returns a vector of the gradient of x, and adds to that of the weight.
  __device__ V finish(const Inputs<V>& inputs, const FloatsOf<V>& weight, FloatsOf<V>& weight_gradient) const {
    return make_vector<V>([&](int i) {
      const float normalized = inputs.x.get(i) * scale_;
      weight_gradient.values[i] += inputs.gradient.get(i) * normalized;
      const float unscaled = inputs.gradient.get(i) * weight.get(i) - normalized * projection_;
      return kAddsResidual ? fmaf(unscaled, scale_, inputs.residual.get(i)) : unscaled * scale_;
    });
  }

 private:
  RowSums sums_ = {};
  float scale_;
  float projection_;
};

// A thread past the last row or column must still take part in the reduction, so it reads the last ones again.
template <typename V>
__device__ const V* clamped(const Arguments& args, Rows matrix, int64_t row, unsigned index) {
  return row_ptr<V>(matrix, min(row, args.rows - 1)) + min(index, args.vectors - 1);
}

template <typename V, bool kAddsResidual>
__device__ Inputs<V> load_inputs(const Arguments& args, int64_t row, unsigned index) {
  return {*clamped<V>(args, args.x, row, index), *clamped<V>(args, args.gradients.out, row, index),
          kAddsResidual ? *clamped<V>(args, args.gradients.residual, row, index) : V{}};
}

// A queue in shared memory for the cached vectors of a thread's next rows. Each thread reads only what it has copied,
// so the queue needs no barrier. Unaligned rows bypass it, because cp.async cannot copy their elements.
template <typename V, bool kAddsResidual>
class RowQueue {
 public:
  static constexpr int kInputs = kAddsResidual ? 3 : 2;
  static constexpr int kRowBytes = kInputs * kCached * kThreads * 16;

  __device__ RowQueue(const Arguments& args, void* smem)
      : args_(args), own_(static_cast<V*>(smem) + threadIdx.y * blockDim.x + threadIdx.x) {}

  __device__ void push(int slot, int64_t row) {
    if constexpr (V::kSize > 1) {
      const Rows inputs[] = {args_.x, args_.gradients.out, args_.gradients.residual};
#pragma unroll
      for (int i = 0; i < kCached * kInputs; ++i) {
        const unsigned index = threadIdx.x + i / kInputs * blockDim.x;
        if (row >= args_.rows || index >= args_.vectors) continue;
        cp_async_with_policy(at(slot, i), row_ptr<V>(inputs[i % kInputs], row) + index, args_.cache_policy);
      }
      cp_async_commit();
    }
  }

  // Past the last row or column, the result has no meaning.
  __device__ void pop(Inputs<V> (&cached)[kCached], int slot, int64_t row) const {
    cp_async_wait<kRowsAhead - 1>();
#pragma unroll
    for (int i = 0; i < kCached; ++i) {
      if constexpr (V::kSize > 1) {
        cached[i] = {*at(slot, i * kInputs), *at(slot, i * kInputs + 1),
                     kAddsResidual ? *at(slot, i * kInputs + 2) : V{}};
      } else {
        cached[i] = load_inputs<V, kAddsResidual>(args_, row, threadIdx.x + i * blockDim.x);
      }
    }
  }

 private:
  __device__ V* at(int slot, int vector) const { return own_ + (slot * kCached * kInputs + vector) * kThreads; }

  const Arguments& args_;
  V* const own_;
};

// Adds up the weight's gradient over the threads that have the same columns, and writes it to `block_sums`.
template <typename Floats>
__device__ void store_block_sums(Floats* block_sums, const Floats (&own)[kCached], Floats* smem, unsigned vectors) {
  const unsigned row_vectors = kCached * blockDim.x;
  // The shared memory held the queue until now.
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCached; ++i) smem[threadIdx.y * row_vectors + threadIdx.x + i * blockDim.x] = own[i];
  __syncthreads();
  using Piece = Vector<float, Floats::kSize == 1 ? 1 : 4>;
  const unsigned pieces = min(vectors, row_vectors) * (Floats::kSize / Piece::kSize);
  for (unsigned piece = threadIdx.y * blockDim.x + threadIdx.x; piece < pieces; piece += blockDim.x * blockDim.y) {
    Piece sum = {};
#pragma unroll 1
    for (unsigned y = 0; y < blockDim.y; ++y)
      add_to(sum, reinterpret_cast<const Piece*>(smem + y * row_vectors)[piece]);
    reinterpret_cast<Piece*>(block_sums)[piece] = sum;
  }
}

// blockDim.x threads share a row. If it has more vectors than they can cache, kLongRows is true and the row has the
// whole block to itself. The rest of it is then read again from L2, and adds up in the block's row of scratch memory.
template <typename V, bool kAddsResidual, bool kLongRows>
__global__ void __maxnreg__(kLongRows ? 128 : kRegisters)
    rmsnorm_backward_kernel(const __grid_constant__ Arguments args) {
  using Floats = FloatsOf<V>;
  extern __shared__ __align__(16) uint8_t smem[];
  const V* weight = static_cast<const V*>(args.weight);
  const float inverse_columns = __fdividef(1, static_cast<float>(args.vectors) * V::kSize);
  const int64_t step = gridDim.x * blockDim.y;
  Floats* block_sums = reinterpret_cast<Floats*>(args.gradients.scratch) + int64_t{blockIdx.x} * args.vectors;
  auto load = [&](int64_t row, unsigned index) { return load_inputs<V, kAddsResidual>(args, row, index); };
  auto for_cached = [&](auto action) {
#pragma unroll
    for (int i = 0; i < kCached; ++i) action(i, threadIdx.x + i * blockDim.x);
  };
  auto for_uncached = [&](auto action) {
#pragma unroll 1
    for (unsigned index = threadIdx.x + kCached * blockDim.x; kLongRows && index < args.vectors; index += blockDim.x) {
      action(index, to_floats(weight[index], args.offset));
    }
  };
  RowQueue<V, kAddsResidual> queue(args, smem);
  // Adjacent rows go to different blocks, so that the last rows are spread evenly too.
  const int64_t own_offset = threadIdx.y * gridDim.x;
  wait_for_previous_kernel();

  // The weight comes first, or it would wait behind all the rows.
  V loaded_weights[kCached];
  for_cached([&](int i, unsigned index) { loaded_weights[i] = weight[min(index, args.vectors - 1)]; });
#pragma unroll 1
  for (int slot = 0; slot < kRowsAhead; ++slot) queue.push(slot, blockIdx.x + own_offset + slot * step);
  Floats weights[kCached];
  Floats weight_gradients[kCached] = {};
  for_cached([&](int i, unsigned) { weights[i] = to_floats(loaded_weights[i], args.offset); });
  for_uncached([&](unsigned index, const Floats&) { block_sums[index] = {}; });
  int parity = 0;
  int slot = 0;
#pragma unroll 1
  for (int64_t first_row = blockIdx.x; first_row < args.rows; first_row += step) {
    const int64_t row_index = first_row + own_offset;
    Row<V, kAddsResidual> row;
    Inputs<V> cached[kCached];
    queue.pop(cached, slot, row_index);
    for_cached([&](int i, unsigned index) {
      if (row_index < args.rows && index < args.vectors) row.accumulate(cached[i], weights[i]);
    });
    queue.push(slot, row_index + kRowsAhead * step);
    slot = slot + 1 == kRowsAhead ? 0 : slot + 1;
    for_uncached([&](unsigned index, const Floats& weight) { row.accumulate(load(row_index, index), weight); });
    row.reduce(parity ^= 1, inverse_columns, args.eps);
    V* x_gradient = row_ptr<V>(args.gradients.x, row_index);
    for_cached([&](int i, unsigned index) {
      if (row_index < args.rows && index < args.vectors) {
        x_gradient[index] = row.finish(cached[i], weights[i], weight_gradients[i]);
      }
    });
    for_uncached([&](unsigned index, const Floats& weight) {
      Floats sums = block_sums[index];
      x_gradient[index] = row.finish(load(row_index, index), weight, sums);
      block_sums[index] = sums;
    });
  }
  store_block_sums(block_sums, weight_gradients, reinterpret_cast<Floats*>(smem), args.vectors);
}

template <typename V, bool kAddsResidual>
auto choose_kernel(int64_t vectors) {
  // Unaligned rows are slow in any case, so one kernel serves all their lengths.
  const bool long_rows = vectors > kThreads * kCached;
  return long_rows ? rmsnorm_backward_kernel<V, kAddsResidual, true>
                   : rmsnorm_backward_kernel<V, kAddsResidual, V::kSize == 1>;
}

// The inputs are not read again, so they should not push a result that fits in L2 out of it. For a larger one the hint
// only slows the kernel down.
uint64_t input_cache_policy(int64_t result_bytes) { return result_bytes <= 24 << 20 ? kEvictFirst : kEvictNormal; }

constexpr int kSumLanes = 16;
constexpr int kSumRows = kSumThreads / kSumLanes;

// Adds up the rows of the scratch memory. A thread block takes kSumLanes vectors of each.
template <typename V>
__global__ void __launch_bounds__(kSumThreads, 4)
    sum_rows_kernel(V* out, const FloatsOf<V>* sums, int rows, int64_t vectors) {
  // This many cover the SMs of an H100, so that there is a single wait for memory.
  constexpr int kLoadsInFlight = 9;
  __shared__ FloatsOf<V> partial[kSumRows][kSumLanes];
  const int64_t index = int64_t{blockIdx.x} * kSumLanes + threadIdx.x;
  wait_for_previous_kernel();

  FloatsOf<V> sum = {};
#pragma unroll 1
  for (int first = threadIdx.y; first < rows && index < vectors; first += kLoadsInFlight * kSumRows) {
    FloatsOf<V> terms[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (const int row = first + i * kSumRows; row < rows) terms[i] = sums[row * vectors + index];
    }
#pragma unroll
    for (const auto& term : terms) add_to(sum, term);
  }
  partial[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || index >= vectors) return;
#pragma unroll
  for (int row = 1; row < kSumRows; ++row) add_to(sum, partial[row][threadIdx.x]);
  out[index] = make_vector<V>([&](int i) { return sum.get(i); });
}

}  // namespace

cudaError_t rmsnorm_backward(NormGradients gradients, Rows x, const void* weight, float offset, float eps, Shape shape,
                             Gpu gpu) {
  auto launch_with = [&](auto vector) {
    using V = decltype(vector);
    using T = typename V::Element;
    const int64_t vectors = shape.columns / V::kSize;
    if (vectors > INT_MAX) return cudaErrorInvalidConfiguration;
    const int wanted = std::min<int64_t>(ceil_div<int64_t>(vectors, kCached), kThreads);
    const int threads = wanted <= 32 ? power_of_two_threads(wanted, 32) : ceil_div(wanted, 32) * 32;
    const dim3 block(threads, kThreads / threads);
    const int blocks = std::min<int64_t>(ceil_div<int64_t>(shape.rows, block.y), gpu.multiprocessors);
    const auto kernel = gradients.residual.data ? choose_kernel<V, true>(vectors) : choose_kernel<V, false>(vectors);
    const Arguments args = {gradients,
                            x,
                            weight,
                            offset,
                            eps,
                            shape.rows,
                            unsigned(vectors),
                            input_cache_policy(shape.rows * vectors * sizeof(V))};
    const int row_bytes = gradients.residual.data ? RowQueue<V, true>::kRowBytes : RowQueue<V, false>::kRowBytes;
    if (const cudaError_t error = launch(kernel, {blocks, block, kRowsAhead * row_bytes, 0, kCarveout}, gpu, args)) {
      return error;
    }
    using Sums = Vector<T, V::kSize == 1 ? 1 : 4>;
    const int64_t sums = shape.columns / Sums::kSize;
    return launch(sum_rows_kernel<Sums>, {ceil_div<int64_t>(sums, kSumLanes), dim3(kSumLanes, kSumRows)}, gpu,
                  static_cast<Sums*>(gradients.weight), reinterpret_cast<FloatsOf<Sums>*>(gradients.scratch), blocks,
                  sums);
  };
  const Rows weight_row = {const_cast<void*>(weight), 0};
  return dispatch_vector(shape, {gradients.out, gradients.residual, gradients.x, x, weight_row}, launch_with);
}

}  // namespace kbuild_kernels
