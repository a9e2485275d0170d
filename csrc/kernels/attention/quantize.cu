// The second preprocessing pass of quantized attention on GPUs other than Hopper. Each thread block quantizes one block
// of queries, keys or values.
#include "kernels/attention/quantize.cuh"
#include "kernels/attention/statistics.cuh"

namespace kbuild_kernels::attention {
namespace {

// `index` counts the blocks of all batches and heads.
__device__ BlockPosition position_of_block(const Params& params, int index, bool of_queries) {
  const int blocks = of_queries ? params.query_blocks : params.key_blocks;
  const int heads = of_queries ? params.heads : params.key_heads;
  const int* starts = of_queries ? params.query_starts : params.key_starts;
  const Sequence sequence = sequence_of_block(params, starts, index / blocks / heads, index % blocks);
  const int first_block = of_queries ? sequence.first_query_block() : sequence.first_key_block();
  return {sequence, index / blocks % heads, (index % blocks - first_block) * kBlock,
          of_queries ? sequence.first_query : sequence.first_key, of_queries ? sequence.queries : sequence.keys};
}

// Computes a value once for each channel, and returns the kCount adjacent ones that this thread needs.
template <int kHeadSize, int kCount, typename Compute>
__device__ Vector<float, kCount> compute_per_channel(int index, Compute compute) {
  static_assert(kHeadSize <= kQuantizeThreads, "Each channel needs a thread of its own.");
  __shared__ Vector<float, kCount> results[kHeadSize / kCount];
  if (threadIdx.x < kHeadSize) results[threadIdx.x / kCount].values[threadIdx.x % kCount] = compute(threadIdx.x);
  __syncthreads();
  return results[index];
}

// Subtracting the mean key shifts all scores of a query by the same amount. This writes that shift to the log-sum-exp
// output, and the attention kernel's epilogue adds the rest.
template <typename T, typename Traits>
__device__ void init_lse(const Params& params, Statistics<Traits::kHeadSize> statistics, BlockPosition position) {
  using Block = RegisterBlock<T, Traits>;
  const int64_t sequence_head = params.sequence_head(position.sequence, params.key_head(position.head));
  const auto mean = compute_per_channel<Traits::kHeadSize, 8>(
      Block::lane(), [&](int channel) { return statistics.key_mean(sequence_head, channel, position.sequence.keys); });
#pragma unroll 4
  for (int i = 0; i < Block::kCount; ++i) {
    const auto vector = position.load<Vector<T, 8>>(params.q, Block::row(i), Block::lane());
    Sum shift = {};
#pragma unroll
    for (int j = 0; j < 8; ++j) shift.value += vector.get(j) * mean.get(j);
    shift = reduce_lanes(shift, Block::kLanes);
    const int query = position.first_token + Block::row(i);
    if (Block::lane() == 0 && query < position.tokens) {
      params.lse[query_index(params, position.sequence, position.head, query)] = shift.value * params.scale;
    }
  }
}

template <typename T, typename Traits>
__device__ void quantize_queries(const Params& params, Statistics<Traits::kHeadSize> statistics, int index) {
  const BlockPosition position = position_of_block(params, index, true);
  if (position.unused()) return;
  const RegisterBlock<T, Traits> rows(params.q, position);
  uint8_t* block = params.quantized.q + int64_t{index} * Traits::KeyLayout::kBytes;
#pragma unroll
  for (int i = 0; i < rows.kCount; ++i) {
    AbsMax abs_max = {};
    abs_max.update(rows.vectors[i]);
#pragma unroll
    for (int step = 1; step < rows.kLanes; step *= 2) abs_max.reduce_xor(step);
    const QueryScale scale(abs_max.value, params.scale);
    rows.store(block, i, rows.vectors[i], scale.to_integers);
    if (rows.lane() == 0) params.quantized.query_scales[int64_t{index} * kBlock + rows.row(i)] = scale.of_scores;
  }
  if (params.lse) init_lse<T, Traits>(params, statistics, position);
}

template <typename T, typename Traits>
__device__ void quantize_keys(const Params& params, Statistics<Traits::kHeadSize> statistics, int index) {
  const BlockPosition position = position_of_block(params, index, false);
  if (position.unused()) return;
  const int64_t sequence_head = params.sequence_head(position.sequence, position.head);
  const RegisterBlock<T, Traits> rows(params.k, position);
  const auto mean = compute_per_channel<Traits::kHeadSize, 8>(rows.lane(), [&](int channel) {
    const float mean = statistics.key_mean(sequence_head, channel, position.tokens);
    if (position.first_token == 0) params.quantized.key_means[sequence_head * Traits::kHeadSize + channel] = mean;
    return mean;
  });
  store_keys(params, index, rows, mean);
}

template <typename T, typename Traits>
__device__ void quantize_values(const Params& params, Statistics<Traits::kHeadSize> statistics, int index) {
  const BlockPosition position = position_of_block(params, index, false);
  if (position.unused()) return;
  const int64_t sequence_head = params.sequence_head(position.sequence, position.head);
  using Block = ValueBlock<T, Traits>;
  const Block values(params.v, position);
  const auto factors =
      compute_per_channel<Traits::kHeadSize, Block::kChannels>(Block::channel_group(), [&](int channel) {
        const float scale = scale_from_amax(statistics.value_amax(sequence_head, channel), Fp8::kMax);
        if (position.first_token == 0) {
          params.quantized.value_scales[sequence_head * Traits::kHeadSize + channel] = scale;
        }
        return reciprocal(scale);
      });
  store_values(params, index, values, factors);
}

template <typename T, typename Traits>
__global__ void __launch_bounds__(kQuantizeThreads, 4)
    quantize_kernel(const __grid_constant__ Params params, Statistics<Traits::kHeadSize> statistics, int queries) {
  wait_for_previous_kernel();
  // Resetting the tile scheduler here saves a separate memset.
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.tile_counter = 0;
  // Blocks are visited backwards, because the statistics pass left the last tokens in L2 and the attention kernel
  // starts with the first.
  const int index = gridDim.x - 1 - blockIdx.x - queries;
  if (index < 0) return quantize_queries<T, Traits>(params, statistics, index + queries);
  if (index % 2) return quantize_keys<T, Traits>(params, statistics, index / 2);
  quantize_values<T, Traits>(params, statistics, index / 2);
}

template <typename T, typename Traits>
cudaError_t launch_quantize(Params* params, const Allocate& allocate, Gpu gpu) {
  const int64_t sequence_heads = params->sequences * params->key_heads;
  const int64_t key_blocks = params->batches * params->key_heads * params->key_blocks;
  const int64_t query_blocks = params->batches * params->heads * params->query_blocks;
  using Partial = typename Statistics<Traits::kHeadSize>::Partial;
  const int count = partials_per_head(*params, gpu);
  void* partials = allocate_quantized<Traits>(params, query_blocks, sequence_heads * count * sizeof(Partial), allocate);
  const Statistics<Traits::kHeadSize> statistics = {static_cast<Partial*>(partials), count};

  const LaunchConfig first_pass = {sequence_heads * statistics.count, kStatisticsThreads};
  if (const cudaError_t error = launch(statistics_kernel<T, Traits::kHeadSize>, first_pass, gpu, *params, statistics)) {
    return error;
  }
  return launch(quantize_kernel<T, Traits>, {query_blocks + 2 * key_blocks, kQuantizeThreads}, gpu, *params, statistics,
                query_blocks);
}

}  // namespace

cudaError_t quantize(Params* params, Format values, const Allocate& allocate, Gpu gpu) {
  auto launch_for_dtype = [&](auto traits) {
    using Traits = decltype(traits);
    return params->bfloat16 ? launch_quantize<__nv_bfloat16, Traits>(params, allocate, gpu)
                            : launch_quantize<__half, Traits>(params, allocate, gpu);
  };
#ifdef HAVE_MMA_HALF
  if (values == Format::kHalf) return dispatch_head_size<Format::kInt8, Format::kHalf>(*params, launch_for_dtype);
#endif
  return values == Format::kFp8 ? dispatch_head_size<Format::kInt8, Format::kFp8>(*params, launch_for_dtype)
                                : cudaErrorNotSupported;
}

}  // namespace kbuild_kernels::attention
