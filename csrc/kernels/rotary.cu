// Rotary position embedding, in place.
#include "kernels/heads.cuh"

namespace kbuild_kernels {
namespace {

// A thread takes one pack from each half of a head's rotated part, of which there are `half` each.
template <typename P, typename Angle, bool kNeox>
__global__ void __launch_bounds__(Tiles::kThreads)
    rotary_kernel(Tiles tiles, Heads query, Heads key, Indices positions, Rows cache, unsigned half) {
  if (tiles.outside()) return;
  const int64_t token = tiles.row();
  const unsigned column = tiles.column(), head = column / half, at = column % half;
  P* x = head < query.count ? head_of<P>(query, token, head) : head_of<P>(key, token, head - query.count);
  // Interleaved pairs lie within a pack, unless it is a single element.
  constexpr bool kAcross = kNeox || P::kSize == 1;
  const unsigned low = kAcross && !kNeox ? 2 * at : at, high = kAcross && !kNeox ? low + 1 : at + half;
  expect_inputs(x + low, x + high, address_of(positions, token));
  await_inputs();

  const P first = x[low], second = x[high];
  const int64_t position = index_of(positions, token);
  assert(position >= 0 && position < positions.limit && "rotary_embedding: a position is outside cos_sin_cache");
  if constexpr (kAcross) {
    const auto* angles = row_of<Pack<Angle, P::kSize>>(cache, position);
    const auto cos = angles[at], sin = angles[half + at];
    x[low] = pack_of<P>([&](int i) { return first.get(i) * cos.get(i) - second.get(i) * sin.get(i); });
    x[high] = pack_of<P>([&](int i) { return second.get(i) * cos.get(i) + first.get(i) * sin.get(i); });
  } else {
    const auto* angles = row_of<Pack<Angle, P::kSize / 2>>(cache, position);
    auto rotated = [&](const P& pack, unsigned place) {
      const auto cos = angles[place], sin = angles[2 * half + place];
      return pack_of<P>([&](int i) {
        const float across = pack.get(i ^ 1) * sin.get(i / 2);
        return pack.get(i) * cos.get(i / 2) + (i % 2 ? across : -across);
      });
    };
    const P both[2] = {rotated(first, low), rotated(second, high)};
    x[low] = both[0];
    x[high] = both[1];
  }
}

}  // namespace

cudaError_t rotary_embedding(Heads query, Heads key, Indices positions, Rotation rotation, Shape shape, Gpu gpu) {
  shape.columns /= 2;
  return with_pack(shape, {steps_of(query), steps_of(key), rotation.cache}, [&](auto pack) {
    using P = decltype(pack);
    using T = typename P::Element;
    const int64_t half = shape.columns / P::kSize, columns = (query.count + key.count) * half;
    if (columns > INT_MAX) return cudaErrorInvalidConfiguration;
    const auto same = rotation.neox ? rotary_kernel<P, T, true> : rotary_kernel<P, T, false>;
    const auto wide = rotation.neox ? rotary_kernel<P, float, true> : rotary_kernel<P, float, false>;
    return Tiles(shape.rows, columns)
        .run(rotation.float_cache ? wide : same, gpu, query, key, positions, rotation.cache, half);
  });
}

}  // namespace kbuild_kernels
