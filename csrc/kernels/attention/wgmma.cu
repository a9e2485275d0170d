// Hopper. A thread block stays on each multiprocessor, and takes work after work.
#include "kernels/attention/wgmma_multiplier.cuh"

namespace kbuild_kernels {
namespace {

using namespace attention;

constexpr int kThreads = 32 * (kWarps + 4);  // Registers are handed over by whole groups of four warps.

template <typename M>
__global__ void __launch_bounds__(kThreads, 1)
    wgmma_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = kept_address<Shared<M>>(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) {
    if (!M::kQuantized) prefetch(maps.q), prefetch(maps.k), prefetch(maps.v);
    shared.queries.init(1, kWarps);
    shared.keys.init(1, kWarps);
    shared.values.init(1, kWarps);
  }
  __syncthreads();
  await_inputs();

  if (warp >= kWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 32 * kWarps) feed(maps, job, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    Multiplier<M>(job, shared, warp).run();
  }
}

template <typename M>
cudaError_t run(const Attention& call, const Allocate& allocate, Gpu gpu) {
  Maps maps = {};
  cudaError_t error = cudaSuccess;
  auto describe = [&](CUtensorMap* map, const Sequences& of, int heads, int tokens) {
    if (M::kQuantized || error) return;
    error = map_tensor(map, of.data, 2, M::kSize,
                       {{tokens, of.token_stride}, {heads, of.head_stride}, {call.batches, of.batch_stride}}, kBlock);
  };
  describe(&maps.q, call.q, call.heads, call.queries);
  describe(&maps.k, call.k, call.key_heads, call.keys);
  describe(&maps.v, call.v, call.key_heads, call.keys);
  Job job(call);
  if (!error) error = prepare<M>(&job, allocate, gpu);
  if (error) return error;
  return launch(wgmma_kernel<M>, {std::min(job.works, gpu.multiprocessors), kThreads, sizeof(Shared<M>)}, gpu, maps,
                job);
}

}  // namespace

cudaError_t quantized_attention_wgmma(const Attention& call, const Allocate& allocate, Gpu gpu) {
  return with_method<Format::kInt8, Format::kFp8>(
      call, [&](auto method) { return run<decltype(method)>(call, allocate, gpu); });
}

cudaError_t block_sparse_attention_wgmma(const Attention& call, const Allocate& allocate, Gpu gpu) {
  return with_exact_method(call, [&](auto method) { return run<decltype(method)>(call, allocate, gpu); });
}

}  // namespace kbuild_kernels
