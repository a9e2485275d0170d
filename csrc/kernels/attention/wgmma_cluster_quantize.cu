// The quantization of keys and values on Hopper. Keys need their mean and values their amax before any of them can be
// quantized. One cluster therefore takes all the keys, or all the values, of one head of one sequence, and combines
// those statistics through shared memory. A short sequence stays in registers or in L2 meanwhile, so that memory is
// read only once.
#include "kernels/attention/quantize.cuh"
#include "kernels/ptx/pipeline.cuh"

namespace kbuild_kernels::attention {
namespace {

// A team is the kQuantizeThreads threads that share a threadIdx.y. The teams of a cluster take the blocks in turns.
constexpr int kMaxTeamsPerBlock = 2;
constexpr int kMaxClusterSize = 8;

// Keeps a block in whole registers. If a loop carried the block itself, the compiler would give each 16-bit element, or
// the float made from it, a register of its own, and run out of them.
template <typename Block>
class PackedBlock {
 public:
  __device__ void set(const Block& block) { memcpy(words_, &block, sizeof block); }

  __device__ Block get() {
#pragma unroll
    for (uint32_t& word : words_) asm volatile("" : "+r"(word));
    Block block;
    memcpy(static_cast<void*>(&block), words_, sizeof block);
    return block;
  }

 private:
  uint32_t words_[sizeof(Block) / 4];
};

template <typename T, typename Traits>
class ClusterQuantizer {
  static constexpr int kHeadSize = Traits::kHeadSize;
  using Keys = RegisterBlock<T, Traits>;
  using Values = ValueBlock<T, Traits>;

 public:
  struct SharedStorage {
    alignas(16) float of_threads[kMaxTeamsPerBlock * kQuantizeThreads * 8 / kHeadSize][kHeadSize];
    alignas(16) float of_block[kHeadSize];
    alignas(16) float of_cluster[kHeadSize];
  };

  __device__ ClusterQuantizer(const Params& params, SharedStorage& shared, int sequence_head, int cluster_size)
      : params_(params),
        shared_(shared),
        sequence_(sequence_at(params, sequence_head / params.key_heads)),
        head_(sequence_head % params.key_heads),
        cluster_size_(cluster_size),
        first_block_(cluster_rank() + cluster_size * threadIdx.y) {}

  __device__ void quantize_keys() {
    Vector<float, 8> sums = {};
    auto add = [&](const Keys& keys, BlockPosition position) {
#pragma unroll
      for (int i = 0; i < Keys::kCount; ++i) {
        if (position.first_token + Keys::row(i) >= position.tokens) continue;
#pragma unroll
        for (int j = 0; j < 8; ++j) sums.values[j] += keys.vectors[i].get(j);
      }
    };
    auto find_mean = [&] {
      auto combine = [](float a, float b) { return a + b; };
      return share_statistic(sums, threadIdx.x / Keys::kLanes, Keys::lane(), combine, [&](float sum) {
        const float mean = sum / sequence_.keys;
        publish(params_.quantized.key_means, mean);
        return mean;
      });
    };
    two_passes<Keys>(params_.k, add, find_mean, [&](int64_t index, const Keys& keys, const auto& mean) {
      store_keys(params_, index, keys, mean);
    });
  }

  __device__ void quantize_values() {
    using V = Vector<T, Values::kChannels>;
    decltype(as_pairs(V{})) amaxes = {};
    auto add = [&](const Values& values, BlockPosition) {
#pragma unroll
      for (const V& vector : values.vectors) {
#pragma unroll
        for (int j = 0; j < amaxes.kSize; ++j) {
          amaxes.values[j] = __hmax2_nan(amaxes.values[j], __habs2(as_pairs(vector).values[j]));
        }
      }
    };
    auto find_factors = [&] {
      const auto own = make_vector<Vector<float, V::kSize>>([&](int j) { return from_pairs<V>(amaxes).get(j); });
      auto combine = [](float a, float b) { return max_keeping_nan(a, b); };
      return share_statistic(own, Values::token_group(), Values::channel_group(), combine, [&](float amax) {
        const float scale = scale_from_amax(amax, Fp8::kMax);
        publish(params_.quantized.value_scales, scale);
        return reciprocal(scale);
      });
    };
    two_passes<Values>(params_.v, add, find_factors, [&](int64_t index, const Values& values, const auto& factors) {
      store_values(params_, index, values, factors);
    });
  }

 private:
  // The second pass goes backwards, so that it starts with the block that is still in registers.
  template <typename Block, typename Add, typename Finish, typename Store>
  __device__ void two_passes(const SequenceTensor& tensor, Add add, Finish finish, Store store) {
    if (sequence_.keys == 0) return;
    const int blocks = ceil_div(sequence_.keys, kBlock);
    const int step = cluster_size_ * blockDim.y;
    auto position = [&](int index) {
      return BlockPosition{sequence_, head_, index * kBlock, sequence_.first_key, sequence_.keys};
    };
    PackedBlock<Block> block;
    int index = first_block_;
#pragma unroll 1
    for (; index < blocks; index += step) {
      block.set(Block(tensor, position(index)));
      add(block.get(), position(index));
    }
    const auto statistic = finish();
#pragma unroll 1
    for (index -= step; index >= 0; index -= step) {
      store(params_.first_key_block(sequence_, head_) + index, block.get(), statistic);
      if (index >= step) block.set(Block(tensor, position(index - step)));
    }
    // A thread block must not exit while another may still read its shared memory.
    cluster_wait();
  }

  // Combines the threads' statistics over the cluster in a fixed order, applies `finish` to each channel's total, and
  // returns the results for this thread's channels. `row` numbers the threads of a team that have the same channels.
  template <int kCount, typename Combine, typename Finish>
  __device__ Vector<float, kCount> share_statistic(const Vector<float, kCount>& own, int row, int channel_group,
                                                   Combine combine, Finish finish) {
    using Channels = Vector<float, kCount>;
    constexpr int kRows = kQuantizeThreads * kCount / kHeadSize;
    const bool has_channel = threadIdx.y == 0 && threadIdx.x < kHeadSize;
    reinterpret_cast<Channels*>(shared_.of_threads[threadIdx.y * kRows + row])[channel_group] = own;
    __syncthreads();
    if (has_channel) {
      float total = 0;
#pragma unroll 8
      for (int i = 0; i < kRows * blockDim.y; ++i) total = combine(total, shared_.of_threads[i][threadIdx.x]);
      shared_.of_block[threadIdx.x] = total;
    }
    release_shared_to_cluster();
    cluster_arrive();
    cluster_wait();
    if (has_channel) {
      float of_blocks[kMaxClusterSize] = {};
#pragma unroll
      for (int rank = 0; rank < kMaxClusterSize; ++rank) {
        if (rank < cluster_size_) of_blocks[rank] = load_float_from_cluster(&shared_.of_block[threadIdx.x], rank);
      }
      float total = 0;
#pragma unroll
      for (const float value : of_blocks) total = combine(total, value);
      shared_.of_cluster[threadIdx.x] = finish(total);
    }
    __syncthreads();
    cluster_arrive();
    return reinterpret_cast<const Channels*>(shared_.of_cluster)[channel_group];
  }

  // Writes this thread's channel of a statistic for the attention kernel.
  __device__ void publish(float* of_all_heads, float value) const {
    if (first_block_ == 0) of_all_heads[params_.sequence_head(sequence_, head_) * kHeadSize + threadIdx.x] = value;
  }

  const Params& params_;
  SharedStorage& shared_;
  const Sequence sequence_;
  const int head_;
  const int cluster_size_;
  const int first_block_;
};

template <typename T, typename Traits>
__global__ void __launch_bounds__(kQuantizeThreads* kMaxTeamsPerBlock, 2)
    cluster_quantize_kernel(const __grid_constant__ Params params, int cluster_size) {
  using Quantizer = ClusterQuantizer<T, Traits>;
  __shared__ typename Quantizer::SharedStorage shared;
  const int sequence_head = cluster_index() / 2;
  wait_for_previous_kernel();
  // Resetting the tile scheduler here saves a separate memset.
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.tile_counter = 0;
  check_sequence(params, sequence_head / params.key_heads);
  Quantizer quantizer(params, shared, sequence_head, cluster_size);
  if (cluster_index() % 2) return quantizer.quantize_values();
  quantizer.quantize_keys();
}

}  // namespace

cudaError_t quantize_in_clusters(Params* params, const Allocate& allocate, Gpu gpu) {
  // Only the device knows the lengths of packed sequences, and the longest should not finish far behind the others.
  const int mean_blocks = ceil_div(ceil_div(params->keys, kBlock), params->sequences / params->batches);
  const int64_t blocks = params->query_starts ? int64_t{8} * mean_blocks : mean_blocks;
  const int teams = power_of_two_threads(blocks, kMaxClusterSize * kMaxTeamsPerBlock);
  const int cluster_size = std::min(teams, kMaxClusterSize);
  const LaunchConfig config = {int64_t{2} * params->sequences * params->key_heads * cluster_size,
                               dim3(kQuantizeThreads, teams / cluster_size), 0, unsigned(cluster_size)};
  return dispatch_head_size<Format::kInt8, Format::kFp8>(*params, [&](auto traits) {
    using Traits = decltype(traits);
    allocate_quantized<Traits>(params, 0, 0, allocate);
    const auto kernel =
        params->bfloat16 ? cluster_quantize_kernel<__nv_bfloat16, Traits> : cluster_quantize_kernel<__half, Traits>;
    return launch(kernel, config, gpu, *params, cluster_size);
  });
}

}  // namespace kbuild_kernels::attention
