// The persistent, warp-specialized GEMM kernel for Hopper. A thread block has one or two consumer warpgroups
// (wgmma_consumer.cuh), a warp that loads operands and one that loads scales (wgmma_producer.cuh), and two warps that
// store the output (wgmma_store.cuh). wgmma_tiling.cpp chooses the tile, the use of clusters and ping-pong for each
// product.
#pragma once

#include <array>
#include <utility>

#include "kernels/gemm/wgmma_consumer.cuh"
#include "kernels/gemm/wgmma_producer.cuh"
#include "kernels/gemm/wgmma_store.cuh"

namespace kbuild_kernels::hopper {

// Initializing a barrier takes tens of cycles, so one thread of each helper warp takes a share.
template <typename Traits>
__device__ void init_barriers(const KernelParams& params, SharedStorage<Traits>& shared, int helper) {
  constexpr int kConsumerWarps = Traits::kConsumerWarps;
  if (helper == 0) {
    shared.operand_pipeline.init_full(1);
    Barrier::fence_init();
  } else if (helper == 1) {
    shared.operand_pipeline.init_empty(Traits::kWarpsPerTile * (params.multicast ? 2 : 1));
    Barrier::fence_init();
  } else if (helper == 2) {
    shared.tile_pipeline.init(1, kConsumerWarps + 1 + Traits::kStoreWarps);
    if (Traits::kStoreWarps) shared.output_pipeline.init(Traits::kWarpsPerTile, Traits::kStoreWarps);
  } else {
    shared.epilogue_pipeline.init(32, Traits::kWarpsPerTile);
    if constexpr (Traits::kBlockwise) shared.scales.pipeline.init(32, kConsumerWarps);
  }
}

// Each line of the parameters misses the constant cache at first. The consumer warps have nothing else to do yet, so
// they fetch the lines side by side, where the loader would wait for one after the other.
__device__ inline void warm_parameters(const KernelParams& params, int warp) {
  constexpr int kLineBytes = 64;
  const auto* bytes = reinterpret_cast<const uint8_t*>(&params);
  const int offset = offsetof(KernelParams, gemm) + warp * kLineBytes;
  // The condition never holds, but makes the load necessary.
  if (offset < sizeof params && *reinterpret_cast<const int*>(bytes + offset) == params.cluster_size - 0x7654321)
    __nanosleep(0);
}

template <typename Traits>
__global__ void __launch_bounds__(Traits::kThreads, Traits::kHeight == 64 ? 2 : 1)
    wgmma_kernel(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(1024) uint8_t smem[];
  const Role<Traits> role = {params, pinned_shared_storage<SharedStorage<Traits>>(smem)};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int helper = warp - Traits::kConsumerWarps;
  OperandLoader<Traits> loader(role);
  const FirstScales<Traits> first_scales(role);
  if (helper < 0) {
    warm_parameters(params, warp);
    if constexpr (Traits::kBlockwise) {
      if (first_scales.is_for_consumers()) first_scales.start(loader.first_tile());
    }
  } else if (elect_one()) {
    if (helper == 1) prefetch_tensor_map(params.b);
    if (helper == 2) prefetch_tensor_map(params.a);
    if (helper == 3 && params.last_a_rows < params.a_rows) prefetch_tensor_map(params.last_a);
    init_barriers(params, role.shared, helper);
    if (helper == 0) loader.start();
    if (helper == 3 && Traits::kStoreWarps && params.splits == 1 && has_aligned_output(params.gemm))
      prefetch_tensor_map(params.out);
  }
  __syncthreads();
  if (params.multicast) {
    cluster_arrive();
    cluster_wait();
  }
  wait_for_previous_kernel();
  // The grid of a grouped product is sized for the most tiles that it could have.
  if (params.gemm.group_sizes && __all_sync(~0u, !params.scheduler.has_tile(params.gemm, cluster_index()))) return;

  // Each thread starts with 128 or 168 registers, and the consumers get those that the helper warps give up.
  constexpr int kHelperRegisters = Traits::kBlockwise ? 40 : 56;
  constexpr int kConsumerRegisters =
      Traits::kHeight == 64 ? 2 * 128 - kHelperRegisters : (3 * 168 - kHelperRegisters) / 2;
  if (helper >= 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kHelperRegisters));
    if (helper == 0) {
      if (elect_one()) loader.run();
      __syncwarp();
    } else if (helper == 1) {
      ScaleLoader<Traits>(role).run();
    } else if constexpr (Traits::kStoreWarps > 0) {
      if (params.splits == 1) OutputWriter<Traits>(role).run(helper - 2);
    }
    if (params.splits > 1) {
      // This is the barrier in SplitKEpilogue, which counts every thread of the cluster.
      cluster_arrive();
      cluster_wait();
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    Consumer<Traits> consumer(role, warp);
    if constexpr (Traits::kBlockwise) {
      if (first_scales.is_for_consumers()) first_scales.finish();
    }
    consumer.run();
  }
  // A block must not exit while another block of the cluster may still use its shared memory.
  if (params.cluster_size > 1) {
    cluster_arrive();
    cluster_wait();
  }
}

inline cudaError_t make_tensor_maps(KernelParams* params, const Tiling& tiling) {
  const Gemm& gemm = params->gemm;
  const int batches = gemm.group_sizes ? 1 : gemm.groups;
  const int b_box = tiling.tile.width / (tiling.multicast ? 2 : 1);
  cudaError_t error = make_tensor_map(&params->a, gemm.a.data, 1, gemm.k,
                                      {{gemm.m, gemm.a.stride}, {batches, gemm.a.group_stride}}, params->a_rows);
  if (error) return error;
  if (params->last_a_rows < params->a_rows) {
    error = make_tensor_map(&params->last_a, gemm.a.data, 1, gemm.k,
                            {{gemm.m, gemm.a.stride}, {batches, gemm.a.group_stride}}, params->last_a_rows);
    if (error) return error;
  }
  error = make_tensor_map(&params->b, gemm.b.data, 1, gemm.k,
                          {{gemm.n, gemm.b.stride}, {gemm.groups, gemm.b.group_stride}}, b_box);
  if (error || tiling.tile.height == 64 || tiling.splits > 1 || !has_aligned_output(gemm)) return error;
  return make_tensor_map(&params->out, gemm.out, 2, gemm.n, {{gemm.m, gemm.n}, {batches, int64_t{gemm.m} * gemm.n}},
                         kChunkSide);
}

// Returns how many of a row's blockwise scales one copy can take. The k-tiles of a split can start anywhere.
inline int row_scales_per_copy(const Gemm& gemm, const Tiling& tiling) {
  if (gemm.a.scale_k_stride != 1) return 1;
  const int k_tiles = ceil_div(gemm.k, kTileK);
  const int64_t offsets = reinterpret_cast<uintptr_t>(gemm.a.scales) / sizeof(float) | gemm.a.scale_stride |
                          (k_tiles % tiling.splits ? 1 : k_tiles / tiling.splits);
  return std::gcd<int64_t>(offsets, 4);
}

template <typename Traits>
cudaError_t launch_kernel(const Gemm& gemm, const Tiling& tiling, Gpu gpu) {
  // The tiles that run together read about this many rows of a, and as many of b.
  constexpr int kBandRows = 2048;
  const int height = tiling.cluster_height();
  KernelParams params = {{}, {}, {}, {}, gemm, TileScheduler(gemm, height, Traits::kWidth, kBandRows / height)};
  params.multicast = tiling.multicast;
  params.splits = tiling.splits;
  params.cluster_size = tiling.cluster_size();
  params.a_rows = std::min(gemm.m, Traits::kHeight);
  // If all the tiles that read a part of b run at the same time, it need not push anything else out of L2.
  const int rows_per_group = gemm.group_sizes ? gemm.m / gemm.groups : gemm.m;
  params.b_cache_policy = rows_per_group <= 512 ? kEvictFirst : kEvictNormal;
  params.last_a_rows = gemm.group_sizes ? params.a_rows : (gemm.m - 1) % Traits::kHeight + 1;
  params.row_scales_per_copy = row_scales_per_copy(gemm, tiling);

  const int stage_bytes = Traits::a_bytes(params.a_rows) + Traits::kWidth * kTileK;
  // wgmma reads 64 rows of a, which can reach past the end of the last stage.
  const int fixed_bytes = sizeof(SharedStorage<Traits>) + std::max(0, 64 * kTileK - stage_bytes);
  params.stages =
      std::min(Traits::kMaxStages, (shared_bytes_per_block(tiling.blocks_per_sm) - fixed_bytes) / stage_bytes);
  constexpr int kLeastRoom = shared_bytes_per_block(Traits::kHeight == 64 ? 2 : 1) - sizeof(SharedStorage<Traits>);
  static_assert(kLeastRoom >= 3 * (Traits::kHeight + Traits::kWidth) * kTileK, "The pipeline needs three stages.");
  static_assert(kLeastRoom >= Traits::kHeight * kPartialSumStride<Traits> * 4, "The partial sums of a split must fit.");

  if (const cudaError_t error = make_tensor_maps(&params, tiling)) return error;
  if (gemm.group_sizes) {
    if (const cudaError_t error = list_tile_rows(gemm, height, gpu)) return error;
  }
  // A split reuses the stages for its partial sums, so each of its clusters takes a single tile.
  int64_t clusters = params.scheduler.count();
  if (tiling.splits == 1) {
    clusters = std::min<int64_t>(clusters, resident_clusters(params.cluster_size, tiling.blocks_per_sm, gpu));
  }
  params.clusters = clusters;
  // Asking for all the shared memory keeps a second block off an SM that is meant to run one.
  const LaunchConfig config = {clusters * params.cluster_size, Traits::kThreads,
                               shared_bytes_per_block(tiling.blocks_per_sm),
                               params.cluster_size > 1 ? unsigned(params.cluster_size) : 0};
  return launch(wgmma_kernel<Traits>, config, gpu, params);
}

template <GemmMode kMode, size_t kIndex>
cudaError_t launch_tile_shape(const Gemm& gemm, const Tiling& tiling, Gpu gpu) {
  constexpr TileShape kTile = kTileShapes[kIndex];
  if constexpr (can_ping_pong(kMode, kTile)) {
    if (tiling.ping_pong) return launch_kernel<KernelTraits<kMode, kTile.height, kTile.width, true>>(gemm, tiling, gpu);
  }
  return launch_kernel<KernelTraits<kMode, kTile.height, kTile.width, false>>(gemm, tiling, gpu);
}

template <GemmMode kMode, size_t... kIndices>
cudaError_t launch_matching_kernel(const Gemm& gemm, const Tiling& tiling, Gpu gpu, std::index_sequence<kIndices...>) {
  constexpr std::array kLaunchers = {launch_tile_shape<kMode, kIndices>...};
  for (size_t i = 0; i < kLaunchers.size(); ++i) {
    const bool matches = kTileShapes[i].height == tiling.tile.height && kTileShapes[i].width == tiling.tile.width;
    if (matches) return kLaunchers[i](gemm, tiling, gpu);
  }
  return cudaErrorInvalidValue;
}

template <GemmMode kMode>
cudaError_t launch_tiled(const Gemm& gemm, const Tiling& tiling, Gpu gpu) {
  return launch_matching_kernel<kMode>(gemm, tiling, gpu, std::make_index_sequence<std::size(kTileShapes)>{});
}

}  // namespace kbuild_kernels::hopper
