// On Hopper, one thread takes works and has the copy engine fetch their blocks.
#pragma once

#include "kernels/attention/job.cuh"
#include "kernels/ptx/pipeline.cuh"

namespace kbuild_kernels::attention {

constexpr int kWarps = kBlock / 16;  // That multiply.

// Quantized blocks need none.
struct Maps {
  CUtensorMap q, k, v;
};

template <typename M>
struct Shared {
  static constexpr int kStages = M::Keys::kBytes > 16384 ? 3 : 4;
  static constexpr int kQueryStages = M::kQuantized ? 2 : 1;

  uint8_t q[kQueryStages][M::Keys::kBytes], k[kStages][M::Keys::kBytes], v[kStages][M::Values::kBytes];
  float key_scales[kStages][kKeyGroups];
  Ring<kQueryStages> queries;
  Ring<kStages> keys, values;
  Work works[kQueryStages];  // They come with their queries. A negative count ends the kernel.
};

template <typename M>
__device__ void load_tokens(uint8_t* to, const CUtensorMap& map, int batch, int head, int block, Barrier& done) {
#pragma unroll
  for (int i = 0; i < M::kSize / 64; ++i)
    load_box(to + i * M::Keys::kPanelBytes, map, batch, head, block * kBlock, 64 * i, done);
}

template <typename M>
__device__ void feed(const Maps& maps, const Job& job, Shared<M>& shared) {
  constexpr int kKeyBytes = M::Keys::kBytes, kValueBytes = M::Values::kBytes;
  constexpr int kScaleBytes = M::kQuantized ? sizeof shared.key_scales[0] : 0;
  Turn<Shared<M>::kQueryStages> query_turn;
  Turn<Shared<M>::kStages> turn;
  // Works differ in length, so each goes to whoever is free first. That changes no result.
  for (int index = blockIdx.x;; index = gridDim.x + atomicAdd(job.taken, 1), query_turn.next()) {
    const Work work = index < job.works ? job.work<M>(index) : Work{0, 0, 0, -1};
    Barrier& queries = shared.queries.full[query_turn.stage];
    shared.queries.await_empty(query_turn);
    shared.works[query_turn.stage] = work;
    queries.arrive_expecting(work.count > 0 ? kKeyBytes : 0);
    if (work.count < 0) return;
    if (work.count == 0) continue;
    if constexpr (M::kQuantized) {
      const int64_t block = job.query_sequence(work) * job.query_blocks + work.block;
      load_bytes(shared.q[query_turn.stage], job.quantized.q + block * kKeyBytes, kKeyBytes, queries);
    } else {
      load_tokens<M>(shared.q[query_turn.stage], maps.q, work.batch, work.head, work.block, queries);
    }

    const int head = job.key_head(work.head);
    const int64_t first = job.key_sequence(work) * job.key_blocks;
#pragma unroll 1
    for (int step = 0; step < work.count; ++step, turn.next()) {
      const int block = job.key_block<M>(work, step);
      Barrier &keys = shared.keys.full[turn.stage], &values = shared.values.full[turn.stage];
      shared.keys.await_empty(turn);
      keys.arrive_expecting(kKeyBytes + kScaleBytes);
      if constexpr (M::kQuantized) {
        load_bytes(shared.k[turn.stage], job.quantized.k + (first + block) * kKeyBytes, kKeyBytes, keys);
        load_bytes(shared.key_scales[turn.stage], job.quantized.key_scales + (first + block) * kKeyGroups, kScaleBytes,
                   keys);
      } else {
        load_tokens<M>(shared.k[turn.stage], maps.k, work.batch, head, block, keys);
      }
      shared.values.await_empty(turn);
      values.arrive_expecting(kValueBytes);
      if constexpr (M::kQuantized) {
        load_bytes(shared.v[turn.stage], job.quantized.v + (first + block) * kValueBytes, kValueBytes, values);
      } else {
        load_tokens<M>(shared.v[turn.stage], maps.v, work.batch, head, block, values);
      }
    }
  }
}

}  // namespace kbuild_kernels::attention
