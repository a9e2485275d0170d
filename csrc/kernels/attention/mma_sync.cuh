// The attention kernel for every GPU except Hopper, built on mma.sync and cp.async. A thread block computes one work
// tile. It loads a block of V while it computes Q @ K.T, and the next block of K while it computes P @ V.
#pragma once

#include "kernels/attention/prologue_epilogue.cuh"
#include "kernels/attention/token_tile.cuh"

namespace kbuild_kernels::attention {

// A quantized block already has its shared-memory layout, so it is copied linearly.
template <typename Layout>
__device__ void load_quantized_block(uint8_t* dst, const uint8_t* blocks, int64_t block) {
  static_assert(Layout::kBytes % (16 * kMmaThreads) == 0, "Every thread must copy the same number of 16-byte chunks.");
#pragma unroll
  for (int i = 0; i < Layout::kBytes / 16 / kMmaThreads; ++i) {
    const int offset = (i * kMmaThreads + threadIdx.x) * 16;
    cp_async(shared_address(dst) + offset, blocks + block * Layout::kBytes + offset);
  }
  cp_async_commit();
}

// Sums the probabilities by multiplying them with ones, so that the denominator uses the same rounded values as P @ V.
template <typename Traits>
__device__ void update_row_sums(PerRow& row_sums, PerRow rescale, const ProbabilityFragments<Traits>& probs) {
  const uint32_t ones[] = {Traits::kOnes, Traits::kOnes};
  float partial[4] = {};
#pragma unroll
  for (int slice = 0; slice < Traits::kValueSlices; ++slice) {
    mma<Traits::kValueFormat>(partial, probs.words + 4 * slice, ones);
  }
  row_sums = {fmaf(row_sums[0], rescale[0], partial[0]), fmaf(row_sums[1], rescale[1], partial[2])};
}

template <typename Traits>
__device__ void accumulate_pv(float (&acc)[Traits::kHeadSize / 2], PerRow rescale,
                              const ProbabilityFragments<Traits>& probs, const uint8_t* values) {
#pragma unroll
  for (int j = 0; j < Traits::kHeadSize / 16; ++j) {
    // FP8 tensor cores accumulate with reduced precision, so they sum only one block, and blocks are added in float32.
    float partial[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) partial[i] = Traits::kFp8 ? 0 : acc[8 * j + i] * rescale.for_element(i);
#pragma unroll
    for (int slice = 0; slice < Traits::kValueSlices; ++slice) {
      mma_16x16<Traits::kValueFormat, typename Traits::ValueLayout, !Traits::kQuantized>(
          partial, probs.words + 4 * slice, values, j, slice);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      acc[8 * j + i] = Traits::kFp8 ? fmaf(acc[8 * j + i], rescale.for_element(i), partial[i]) : partial[i];
    }
  }
}

template <typename Traits>
__global__ void __launch_bounds__(kMmaThreads, 1) mma_kernel(const __grid_constant__ Params params) {
  using KeyLayout = typename Traits::KeyLayout;
  extern __shared__ __align__(128) uint8_t smem[];
  uint8_t* keys = smem;
  uint8_t* values = smem + KeyLayout::kBytes;
  wait_for_previous_kernel();
  const WorkTile tile = params.tile_at<Traits, kBlock>(blockIdx.x);
  const int warp = threadIdx.x / 32;
  const int query = first_query(params, tile, warp);
  const int key_head = params.key_head(tile.head);
  const int64_t first_key_block = params.first_key_block(tile.sequence, key_head);
  Softmax<Traits> softmax;
  PerRow row_sums = {};
  float acc[Traits::kHeadSize / 2] = {};
  if (!tile.num_key_blocks) return epilogue(params, tile, query, acc, row_sums, softmax);

  const Visibility visibility(params, tile.sequence, tile.head);
  BlockCursor cursor;
  if constexpr (!Traits::kQuantized) cursor = BlockCursor(params.block_list(tile));
  auto block_of_step = [&](int step) {
    if constexpr (!Traits::kQuantized) return cursor.next();
    const int index = tile.num_key_blocks - 1 - step;
    return ListedBlock{index, (index + 1) * kBlock > visibility.end_key(tile.query_block * kBlock)};
  };
  auto load_block = [&](auto layout, uint8_t* dst, const uint8_t* blocks, const SequenceTensor& tensor, int block) {
    if constexpr (Traits::kQuantized) {
      load_quantized_block<decltype(layout)>(dst, blocks, first_key_block + block);
    } else {
      load_tokens<KeyLayout>(dst, Tokens::keys(tensor, tile.sequence, key_head), block * kBlock);
    }
  };

  if constexpr (Traits::kQuantized) {
    // The queries pass through the buffer for V on their way to registers.
    load_quantized_block<KeyLayout>(values, params.quantized.q,
                                    params.first_query_block(tile.sequence, tile.head) + tile.query_block);
  } else {
    load_tokens<KeyLayout>(values, Tokens::queries(params.q, tile.sequence, tile.head), tile.query_block * kBlock);
  }
  ListedBlock next_block = block_of_step(0);
  load_block(KeyLayout{}, keys, params.quantized.k, params.k, next_block.index);
  PerRow query_scale = {1, 1};
  if constexpr (Traits::kQuantized) {
    const float* scales =
        params.quantized.query_scales + params.first_query_block(tile.sequence, tile.head) * kBlock + query;
    query_scale = {scales[0], scales[8]};
  }
  cp_async_wait_and_sync<0>();
  const QueryFragments<Traits> queries(values, warp);

#pragma unroll 1
  for (int step = 0; step < tile.num_key_blocks; ++step) {
    const auto [block, partial] = next_block;
    const float key_scale =
        Traits::kQuantized ? params.quantized.key_scales[(first_key_block + block) * kKeyGroups + threadIdx.x % 4] : 1;
    cp_async_wait_and_sync<0>();
    load_block(typename Traits::ValueLayout{}, values, params.quantized.v, params.v, block);
    typename Traits::Score scores[kScoresPerThread] = {};
#pragma unroll
    for (int slice = 0; slice < KeyLayout::kSlices; ++slice) {
#pragma unroll
      for (int j = 0; j < kBlock / 16; ++j) {
        mma_16x16<Traits::kKeyFormat, KeyLayout, false>(scores + 8 * j, queries.slices[slice], keys, j, slice);
      }
    }
    cp_async_wait_and_sync<0>();
    if (step + 1 < tile.num_key_blocks) {
      next_block = block_of_step(step + 1);
      load_block(KeyLayout{}, keys, params.quantized.k, params.k, next_block.index);
    }

    if constexpr (!Traits::kQuantized) {
      scale_scores(scores, params);
      if (partial) mask_partial_block(scores, visibility, block, query);
    }
    float float_probs[kScoresPerThread];
    const PerRow scale = {query_scale[0] * key_scale, query_scale[1] * key_scale};
    PerRow rescale;
    if (Traits::kQuantized && partial) {
      mask_scores(float_probs, scores, scale, visibility, block, query);
      rescale = softmax.update_max(float_probs, {1, 1});
      softmax.exponentiate(float_probs, float_probs, {1, 1});
    } else {
      rescale = softmax.update_max(scores, scale);
      softmax.exponentiate(float_probs, scores, scale);
    }
    ProbabilityFragments<Traits> probs;
    probs.round(float_probs);
    update_row_sums(row_sums, rescale, probs);
    accumulate_pv(acc, rescale, probs, values);
  }
  epilogue(params, tile, query, acc, row_sums, softmax, Traits::kQuantized ? params.value_scales(tile) : nullptr);
}

template <typename Traits>
cudaError_t launch_mma(Traits, const Attention& attention, const Allocate& allocate, Gpu gpu) {
  Params params(attention, kBlock, Traits::kValueBytes);
  const cudaError_t error =
      Traits::kQuantized ? quantize(&params, Traits::kValueFormat, allocate, gpu) : list_blocks(&params, allocate, gpu);
  if (error) return error;
  return launch(mma_kernel<Traits>,
                {params.tiles, kMmaThreads, Traits::KeyLayout::kBytes + Traits::ValueLayout::kBytes}, gpu, params);
}

}  // namespace kbuild_kernels::attention
