// The first preprocessing pass of quantized attention on GPUs other than Hopper. It computes the mean of the keys and
// the amax of the values for each channel.
#pragma once

#include "kernels/attention/checks.cuh"
#include "kernels/attention/params.cuh"
#include "kernels/reduce.cuh"

namespace kbuild_kernels::attention {

// Several thread blocks share a head's tokens, and each writes a partial result. The next kernel combines the partial
// results in a fixed order, which keeps the mean deterministic.
template <int kHeadSize>
struct Statistics {
  struct Partial {
    float key_sums[kHeadSize];
    float value_amaxes[kHeadSize];
  };

  Partial* partials;
  int count;  // The number of partial results for each head of each sequence.

  __device__ float key_mean(int64_t sequence_head, int channel, int keys) const {
    float sum = 0;
#pragma unroll 8
    for (int i = 0; i < count; ++i) sum += partials[sequence_head * count + i].key_sums[channel];
    return sum / keys;
  }

  __device__ float value_amax(int64_t sequence_head, int channel) const {
    float amax = 0;
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      amax = max_keeping_nan(amax, partials[sequence_head * count + i].value_amaxes[channel]);
    }
    return amax;
  }
};

constexpr int kStatisticsThreads = 256;

template <typename T, int kHeadSize>
__global__ void __launch_bounds__(kStatisticsThreads, 4)
    statistics_kernel(const __grid_constant__ Params params, Statistics<kHeadSize> statistics) {
  using V = Vector<T, 8>;
  static_assert(kHeadSize <= kStatisticsThreads, "The final reduction needs one thread for each channel.");
  constexpr int kLanes = kHeadSize / 8;
  constexpr int kRows = kStatisticsThreads / kLanes;
  constexpr int kLoadsInFlight = 4;
  __shared__ float staging[2][kRows][kHeadSize];
  const int sequence_index = blockIdx.x / statistics.count / params.key_heads;
  const int head = blockIdx.x / statistics.count % params.key_heads;
  const int row = threadIdx.x / kLanes;
  const int lane = threadIdx.x % kLanes;
  float sums[8] = {};
  decltype(as_pairs(V{})) amaxes = {};
  wait_for_previous_kernel();

  check_sequence(params, sequence_index);
  const Sequence sequence = sequence_at(params, sequence_index);
#pragma unroll 1
  for (int first = blockIdx.x % statistics.count * kLoadsInFlight * kRows; first < sequence.keys;
       first += statistics.count * kLoadsInFlight * kRows) {
    V keys[kLoadsInFlight] = {};
    V values[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int token = first + i * kRows + row;
      if (token >= sequence.keys) continue;
      keys[i] = vectors_at<V>(token_ptr(params.k, sequence.batch, head, sequence.first_key + token), 0)[lane];
      values[i] = vectors_at<V>(token_ptr(params.v, sequence.batch, head, sequence.first_key + token), 0)[lane];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] += keys[i].get(j);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        amaxes.values[j] = __hmax2_nan(amaxes.values[j], __habs2(as_pairs(values[i]).values[j]));
      }
    }
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    staging[0][row][lane * 8 + j] = sums[j];
    staging[1][row][lane * 8 + j] = from_pairs<V>(amaxes).get(j);
  }
  __syncthreads();
  if (threadIdx.x >= kHeadSize) return;
  float sum = 0;
  float amax = 0;
  for (int i = 0; i < kRows; ++i) {
    sum += staging[0][i][threadIdx.x];
    amax = max_keeping_nan(amax, staging[1][i][threadIdx.x]);
  }
  statistics.partials[blockIdx.x].key_sums[threadIdx.x] = sum;
  statistics.partials[blockIdx.x].value_amaxes[threadIdx.x] = amax;
}

// Returns how many thread blocks share the tokens of one head of one sequence.
inline int partials_per_head(const Params& params, Gpu gpu) {
  constexpr int kMaxPartials = 64;
  // Packed sequences differ in length, and smaller shares keep the longest from finishing far behind the others.
  const int blocks = (params.query_starts ? 16 : 4) * gpu.multiprocessors;
  const int blocks_per_sequence = ceil_div(ceil_div(params.keys, kBlock), params.sequences / params.batches);
  return std::clamp(blocks / (params.sequences * params.key_heads), 1, std::min(kMaxPartials, blocks_per_sequence));
}

}  // namespace kbuild_kernels::attention
