// The multistage shared-memory pipeline for sm_90 and later: mbarriers, cluster barriers and TMA loads. A producer
// fills each stage through TMA, and consumers hand it back once the tensor cores have read it.
#pragma once

#include "kernels/ptx/shared.cuh"
#include "kernels/ptx/tensor_map.h"

namespace kbuild_kernels {

__device__ inline int cluster_index() {
  int index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

// Returns the index of this thread block within its cluster.
__device__ inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Returns the address of the same shared-memory location in the thread block of the cluster that has this `rank`.
__device__ inline uint32_t cluster_address(const void* pointer, uint32_t rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Reads 16 bytes from the shared memory of the thread block of the cluster that has this `rank`.
__device__ inline uint4 load_from_cluster(const void* pointer, uint32_t rank) {
  uint4 bits;
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "r"(cluster_address(pointer, rank)));
  return bits;
}

__device__ inline float load_float_from_cluster(const float* pointer, uint32_t rank) {
  float value;
  asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(value) : "r"(cluster_address(pointer, rank)) : "memory");
  return value;
}

// The arrival orders no memory access, because that would take a fence over all of global memory. Call
// `release_shared_to_cluster` first if other blocks will read what this thread wrote to its shared memory.
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ inline void release_shared_to_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Orders this thread's shared-memory accesses before later accesses by TMA or by wgmma.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Returns true in one lane, which is always the same. Unlike a test of the lane index, elect.sync lets the compiler
// know that the warp stays converged.
__device__ inline bool elect_one() {
  int elected;
  asm volatile("{\n .reg .pred p;\n elect.sync _|p, 0xffffffff;\n selp.b32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

// An mbarrier. A phase completes when all arrivals, and all bytes announced with `expect_tx`, have come in.
class Barrier {
 public:
  __device__ uint32_t address() const { return shared_address(&state_); }

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  // Makes the barriers that this thread has initialized visible to TMA and to the rest of the cluster.
  __device__ static void fence_init() {
    asm volatile("fence.mbarrier_init.release.cluster;\n fence.proxy.async.shared::cta;" ::: "memory");
  }
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
  // Arrives `count` times on a barrier in any thread block of the cluster. `address` comes from `cluster_address`.
  __device__ static void arrive_at(uint32_t address, uint32_t count = 1) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(address), "r"(count) : "memory");
  }
  // Arrives once all the cp.async copies that this thread has started are complete.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  __device__ void arrive_and_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  // Waits until the phase of this parity has completed. A wait for phase 1 passes at once on a new barrier, which is
  // how a producer finds every stage empty at the start.
  __device__ void wait(uint32_t phase) {
    asm volatile(
        "{\n .reg .pred done;\n again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address()),
        "r"(phase)
        : "memory");
  }
  // Returns whether `wait` would pass at once. If it would, the caller may leave it out.
  __device__ bool has_completed(uint32_t phase) {
    int completed;
    asm volatile("{\n .reg .pred p;\n mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n selp.b32 %0, 1, 0, p;\n}"
                 : "=r"(completed)
                 : "r"(address()), "r"(phase)
                 : "memory");
    return completed;
  }

 private:
  uint64_t state_;
};

// A thread's position in a pipeline. The phase flips each time the stage index wraps around.
template <int kStages>
struct PipelineState {
  uint32_t stage = 0;
  uint32_t phase = 0;
  // A kernel that sizes its pipeline at run time uses only the first `stages` stages.
  __device__ void advance(uint32_t stages = kStages) {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

// The barriers of a circular buffer. Producers arrive on `full` when they have written a stage, and consumers arrive on
// `empty` when they have read it. The kernel keeps the data itself.
template <int kStages>
struct Pipeline {
  Barrier full[kStages];
  Barrier empty[kStages];

  __device__ void init(int producer_arrivals, int consumer_arrivals) {
    init_full(producer_arrivals);
    init_empty(consumer_arrivals);
    Barrier::fence_init();
  }
  // These two let different warps share the work. Each must be followed by Barrier::fence_init().
  __device__ void init_full(int producer_arrivals) {
    for (Barrier& barrier : full) barrier.init(producer_arrivals);
  }
  __device__ void init_empty(int consumer_arrivals) {
    for (Barrier& barrier : empty) barrier.init(consumer_arrivals);
  }
  __device__ void producer_acquire(PipelineState<kStages> state) { empty[state.stage].wait(state.phase ^ 1); }
  __device__ void consumer_wait(PipelineState<kStages> state) { full[state.stage].wait(state.phase); }
  __device__ bool is_full(PipelineState<kStages> state) { return full[state.stage].has_completed(state.phase); }
};

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Loads the box at (row, column) of a 2-D tensor, and counts its bytes on `barrier`.
__device__ inline void tma_load(void* dst, const CUtensorMap& map, int row, int column, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          shared_address(dst)),
      "l"(&map), "r"(column), "r"(row), "r"(barrier.address())
      : "memory");
}

// The position of a box in a 3-D tensor.
struct BoxOrigin {
  int matrix;
  int row;
  int column;
};

__device__ inline void tma_load(void* dst, const CUtensorMap& map, BoxOrigin origin, Barrier& barrier,
                                uint64_t cache_policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(dst)),
      "l"(&map), "r"(origin.column), "r"(origin.row), "r"(origin.matrix), "r"(barrier.address()), "l"(cache_policy)
      : "memory");
}

// Loads a box to the same address in both blocks of a cluster of two, and counts its bytes on the barrier of each.
__device__ inline void tma_load_to_pair(void* dst, const CUtensorMap& map, BoxOrigin origin, Barrier& barrier,
                                        uint64_t cache_policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(shared_address(dst)),
      "l"(&map), "r"(origin.column), "r"(origin.row), "r"(origin.matrix), "r"(barrier.address()), "h"(uint16_t{0b11}),
      "l"(cache_policy)
      : "memory");
}

// Starts to store a box, as a bulk group of its own.
__device__ inline void tma_store(const CUtensorMap& map, BoxOrigin origin, const void* src) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(origin.column), "r"(origin.row), "r"(origin.matrix), "r"(shared_address(src))
      : "memory");
}

// Loads a box of one head of a 4-D tensor.
__device__ inline void tma_load(void* dst, const CUtensorMap& map, int batch, int head, int row, int column,
                                Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(shared_address(dst)),
      "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch), "r"(barrier.address())
      : "memory");
}

// Loads contiguous bytes, which needs no tensor map.
__device__ inline void bulk_load(void* dst, const void* src, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(dst)),
               "l"(src), "r"(bytes), "r"(barrier.address())
               : "memory");
}

// Returns the fields that the shared-memory matrix descriptors of wgmma and tcgen05 have in common: the start address,
// and the distance `group_bytes` between groups of 8 rows.
__device__ inline uint64_t smem_descriptor_base(const void* rows, uint64_t group_bytes) {
  return (shared_address(rows) & 0x3FFFF) >> 4 | (group_bytes >> 4) << 32;
}

// A slice is the 32 bytes along k that one MMA instruction takes from each row. Descriptors count addresses in units of
// 16 bytes, so adding this moves a descriptor to the next slice.
constexpr int kDescriptorSliceStep = 2;

}  // namespace kbuild_kernels
