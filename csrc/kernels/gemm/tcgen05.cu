// Data-centre Blackwell. Blocks stay resident. One thread feeds the ring, one starts the products, and four
// warps collect sums from tensor memory, which has two sets so that the next product need not wait.
#include <algorithm>

#include "kernels/fp4_layout.h"
#include "kernels/gemm/tcgen05.cuh"

namespace kbuild_kernels {
namespace {

using tcgen05::kSide;

constexpr int kStages = 6;
constexpr int kCollectors = 128;
constexpr int kFeeder = kCollectors, kStarter = kCollectors + 32, kThreads = kCollectors + 64;

struct Maps {
  CUtensorMap a, b;
};

struct alignas(1024) Shared {
  uint8_t rows[kStages][2][kSide * kStep];
  uint8_t blocks[kStages][2][kSlices][fp4::kChunkBytes];
  Column columns[kSide];
  Ring<kStages> ring;
  Ring<2> sums;
  uint32_t tensor_memory;
};

// Blockwise sums are collected after every step, and the others after the last.
template <Product kProduct>
class Block {
  static constexpr bool kBlockwise = kProduct == Product::kFp8Blockwise, kFp4 = kProduct == Product::kFp4;

 public:
  __device__ Block(const Gemm& gemm, Shared& shared) : gemm_(gemm), shared_(shared), steps_(ceil_div(gemm.k, kStep)) {}

  __device__ void feed(const Maps& maps, int row, int column) {
    for (int step = 0; step < steps_; ++step, turn_.next()) {
      shared_.ring.await_empty(turn_);
      Barrier& full = shared_.ring.full[turn_.stage];
      const int scale_bytes = kFp4 ? slices_in(step) * fp4::kChunkBytes : 0;
      full.arrive_expecting(2 * (kSide * kStep + scale_bytes));
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int first = side ? column : row;
        load_box(shared_.rows[turn_.stage][side], side ? maps.b : maps.a, first, step * kStep, full);
        if constexpr (kFp4) {
          const int64_t at = fp4::offset(first, step * kSlices, fp4::chunks_per_row(2 * int64_t{gemm_.k}));
          asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                           shared_address(shared_.blocks[turn_.stage][side])),
                       "l"((side ? gemm_.b : gemm_.a).blocks + at), "r"(scale_bytes), "r"(full.address())
                       : "memory");
        }
      }
    }
  }

  __device__ void start() {
    for (int step = 0; step < steps_; ++step, turn_.next()) {
      const bool first = kBlockwise || step == 0, last = kBlockwise || step == steps_ - 1;
      if (first) shared_.sums.await_empty(set_);
      shared_.ring.await_full(turn_);
      tcgen05::fence_after_sync();
      for (int slice = 0; slice < slices_in(step); ++slice) {
        const uint64_t a = tcgen05::describe_slice(shared_.rows[turn_.stage][0], slice);
        const uint64_t b = tcgen05::describe_slice(shared_.rows[turn_.stage][1], slice);
        if constexpr (kFp4) {
          const uint32_t a_scales = shared_.tensor_memory + 2 * kSide + 8 * slice, b_scales = a_scales + 4;
          tcgen05::copy_scales(a_scales, shared_.blocks[turn_.stage][0][slice]);
          tcgen05::copy_scales(b_scales, shared_.blocks[turn_.stage][1][slice]);
          tcgen05::multiply_fp4(set_address(), a, b, a_scales, b_scales, !first || slice);
        } else {
          tcgen05::multiply_fp8(set_address(), a, b, !first || slice);
        }
      }
      tcgen05::commit(shared_.ring.empty[turn_.stage]);
      if (last) {
        tcgen05::commit(shared_.sums.full[set_.stage]);
        set_.next();
      }
    }
  }

  // A thread has one row.
  __device__ void collect(int row, int column) {
    row += threadIdx.x;
    const Column own_column = column_at<kProduct>(gemm_, column + threadIdx.x);
    float sums[kSide] = {};
#pragma unroll 1
    for (int step = 0; step < (kBlockwise ? steps_ : 1); ++step, set_.next()) {
      const float scale = kBlockwise ? row_block_scale(gemm_, row, step) * column_block_scale(gemm_, column, step)
                                     : row_scale<kProduct>(gemm_, row);
      shared_.sums.await_full(set_);
      __syncwarp();
      tcgen05::fence_after_sync();
#pragma unroll
      for (int at = 0; at < kSide; at += 16) {
        float part[16];
        tcgen05::read(part, set_address() + at);
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[at + i] += part[i] * scale;
      }
      tcgen05::fence_before_sync();
      shared_.sums.empty[set_.stage].arrive();
    }

    sync_collectors();
    shared_.columns[threadIdx.x] = own_column;
    sync_collectors();
#pragma unroll
    for (int at = 0; at < kSide; at += 8) {
      Pack<uint32_t, 4> pairs;
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        pairs.values[i / 2] = rounded_pair(shared_.columns[at + i].apply(sums[at + i]),
                                           shared_.columns[at + i + 1].apply(sums[at + i + 1]), gemm_.bfloat16);
      }
      if (gemm_.n % 8) {
#pragma unroll
        for (int i = 0; i < 8; i += 2) store_pair(gemm_, row, column + at + i, pairs.values[i / 2]);
      } else if (row < gemm_.m && column + at < gemm_.n) {
        *reinterpret_cast<decltype(pairs)*>(gemm_.out + static_cast<int64_t>(row) * gemm_.n + column + at) = pairs;
      }
    }
  }

 private:
  __device__ static void sync_collectors() { asm volatile("bar.sync 1, %0;" ::"n"(kCollectors) : "memory"); }
  // FP4 has no scales for slices past the end.
  __device__ int slices_in(int step) const { return min(kSlices, ceil_div(gemm_.k - step * kStep, 32)); }
  __device__ uint32_t set_address() const { return shared_.tensor_memory + set_.stage * kSide; }

  const Gemm& gemm_;
  Shared& shared_;
  const int steps_;
  Turn<kStages> turn_;
  Turn<2> set_;
};

template <Product kProduct>
__global__ void __launch_bounds__(kThreads, 1)
    tcgen05_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Gemm gemm) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == kFeeder) {
    prefetch(maps.a);
    prefetch(maps.b);
    shared.ring.init(1, 1);
    shared.sums.init(1, kCollectors);
  }
  if (threadIdx.x >= kStarter) tcgen05::allocate(&shared.tensor_memory);
  tcgen05::fence_before_sync();
  __syncthreads();
  tcgen05::fence_after_sync();
  await_inputs();

  Block<kProduct> block(gemm, shared);
  const TileOrder order(gemm, kSide, kSide);
  for (int tile = blockIdx.x; tile < order.count(); tile += gridDim.x) {
    const auto corner = order[tile];
    if (threadIdx.x < kCollectors) {
      block.collect(corner.row, corner.column);
    } else if (threadIdx.x == kFeeder) {
      block.feed(maps, corner.row, corner.column);
    } else if (threadIdx.x == kStarter) {
      block.start();
    }
  }
  __syncwarp();
  __syncthreads();
  tcgen05::fence_after_sync();
  if (threadIdx.x >= kStarter) tcgen05::deallocate(shared.tensor_memory);
}

}  // namespace

cudaError_t gemm_tcgen05(const Gemm& gemm, Gpu gpu) {
  if (gemm.product == Product::kInt8) return cudaErrorNotSupported;
  Maps maps;
  cudaError_t error = map_operand(&maps.a, gemm.a, gemm.m, gemm.k, kSide);
  if (!error) error = map_operand(&maps.b, gemm.b, gemm.n, gemm.k, kSide);
  if (error) return error;
  // These tensor cores keep a full float32 sum, so FP8 has one kernel for both modes.
  const auto kernel = gemm.product == Product::kFp4            ? tcgen05_kernel<Product::kFp4>
                      : gemm.product == Product::kFp8Blockwise ? tcgen05_kernel<Product::kFp8Blockwise>
                                                               : tcgen05_kernel<Product::kFp8Fast>;
  const int blocks = std::min(TileOrder(gemm, kSide, kSide).count(), gpu.multiprocessors);
  return launch(kernel, {blocks, kThreads, sizeof(Shared)}, gpu, maps, gemm);
}

}  // namespace kbuild_kernels
