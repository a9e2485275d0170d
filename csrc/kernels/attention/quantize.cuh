// The quantization of one block of tokens by kQuantizeThreads threads, which write it in the layout that the attention
// kernel uses in shared memory. quantize.cu and wgmma_cluster_quantize.cu build their kernels from it.
#pragma once

#include "kernels/attention/checks.cuh"
#include "kernels/attention/params.cuh"
#include "kernels/reduce.cuh"

namespace kbuild_kernels::attention {

// Each warp quantizes one group of keys.
constexpr int kQuantizeThreads = 32 * kKeyGroups;

// The position of one block of tokens in q, k or v.
struct BlockPosition {
  Sequence sequence;
  int head;
  int first_token;  // It counts from the start of the sequence.
  int sequence_start;
  int tokens;

  __device__ bool unused() const { return first_token >= tokens; }

  // Rows past the end repeat the last token, which leaves every amax unchanged. The attention kernel masks them out.
  template <typename V>
  __device__ V load(const SequenceTensor& tensor, int row, int index) const {
    const int token = sequence_start + min(first_token + row, tokens - 1);
    return reinterpret_cast<const V*>(token_ptr(tensor, sequence.batch, head, token))[index];
  }
};

// A block of queries or keys in registers. A warp holds one group of keys, and kLanes of its threads hold one row.
template <typename T, typename Traits>
struct RegisterBlock {
  static constexpr int kLanes = Traits::kHeadSize / 8;
  static constexpr int kCount = kLanes;
  Vector<T, 8> vectors[kCount];

  __device__ static int lane() { return threadIdx.x % kLanes; }
  __device__ static int row(int i) {
    const int row_in_group = i * (32 / kLanes) + threadIdx.x % 32 / kLanes;
    return row_in_group / 2 * 8 + threadIdx.x / 32 * 2 + row_in_group % 2;
  }

  RegisterBlock() = default;
  __device__ RegisterBlock(const SequenceTensor& tensor, BlockPosition position) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) vectors[i] = position.load<Vector<T, 8>>(tensor, row(i), lane());
  }

  template <typename V>
  __device__ static void store(uint8_t* block, int i, const V& vector, float factor) {
    store_quantized<Int8>(block + Traits::KeyLayout::offset(row(i), lane() / 2) + lane() % 2 * 8, vector, factor);
  }
};

// `index` counts the key blocks of all batches and heads. `mean` holds the channels of this thread.
template <typename T, typename Traits>
__device__ void store_keys(const Params& params, int64_t index, const RegisterBlock<T, Traits>& rows,
                           const Vector<float, 8>& mean) {
  auto subtract_mean = [&](const Vector<T, 8>& vector) {
    return make_vector<Vector<float, 8>>([&](int j) { return vector.get(j) - mean.get(j); });
  };
  // The element that is farthest from a channel's mean is that channel's maximum or its minimum.
  auto highest = as_pairs(rows.vectors[0]);
  auto lowest = highest;
#pragma unroll
  for (const auto& vector : rows.vectors) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      highest.values[j] = __hmax2(highest.values[j], as_pairs(vector).values[j]);
      lowest.values[j] = __hmin2(lowest.values[j], as_pairs(vector).values[j]);
    }
  }
  AbsMax abs_max = {};
  abs_max.update(subtract_mean(from_pairs<Vector<T, 8>>(highest)));
  abs_max.update(subtract_mean(from_pairs<Vector<T, 8>>(lowest)));
  abs_max.reduce_warp();
  const float scale = scale_from_amax(abs_max.value, Int8::kMax);
  if (threadIdx.x % 32 == 0) params.quantized.key_scales[index * kKeyGroups + threadIdx.x / 32] = scale;
#pragma unroll
  for (int i = 0; i < rows.kCount; ++i)
    rows.store(params.quantized.k + index * Traits::KeyLayout::kBytes, i, subtract_mean(rows.vectors[i]),
               reciprocal(scale));
}

// A block of values in registers. Each thread holds a few channels of 16 tokens, so that it can transpose them.
template <typename T, typename Traits>
struct ValueBlock {
  static constexpr int kChannels = Traits::kHeadSize / 16;
  Vector<T, kChannels> vectors[16];

  __device__ static int token_group() { return threadIdx.x % 8; }
  __device__ static int channel_group() { return threadIdx.x / 8; }

  ValueBlock() = default;
  __device__ ValueBlock(const SequenceTensor& tensor, BlockPosition position) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      vectors[i] = position.load<Vector<T, kChannels>>(tensor, 16 * token_group() + i, channel_group());
    }
  }
};

// `factors` holds the reciprocal scales of this thread's channels.
template <typename T, typename Traits, int kChannels>
__device__ void store_values(const Params& params, int64_t index, const ValueBlock<T, Traits>& values,
                             const Vector<float, kChannels>& factors) {
  const auto& vectors = values.vectors;
  uint8_t* block = params.quantized.v + index * Traits::ValueLayout::kBytes;
#pragma unroll
  for (int j = 0; j < kChannels; ++j) {
    auto chunk = [&](int i) {
      const int row = value_row_of_channel(values.channel_group() * kChannels + j);
      return block + Traits::ValueLayout::offset(row, values.token_group() * Traits::kValueBytes + i);
    };
    if constexpr (Traits::kFp8) {
      // Tokens are stored in the order in which ProbabilityFragments packs a thread's keys. That saves the attention
      // kernel a shuffle between threads.
      auto token = [](int i) { return i % 4 / 2 * 8 + i / 4 * 2 + i % 2; };
      store_quantized<Fp8>(chunk(0), make_vector<Vector<float, 16>>([&](int i) { return vectors[token(i)].get(j); }),
                           factors.get(j));
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        *reinterpret_cast<Vector<__half, 8>*>(chunk(half)) =
            make_vector<Vector<__half, 8>>([&](int i) { return vectors[8 * half + i].get(j) * factors.get(j); });
      }
    }
  }
}

// Allocates the quantized blocks and the tile counter, and returns `extra_bytes` more. Each allocation costs the host
// microseconds, so one holds all the buffers. Their sizes are multiples of 16 bytes.
template <typename Traits>
void* allocate_quantized(Params* params, int64_t query_blocks, int64_t extra_bytes, const Allocate& allocate) {
  const int64_t sequence_heads = params->sequences * params->key_heads;
  const int64_t key_blocks = params->batches * params->key_heads * params->key_blocks;
  auto place_buffers = [&](uintptr_t address) {
    auto place = [&](auto*& pointer, int64_t count) {
      pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(address);
      address += count * sizeof *pointer;
    };
    QuantizedBlocks& quantized = params->quantized;
    place(quantized.q, query_blocks * Traits::KeyLayout::kBytes);
    place(quantized.k, key_blocks * Traits::KeyLayout::kBytes);
    place(quantized.v, key_blocks * Traits::ValueLayout::kBytes);
    place(quantized.query_scales, query_blocks * kBlock);
    place(quantized.key_scales, key_blocks * kKeyGroups);
    place(quantized.value_scales, sequence_heads * Traits::kHeadSize);
    place(quantized.key_means, sequence_heads * Traits::kHeadSize);
    place(params->tile_counter, 4);
    return address;
  };
  void* scratch = allocate(place_buffers(0) + extra_bytes);
  return reinterpret_cast<void*>(place_buffers(reinterpret_cast<uintptr_t>(scratch)));
}

}  // namespace kbuild_kernels::attention
