// A ring of shared-memory stages that the copy engine fills and tensor cores empty. sm_90 and later.
#pragma once

#include "kernels/ptx/shared.cuh"
#include "kernels/ptx/tensor_map.h"

namespace kbuild_kernels {

// The same place in another block of the cluster.
__device__ inline uint32_t in_block(const void* pointer, uint32_t rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

class Barrier {
 public:
  __device__ uint32_t address() const { return shared_address(&state_); }

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  // Shows the barriers that this thread has set up to the copy engine and the cluster.
  __device__ static void publish() {
    asm volatile("fence.mbarrier_init.release.cluster;\n fence.proxy.async.shared::cta;" ::: "memory");
  }
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
  __device__ void arrive_in_block(uint32_t rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(this, rank)) : "memory");
  }
  __device__ void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  // A new barrier lets parity 1 pass, which is how a producer finds every stage free at first.
  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{\n .reg .pred done;\n again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

template <int kStages>
struct Turn {
  uint32_t stage = 0, parity = 0;
  __device__ void next() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

template <int kStages>
struct Ring {
  Barrier full[kStages], empty[kStages];

  __device__ void init(int fillers, int emptiers) {
    for (int stage = 0; stage < kStages; ++stage) full[stage].init(fillers), empty[stage].init(emptiers);
    Barrier::publish();
  }
  __device__ void await_empty(Turn<kStages> turn) { empty[turn.stage].wait(turn.parity ^ 1); }
  __device__ void await_full(Turn<kStages> turn) { full[turn.stage].wait(turn.parity); }
};

__device__ inline void prefetch(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

__device__ inline void load_box(void* to, const CUtensorMap& map, int row, int column, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(done.address())
      : "memory");
}

__device__ inline void load_box(void* to, const CUtensorMap& map, int batch, int head, int row, int column,
                                Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch), "r"(done.address())
      : "memory");
}

__device__ inline void load_bytes(void* to, const void* from, int bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(done.address())
               : "memory");
}

// The common bits of a tensor core's descriptor of shared memory: groups of 8 rows, `group_bytes` apart.
__device__ inline uint64_t describe_rows(const void* rows, uint64_t group_bytes) {
  return (shared_address(rows) & 0x3FFFF) >> 4 | (group_bytes >> 4) << 32;
}

// One instruction takes 32 bytes of each row, and descriptors count in 16.
constexpr int kSliceUnits = 2;

}  // namespace kbuild_kernels
