// Hopper's matrix instruction: four warps multiply 64 rows by N rows, both in shared memory.
// Thread t of warp w holds sums[4j + i] at row 16w + t / 4 + 8 (i / 2), column 8j + 2 (t % 4) + i % 2.
#pragma once

#include "kernels/ptx/format.h"
#include "kernels/ptx/pipeline.cuh"

namespace kbuild_kernels {

// PTX wants every register named. The descriptors and the flag come first, so that one list serves every N.
#define KB_NAMES_8 "%3, %4, %5, %6, %7, %8, %9, %10"
#define KB_NAMES_16 KB_NAMES_8 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define KB_NAMES_32 KB_NAMES_16 ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define KB_NAMES_64                                                                  \
  KB_NAMES_32                                                                        \
  ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50" \
  ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define KB_NAMES_128                                                                                \
  KB_NAMES_64                                                                                       \
  ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82"                \
  ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"                \
  ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114" \
  ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"
#define KB_NAMES_36 KB_NAMES_32 ", %35, %36, %37, %38"
#define KB_NAMES_68 KB_NAMES_64 ", %67, %68, %69, %70"
#define KB_SUMS_4(kind, at) kind(sums[at]), kind(sums[at + 1]), kind(sums[at + 2]), kind(sums[at + 3])
#define KB_SUMS_8(kind, at) KB_SUMS_4(kind, at), KB_SUMS_4(kind, at + 4)
#define KB_SUMS_16(kind, at) KB_SUMS_8(kind, at), KB_SUMS_8(kind, at + 8)
#define KB_SUMS_32(kind, at) KB_SUMS_16(kind, at), KB_SUMS_16(kind, at + 16)
#define KB_SUMS_64(kind, at) KB_SUMS_32(kind, at), KB_SUMS_32(kind, at + 32)
#define KB_SUMS_128(kind, at) KB_SUMS_64(kind, at), KB_SUMS_64(kind, at + 64)
#define KB_SUMS_36(kind, at) KB_SUMS_32(kind, at), KB_SUMS_4(kind, at + 32)
#define KB_SUMS_68(kind, at) KB_SUMS_64(kind, at), KB_SUMS_4(kind, at + 64)
#define KB_WGMMA_OF(Sum, kind, types, signs, n, count)                                                               \
  __device__ inline void wgmma(Sum(&sums)[count], uint64_t a, uint64_t b, int add) {                                 \
    asm volatile("{\n .reg .pred add;\n setp.ne.b32 add, %2, 0;\n wgmma.mma_async.sync.aligned.m64n" #n "k32." types \
                 " {" KB_NAMES_##count "}, %0, %1, add" signs ";\n}"                                                 \
                 : "+l"(a), "+l"(b), "+r"(add), KB_SUMS_##count(kind, 0));                                           \
  }
#define KB_WGMMA(n, count)                                      \
  KB_WGMMA_OF(float, "+f", "f32.e4m3.e4m3", ", 1, 1", n, count) \
  KB_WGMMA_OF(int, "+r", "s32.s8.s8", "", n, count)

KB_WGMMA(16, 8)
KB_WGMMA(32, 16)
KB_WGMMA(64, 32)
KB_WGMMA(128, 64)
KB_WGMMA(256, 128)

// The same with the 64 rows in registers, as `mma` has them. `b` moves on by `units` of 16 bytes. With kColumns, its
// 16-bit matrix is taken transposed.
template <Format kFormat, bool kColumns, typename Sum, int kCount>
__device__ void wgmma_held(Sum (&sums)[kCount], const uint32_t* a, uint64_t b, uint32_t units, int add) {
  uint32_t low = uint32_t(b) + units, high = b >> 32;
#define KB_HELD_OF(kind, shape, count, a_names, tail)                                                    \
  asm volatile(                                                                                          \
      "{\n .reg .pred add;\n .reg .b64 b;\n setp.ne.b32 add, %2, 0;\n mov.b64 b, {%0, %1};\n"            \
      "wgmma.mma_async.sync.aligned." shape " {" KB_NAMES_##count "}, {" a_names "}, b, add" tail ";\n}" \
      : "+r"(low), "+r"(high), "+r"(add), KB_SUMS_##count(kind, 0)                                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define KB_HELD(format, columns, kind, types, tail, n, count, a_names)                 \
  if constexpr (kFormat == Format::format && kColumns == columns && kCount == count) { \
    KB_HELD_OF(kind, "m64n" #n types, count, a_names, tail);                           \
  } else
#define KB_HELD_16(format, type)                                                                     \
  KB_HELD(format, false, "+f", "k16.f32." type "." type, ", 1, 1, 0", 128, 64, "%67, %68, %69, %70") \
  KB_HELD(format, true, "+f", "k16.f32." type "." type, ", 1, 1, 1", 128, 64, "%67, %68, %69, %70")  \
  KB_HELD(format, true, "+f", "k16.f32." type "." type, ", 1, 1, 1", 64, 32, "%35, %36, %37, %38")
  KB_HELD_16(kHalf, "f16")
  KB_HELD_16(kBFloat16, "bf16")
  KB_HELD(kFp8, false, "+f", "k32.f32.e4m3.e4m3", ", 1, 1", 72, 36, "%39, %40, %41, %42")
  KB_HELD(kFp8, false, "+f", "k32.f32.e4m3.e4m3", ", 1, 1", 136, 68, "%71, %72, %73, %74")
  static_assert(kCount < 0, "this instruction is not spelled out");
}

// Around the instructions of one product.
__device__ inline void open_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void close_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Rows of 64 or 128 bytes, swizzled.
template <int kRowBytes>
__device__ uint64_t describe_swizzled(const void* rows) {
  return describe_rows(rows, 8 * kRowBytes) | uint64_t{128 / kRowBytes} << 62;
}

// Until no more than the last kRunning products are running.
template <int kRunning>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kRunning) : "memory");
}

// The compiler does not know that the instruction is asynchronous. These keep uses on their side of a wait.
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
__device__ inline void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

template <int kRunning = 0, typename Sum, int kCount>
__device__ void await_product(Sum (&sums)[kCount]) {
  await_products<kRunning>();
#pragma unroll
  for (Sum& sum : sums) pin(sum);
}

}  // namespace kbuild_kernels
