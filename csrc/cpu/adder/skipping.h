// Exact term skipping: the passes without the work on terms whose form the inputs' range already decides.
//
// The steps of a few rows are sorted into lists by what they need. A register tile then walks the lists, and
// loads a vector for nearly every term where a dense tile shares it among all its rows.
#pragma once

#include <array>
#include <numbers>

#include "chunk.h"

namespace adderops {

// With 64-byte vectors those loads cost as much as the skipped terms save.
inline constexpr bool kSkippingPays = kVectorBytes < 64;
// With fewer vectors of pixels, sorting the steps costs more than it saves.
inline constexpr int64_t kMinSkippingVectors = 12;

// What the forward kernels add a chunk's sums of min(x, w) to.
template <class T> struct Totals {
  const T *window_sums; // of x
  const T *initial;     // each row's starting value, or null to add to what is there
};

// The expanded forward form. The chunk's source must have no negative value.
template <class T> void add_minima_skipping(const Chunk<T> &chunk, const T *weight, const Totals<T> &totals);

// The HardTanh input gradient. Returns false, having added nothing, if the inputs do not allow it.
template <class T> bool add_input_grad_skipping(const Chunk<T> &chunk, const T *weight);

// Calls body(steps, whether first) on pieces of a chunk. All rows read the source cells under one register
// tile, so a piece is as many channels as keep those in a 32 KB first-level cache.
template <class T, class Body> void in_near_pieces(const Chunk<T> &chunk, int vectors, const Body &body) {
  constexpr int64_t kNearBytes = 30 << 10;
  const int64_t channels = chunk.sources.size(), taps = chunk.taps.size();
  int64_t cells[kMaxSteps], bytes = vectors * kVectorBytes;
  std::ranges::transform(chunk.taps, cells, &Step::cell);
  std::sort(cells, cells + taps);
  for (int64_t t = 1; t < taps; ++t)
    bytes += std::min<int64_t>(vectors * kVectorBytes, (cells[t] - cells[t - 1]) * sizeof(T));
  const int64_t pieces = ceil_div(channels, std::clamp(kNearBytes / bytes, int64_t(1), kMaxSteps / taps));
  for (int64_t piece = 0; piece < pieces; ++piece) {
    const Range range = part(channels, pieces, piece);
    Step steps[kMaxSteps], *end = steps;
    for (int64_t c = range.begin; c < range.end; ++c)
      for (const Step &tap : chunk.taps)
        *end++ = {tap.cell + c * chunk.tile.source_map.stride(), tap.weight + c * chunk.source_weight_stride};
    body(std::span<const Step>(steps, end), piece == 0);
  }
}

// A few values from all over a tensor. They only steer the choice of kernel.
template <class T> std::array<T, 64> sample(const T *values, int64_t size) {
  std::array<T, 64> picked;
  double position = 0;
  for (T &value : picked) { // golden-ratio steps line up with no dimension
    position += std::numbers::phi - 1, position -= position >= 1;
    value = values[int64_t(position * (size - 1))];
  }
  return picked;
}

} // namespace adderops
