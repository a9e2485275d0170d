// The parameters of the attention kernels, and the order in which they visit work tiles.
#pragma once

#include <algorithm>

#include "kernels/attention/block_lists.cuh"
#include "kernels/attention/traits.cuh"
#include "kernels/convert.cuh"

namespace kbuild_kernels::attention {

constexpr float kLog2E = 1.44269504f;

// The accumulator layout gives each thread two adjacent keys out of every 8. Within a block, the keys of one thread
// form a group that shares a scale, so a thread needs only one key scale for each block.
constexpr int kKeyGroups = 4;

// The accumulator layout also gives each thread two adjacent columns of the result out of every 8. The quantized values
// store their channels in an order that turns those into 8 adjacent channels out of every 32, which take one store.
__device__ inline int value_row_of_channel(unsigned channel) {
  return channel / 32 * 32 + channel % 8 / 2 * 8 + channel % 32 / 8 * 2 + channel % 2;
}

// The quantized inputs, ordered by batch, head and block. Each block already has its shared-memory layout.
// Hopper's kernel quantizes the queries itself, so it has neither `q` nor `query_scales`.
struct QuantizedBlocks {
  uint8_t* q;
  uint8_t* k;
  uint8_t* v;
  float* query_scales;  // Each query has one scale, QueryScale::of_scores.
  float* key_scales;    // Each block has kKeyGroups scales.
  float* value_scales;  // Each channel of each head of each sequence has one scale.
  float* key_means;     // They have the layout of `value_scales`.
};

// A work tile is the unit of scheduling. It holds the `tile_queries` queries of one head that start at `query_block *
// tile_queries` in their sequence. They attend to `num_key_blocks` key blocks, from the last downwards.
struct WorkTile {
  Sequence sequence;
  int head;
  int query_block;
  int num_key_blocks;
};

// The problem, plus its tiling and the scratch buffers that the preprocessing kernels fill.
struct Params : Attention {
  int query_blocks;
  int key_blocks;
  int tile_queries;  // The number of queries in a work tile.
  int tiles_per_head;
  int tiles;
  int heads_per_section;  // Heads are scheduled in sections whose keys and values fit in L2 together.
  int* tile_counter;      // This counts the tiles handed out after each thread block's first.
  QuantizedBlocks quantized;
  BlockLists block_lists;

  // `element_bytes` is the size of the keys' and values' elements as the attention kernel reads them.
  Params(const Attention& attention, int tile_queries, int element_bytes = 2)
      : Attention(attention), tile_queries(tile_queries), tile_counter(), quantized(), block_lists() {
    query_blocks = blocks_per_batch(attention, queries, kBlock);
    key_blocks = blocks_per_batch(attention, keys, kBlock);
    tiles_per_head = blocks_per_batch(attention, queries, tile_queries);
    tiles = batches * heads * tiles_per_head;
    constexpr int64_t kL2BudgetBytes = 16 << 20;
    // Grouped query heads share their keys and values.
    const int64_t head_bytes = int64_t{2} * element_bytes * head_size * keys;
    const int64_t heads_in_l2 = std::max<int64_t>(kL2BudgetBytes / head_bytes, 1) * (heads / key_heads);
    heads_per_section = std::min<int64_t>(heads_in_l2, batches * heads);
  }

  __device__ int key_head(int head) const { return head / (heads / key_heads); }

  // These return the index of a sequence's first block among the blocks of all batches and heads.
  __device__ int64_t first_query_block(const Sequence& sequence, int head) const {
    return (sequence.batch * heads + head) * query_blocks + sequence.first_query_block();
  }
  __device__ int64_t first_key_block(const Sequence& sequence, int key_head) const {
    return (sequence.batch * key_heads + key_head) * key_blocks + sequence.first_key_block();
  }
  // Returns the index of a key head among those of all sequences.
  __device__ int64_t sequence_head(const Sequence& sequence, int key_head) const {
    return sequence.index * key_heads + key_head;
  }

  __device__ const float* value_scales(const WorkTile& tile) const {
    return quantized.value_scales + sequence_head(tile.sequence, key_head(tile.head)) * head_size;
  }

  __device__ const BlockListHeader* block_list(const WorkTile& tile) const {
    return block_lists.at(tile.sequence.batch, tile.head, tile.sequence.first_query_block() + tile.query_block);
  }

  // Returns the work tile with this index. Under a causal mask the last queries take longest, and would delay the end
  // of the kernel. So a section starts with them, and a section with fewer heads comes first, where it is too short to
  // even the thread blocks out. Counting from the end does both.
  template <typename Traits, int kTileQueries>
  __device__ WorkTile tile_at(int index) const {
    const unsigned from_end = tiles - 1 - index;
    const unsigned later_heads = from_end / (heads_per_section * tiles_per_head) * heads_per_section;
    const unsigned index_in_section = from_end - later_heads * tiles_per_head;
    const unsigned section_heads = min(heads_per_section, batches * heads - later_heads);
    const int batch_head = batches * heads - 1 - later_heads - index_in_section % section_heads;
    const int block = index_in_section / section_heads;
    const Sequence sequence = sequence_of_block(*this, query_starts, batch_head / heads, block, kTileQueries);
    WorkTile tile = {sequence, batch_head % heads, block - sequence.first_query_block(kTileQueries), 0};
    if constexpr (Traits::kQuantized) {
      const int end_query = min((tile.query_block + 1) * kTileQueries, sequence.queries);
      if (tile.query_block * kTileQueries < end_query) {
        tile.num_key_blocks = Visibility(*this, sequence).key_blocks(end_query - 1);
      }
    } else {
      tile.num_key_blocks = block_list(tile)->count;
    }
    return tile;
  }
};

__device__ inline uint16_t* token_ptr(const SequenceTensor& tensor, int batch, int head, int token) {
  return tensor.data + batch * tensor.batch_stride + head * tensor.head_stride + token * tensor.token_stride;
}

// Returns the index of a query in `lse`, or in another dense tensor that has one value for each query.
__device__ inline int64_t query_index(const Attention& problem, const Sequence& sequence, int head, int query) {
  return int64_t{sequence.batch * problem.heads + head} * problem.queries + sequence.first_query + query;
}

struct QueryScale {
  float to_integers;
  float of_scores;  // It includes the softmax scale and log2(e), so that the kernels can use exp2.

  __device__ QueryScale(float amax, float softmax_scale) {
    const float scale = scale_from_amax(amax, Int8::kMax);
    // The sign of the softmax scale goes into the queries, so that the largest integer product is the largest score.
    to_integers = copysignf(reciprocal(scale), softmax_scale);
    of_scores = scale * (fabsf(softmax_scale) * kLog2E);
  }
};

// These two quantize the inputs, and set the scratch pointers in `params`. The second is Hopper's, and leaves the
// queries to the attention kernel.
cudaError_t quantize(Params* params, Format values, const Allocate& allocate, Gpu gpu);
cudaError_t quantize_in_clusters(Params* params, const Allocate& allocate, Gpu gpu);

inline cudaError_t list_blocks(Params* params, const Allocate& allocate, Gpu gpu) {
  return build_block_lists(&params->block_lists, &params->tile_counter, *params, false, allocate, gpu);
}

}  // namespace kbuild_kernels::attention
