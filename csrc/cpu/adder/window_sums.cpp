#include "window_sums.h"

#include "skipping.h"

namespace adderops {

// Channels first, so that the taps see a single plane.
template <class T> WindowSums<T> sum_windows(const Chunk<T> &chunk) {
  constexpr int L = kLanes<T>;
  const Tile<T> &tile = chunk.tile;
  const int64_t stride = tile.source_map.stride();
  T *planes = chunk.scratch.template get<T>((tile.source_vectors + 1 + tile.vectors) * L);
  T *sums = planes + (tile.source_vectors + 1) * L;
  Bits<Vec<T>> signs{};
  const auto add_up = [&](int64_t vectors, int64_t count, const auto &addend, T *to) {
    in_blocks<8, 2, 1>(vectors, [&]<int V>(Int<V>, int64_t vector) {
      Vec<T> totals[V] = {};
      Bits<Vec<T>> seen{};
      for (int64_t i = 0; i < count; ++i) {
        const T *from = opaque(addend(i) + vector * L);
        ADDEROPS_UNROLL
        for (int v = 0; v < V; ++v) {
          const Vec<T> x = opaque(load(from + v * L));
          totals[v] += x;
          if constexpr (kSkippingPays)
            seen |= Bits<Vec<T>>(x);
        }
      }
      signs |= seen;
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        store(to + (vector + v) * L, totals[v]);
    });
  };
  add_up(
      tile.source_vectors + 1, chunk.sources.size(), [&](int64_t c) { return chunk.cells + c * stride; },
      planes);
  add_up(tile.vectors, chunk.taps.size(), [&](int64_t t) { return planes + chunk.taps[t].cell; }, sums);
  return {sums, kSkippingPays && sum(signs < 0) == 0};
}

template WindowSums<float> sum_windows(const Chunk<float> &);
template WindowSums<double> sum_windows(const Chunk<double> &);

} // namespace adderops
