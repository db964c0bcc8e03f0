// The register tiles of filter lanes: sum(abs(x - w)) for a few pixels and one panel, over some of the
// window's steps.
#pragma once

#include "filters.h"

namespace adderops::quantized {

// Two accumulators a pixel fill half of the registers.
inline constexpr int kTilePixels = kRegisters / 4;
// What 16-bit partial sums hold. Their weights also fit half of an L1 cache.
inline constexpr int64_t kChunkSteps = 128;

struct Chunk {
  const uint8_t *weights;
  const int64_t *offsets; // of each step from a window's start
  int64_t whole, steps;
  int64_t second; // from the first vector's bytes to the second's, if they are paired
  bool first;     // or it adds to the sums so far
};

template <Form Kind, bool Masked, int Pixels>
ADDEROPS_INLINE void add_step(const uint8_t *w, const uint8_t *const (&x)[Pixels], int64_t offset,
                              int64_t second, Sums (&partial)[Pixels][2]) {
  const Bytes weights[2] = {opaque(load(w)), opaque(load(w + kVectorBytes))};
  const Bytes mask = Masked ? opaque(load(w + 2 * kVectorBytes)) : ~Bytes{};
  ADDEROPS_UNROLL
  for (int p = 0; p < Pixels; ++p) {
    Bytes eight = broadcast_eight(x[p] + offset) & mask;
    partial[p][0] = opaque(add_distances(partial[p][0], eight, weights[0]));
    if constexpr (Kind == Form::kPaired)
      eight = broadcast_eight(x[p] + (offset + second)) & mask;
    if constexpr (Kind != Form::kSingle)
      partial[p][1] = opaque(add_distances(partial[p][1], eight, weights[1]));
  }
}

template <Form Kind, int Pixels>
ADDEROPS_INLINE void sum_tile(const Chunk &chunk, const uint8_t *levels, const int64_t *windows, Sums *sums) {
  Sums partial[Pixels][2] = {};
  const uint8_t *x[Pixels], *w = chunk.weights;
  ADDEROPS_UNROLL
  for (int p = 0; p < Pixels; ++p)
    x[p] = opaque(levels + windows[p]);
  const int64_t *offset = chunk.offsets;
  for (; offset < chunk.offsets + chunk.whole; ++offset, w += 2 * kVectorBytes)
    add_step<Kind, false>(w, x, *offset, chunk.second, partial);
  for (; offset < chunk.offsets + chunk.steps; ++offset, w += 3 * kVectorBytes)
    add_step<Kind, true>(w, x, *offset, chunk.second, partial);
  ADDEROPS_UNROLL
  for (int p = 0; p < Pixels; ++p) {
    const Sums total = totals(partial[p][0], partial[p][1]);
    sums[p] = chunk.first ? total : sums[p] + total;
  }
}

// The sums of the second half of the channels go to `more`.
template <int Pixels>
ADDEROPS_INLINE void sum_depthwise_tile(const Chunk &chunk, const uint8_t *levels, const int64_t *windows,
                                        Sums *sums, Sums *more) {
  Shorts partial[Pixels] = {};
  const uint8_t *x[Pixels];
  ADDEROPS_UNROLL
  for (int p = 0; p < Pixels; ++p)
    x[p] = opaque(levels + windows[p]);
  for (int64_t step = 0; step < chunk.steps; ++step) {
    const Shorts w = Shorts(load(chunk.weights + step * kVectorBytes));
    ADDEROPS_UNROLL
    for (int p = 0; p < Pixels; ++p) {
      const Shorts difference = load_widened(x[p] + chunk.offsets[step]) - w;
      partial[p] += difference < 0 ? -difference : difference;
    }
  }
  ADDEROPS_UNROLL
  for (int p = 0; p < Pixels; ++p) {
    const auto half = [&]<int First>(Int<First>) {
      return Sums(shuffle(partial[p], Shorts{},
                          [](int i) { return i % 2 ? 2 * kPanel + First + i / 2 : First + i / 2; }));
    };
    sums[p] = chunk.first ? half(Int<0>{}) : sums[p] + half(Int<0>{});
    more[p] = chunk.first ? half(Int<kPanel>{}) : more[p] + half(Int<kPanel>{});
  }
}

} // namespace adderops::quantized
