// On Hopper, two groups of four warps have 64 queries each. They take turns on the tensor cores, so that one's softmax
// runs beside the other's products. A group scores the next block while it weighs the values of the last.
#pragma once

#include "kernels/attention/ends.cuh"
#include "kernels/attention/wgmma_feeder.cuh"
#include "kernels/ptx/wgmma.cuh"

#ifndef HELD
#define HELD 0
#endif
#ifndef TURNS
#define TURNS 1
#endif
#ifndef SPLIT
#define SPLIT 32
#endif
#ifndef ORDER
#define ORDER 0
#endif

namespace kbuild_kernels::attention {

template <typename M>
class Multiplier {
 public:
  __device__ Multiplier(const Job& job, Shared<M>& shared, int warp) : job_(job), shared_(shared), warp_(warp) {}

  __device__ void run() {
    if (warp_ >= 4) pass_turn();
    for (;; query_turn_.next()) {
      shared_.queries.await_full(query_turn_);
      const Work work = shared_.works[query_turn_.stage];
      const int count = __shfl_sync(~0u, work.count, 0);
      if (count < 0) return;
      attend(work, count);
    }
  }

 private:
  using Keys = typename M::Keys;
  using Values = typename M::Values;
  using Sums = float[M::kSize / 2];
  static constexpr bool kHoldsQueries = !M::kQuantized || HELD || M::kSize == 64;

  __device__ void attend(const Work& work, int count) {
    const int row = first_row(warp_);
    Softmax<M> softmax(job_, work, row);
    const Queries<M> queries(job_, shared_.q[query_turn_.stage], warp_);
    if (!M::kQuantized) release(shared_.queries, query_turn_);

    Sums sums = {}, part;
    if (count) {
      typename M::Score scores[kScores];
      float exact[kScores];
      Weights<M> weights;
      PerRow rescale = {};

      shared_.keys.await_full(key_turn_);
      await_turn();
      start_scores(scores, queries);
      pass_turn();
      softmax.take_first(exact, scores, await_scores<0>(scores), job_, work, row);
      weights.round(exact);
      shared_.values.await_full(value_turn_);
#pragma unroll 1
      for (int step = 1; step < count; ++step) {
        shared_.keys.await_full(key_turn_);
        await_turn();
        auto after = value_turn_;
        after.next();
#if ORDER == 0
        start_scores(scores, queries);
        if (TURNS == 2) pass_turn();
        start_values(M::kFp8 ? part : sums, weights);
        if (TURNS != 2) pass_turn();
        const PerRow next = softmax.start(scores, await_scores<1>(scores));
        softmax.template weigh<0, SPLIT>(exact, scores);
#pragma unroll
        for (int i = 0; i < SPLIT; ++i) pin(exact[i]);
        shared_.values.await_full(after);
        await_values<0>(sums, part, M::kFp8 ? rescale : next);
        softmax.template weigh<SPLIT>(exact, scores);
#elif ORDER == 1
        start_values(M::kFp8 ? part : sums, weights);
        start_scores(scores, queries);
        pass_turn();
        await_values<1>(sums, part, M::kFp8 ? rescale : PerRow{1, 1});
        for (float& each : sums) pin(each);
        shared_.values.await_full(after);
        const PerRow next = softmax.start(scores, await_scores<0>(scores));
        softmax.weigh(exact, scores);
        if (!M::kFp8)
          for (int i = 0; i < M::kSize / 2; ++i) sums[i] *= next.at(i);
#elif ORDER == 2
        start_scores(scores, queries);
        pass_turn();
        const PerRow next = softmax.start(scores, await_scores<0>(scores));
        start_values(M::kFp8 ? part : sums, weights);
        softmax.template weigh<0, SPLIT>(exact, scores);
#pragma unroll
        for (int i = 0; i < SPLIT; ++i) pin(exact[i]);
        shared_.values.await_full(after);
        await_values<0>(sums, part, M::kFp8 ? rescale : next);
        softmax.template weigh<SPLIT>(exact, scores);
#endif
        rescale = next;
        weights.round(exact);
      }
      start_values(M::kFp8 ? part : sums, weights);
      await_values<0>(sums, part, M::kFp8 ? rescale : PerRow{1, 1});
    }
    if constexpr (M::kQuantized) {
      // Read again, because there are no registers to keep it in.
      const Work again = shared_.works[query_turn_.stage];
      release(shared_.queries, query_turn_);
      store_rows(job_, again, first_row(warp_), sums, softmax);
    } else {
      store_rows(job_, work, row, sums, softmax);
    }
  }

  __device__ void await_turn() {
    if (TURNS) asm volatile("bar.sync %0, %1;" ::"r"(1 + warp_ / 4), "n"(32 * kWarps) : "memory");
  }
  __device__ void pass_turn() {
    if (TURNS) asm volatile("bar.arrive %0, %1;" ::"r"(2 - warp_ / 4), "n"(32 * kWarps) : "memory");
  }

  template <int kStages>
  __device__ static void release(Ring<kStages>& ring, Turn<kStages> turn) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) ring.empty[turn.stage].arrive();
  }

  __device__ void start_scores(typename M::Score (&scores)[kScores], const Queries<M>& queries) {
    const uint64_t keys = describe_swizzled<Keys::kWidth>(shared_.k[key_turn_.stage]);
    const uint64_t own = describe_swizzled<Keys::kWidth>(shared_.q[query_turn_.stage] + warp_ / 4 * 64 * Keys::kWidth);
    open_product();
#pragma unroll
    for (int i = 0; i < Keys::kSlices; ++i) {
      const uint32_t slice = Keys::offset(0, 2 * i) / 16;
      if constexpr (kHoldsQueries) {
        wgmma_held<M::kKeyFormat, false>(scores, queries.slices[i], keys, slice, i);
      } else {
        wgmma(scores, own + slice, keys + slice, i);
      }
    }
    close_product();
  }

  // Returns the scale of this thread's keys.
  template <int kRunning>
  __device__ float await_scores(typename M::Score (&scores)[kScores]) {
    const float scale = M::kQuantized ? shared_.key_scales[key_turn_.stage][threadIdx.x % 4] : 1;
    await_product<kRunning>(scores);
    release(shared_.keys, key_turn_);
    key_turn_.next();
    return scale;
  }

  // FP8 tensor cores sum with few bits, so they get only one block's products.
  __device__ void start_values(Sums& into, const Weights<M>& weights) {
    // Where rows are tokens, the descriptor also says how far the next 64 channels lie.
    const uint64_t values =
        describe_swizzled<128>(shared_.v[value_turn_.stage]) | (M::kQuantized ? 0 : Values::kPanelBytes / 16 << 16);
    open_product();
#pragma unroll
    for (int i = 0; i < M::kValueSlices; ++i) {
      const uint32_t slice = (M::kQuantized ? Values::offset(0, 2 * i) : Values::offset(16 * i, 0)) / 16;
      wgmma_held<M::kValueFormat, !M::kQuantized>(into, weights.words + 4 * i, values, slice, !M::kFp8 || i);
    }
    close_product();
  }

  template <int kRunning>
  __device__ void await_values(Sums& sums, Sums& part, PerRow rescale) {
    await_product<kRunning>(M::kFp8 ? part : sums);
    release(shared_.values, value_turn_);
    value_turn_.next();
#pragma unroll
    for (int i = 0; i < M::kSize / 2; ++i)
      sums[i] = M::kFp8 ? fmaf(sums[i], rescale.at(i), part[i]) : sums[i] * rescale.at(i);
  }

  const Job& job_;
  Shared<M>& shared_;
  const int warp_;
  Turn<Shared<M>::kQueryStages> query_turn_;
  Turn<Shared<M>::kStages> key_turn_, value_turn_;
};

}  // namespace kbuild_kernels::attention
