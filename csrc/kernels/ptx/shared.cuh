// Moving data into and out of shared memory, on every architecture.
#pragma once

#include <cstdint>

namespace kbuild_kernels {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// After a shuffle the compiler knows that a warp agrees on a value, and keeps it. It would otherwise ask the hardware
// for this address again in every step.
template <typename Shared>
__device__ Shared& kept_address(void* memory) {
  return *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
}

// 16 bytes, or zeros where they are not `inside`. `from` must be a valid address either way.
__device__ inline void start_copy(uint32_t to, const void* from, bool inside = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(inside ? 16 : 0) : "memory");
}

__device__ inline void group_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until no more than the last kRunning groups are running, for every thread of the block.
template <int kRunning>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kRunning) : "memory");
  __syncthreads();
}

// Four matrices of 8 rows by 16 bytes. Each lane names one row, and gets 4 bytes of each matrix.
__device__ inline void load_fragments(uint32_t (&to)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

// The same for 16-bit elements, with each matrix transposed.
__device__ inline void load_transposed(uint32_t (&to)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

}  // namespace kbuild_kernels
