// Wrappers for cp.async and ldmatrix, which move data into and out of shared memory on every supported architecture.
#pragma once

#include <cstdint>

namespace kbuild_kernels {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Returns dynamic shared memory as a `SharedStorage`. The shuffle tells the compiler that the address is warp-uniform
// and makes it keep the value. It would otherwise ask the hardware for the address again in every mainloop iteration.
template <typename SharedStorage>
__device__ SharedStorage& pinned_shared_storage(void* smem) {
  return *static_cast<SharedStorage*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(smem), 0)));
}

// Starts a copy of 16 bytes, or writes zeros if they are not `in_bounds`. `src` must be a valid address either way.
__device__ inline void cp_async(uint32_t dst, const void* src, bool in_bounds = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(dst), "l"(src), "r"(in_bounds ? 16 : 0)
               : "memory");
}

// The L2 cache policies that `createpolicy` would return for all of an access's lines.
constexpr uint64_t kEvictNormal = 0x1000000000000000;
constexpr uint64_t kEvictFirst = 0x12F0000000000000;

// Starts a copy of 16 bytes with an L2 cache policy.
__device__ inline void cp_async_with_policy(void* dst, const void* src, uint64_t cache_policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(dst)), "l"(src),
               "l"(cache_policy)
               : "memory");
}

// Starts a copy of 1, 2 or 4 floats, which must be aligned to their size.
template <int kCount = 1>
__device__ void cp_async(float* dst, const float* src) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(dst)), "l"(src), "n"(4 * kCount)
               : "memory");
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the last kPending groups of this thread are still in flight.
template <int kPending>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Waits for the copies of the whole block. Every thread of the block must call it.
template <int kPending>
__device__ void cp_async_wait_and_sync() {
  cp_async_wait<kPending>();
  __syncthreads();
}

// Loads four matrices of 8 rows by 16 bytes. Each lane supplies the address of one row, and receives 4 bytes of each
// matrix.
__device__ inline void ldmatrix(uint32_t (&dst)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(dst[0]), "=r"(dst[1]), "=r"(dst[2]), "=r"(dst[3])
               : "r"(address)
               : "memory");
}

// Stores what `ldmatrix` would load. It needs sm_90.
__device__ inline void stmatrix(uint32_t address, const uint32_t (&src)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(src[0]),
               "r"(src[1]), "r"(src[2]), "r"(src[3])
               : "memory");
}

// Works like `ldmatrix` on 16-bit elements, and transposes each matrix.
__device__ inline void ldmatrix_trans(uint32_t (&dst)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(dst[0]), "=r"(dst[1]), "=r"(dst[2]), "=r"(dst[3])
               : "r"(address)
               : "memory");
}

}  // namespace kbuild_kernels
