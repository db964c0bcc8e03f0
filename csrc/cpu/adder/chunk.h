// What the arithmetic of a pass sees, and how register tiles cover it.
#pragma once

#include "blocks.h"
#include "lookahead.h"
#include "tile.h"

namespace adderops {

// Some of one group's source channels against one phase of a block of its target channels, the `rows`.
template <class T> struct Chunk {
  const Tile<T> &tile;
  Lookahead &ahead;
  Scratch &scratch; // for the arithmetic; keeps its contents between the chunks of a group
  Scratch &slab;    // for its copies of weights or steps
  int64_t slice;
  bool first_tile; // of the slice

  int64_t first_row, rows;           // `first_row` counts over all groups
  Range sources;                     // within the group
  const T *cells;                    // the packed source
  std::span<const Step> taps, steps; // of the first source channel, and of all
  int64_t columns;                   // each run of this many taps lies along one row of cells, evenly spaced
  int64_t vectors;                   // of targets
  const T *operand;                  // packed
  T *out;                            // packed
  int64_t stride;                    // between the rows of `operand` and of `out`

  int64_t weight, weight_stride; // the first row's offset in the weight, and the distance to the next
  int64_t source_weight_stride;  // the distance between source channels
};

// A register tile adds up at most this many terms before they join the total, which bounds rounding.
inline constexpr int64_t kMaxSteps = 256;

// A few rows against a piece of the steps.
template <class T> struct Strip {
  int64_t row;
  bool first; // piece of the chunk
  std::span<const Step> steps;
  const T *weight; // of the first row
  int64_t weight_stride;
};

template <class T>
void copy_rows(const T *from, std::span<const Step> steps, int64_t count, T *to, int64_t stride) {
  for (const Step &step : steps) {
    for (int64_t r = 0; r < count; r += kLanes<T>)
      store(to + r, load_first(from + step.weight + r, std::min<int64_t>(kLanes<T>, count - r)));
    to += stride;
  }
}

// Covers a chunk with register tiles of up to `Rows` rows and `Width(rows)` vectors, by calling
// tiles(Int<rows>, Int<vectors>, Strip, first cell, number of tiles side by side).
template <int Rows, auto Width, class T, class Tiles>
void cover(const Chunk<T> &chunk, const T *weight, const Tiles &tiles) {
  const int64_t size = chunk.steps.size(), vectors = chunk.vectors;
  const int64_t piece = size <= kMaxSteps ? size : ceil_div(size, ceil_div(size, kMaxSteps));
  // Where rows are neighbours in the weight, every step reads another cache line, and those lines crowd into
  // a few cache sets. Copying a slab of rows, an odd number of lines wide, spreads them out.
  constexpr int64_t kSlab = 48;
  const bool copy = chunk.weight_stride == 1 && chunk.rows > kSlab / 2 && vectors > 1;
  T *slab = copy ? chunk.slab.template get<T>(piece * kSlab) : nullptr;
  Step slab_steps[kMaxSteps];
  for (int64_t first = 0; first < size; first += piece) {
    const auto steps = chunk.steps.subspan(first, std::min(piece, size - first));
    for (size_t s = 0; copy && s < steps.size(); ++s)
      slab_steps[s] = {steps[s].cell, int64_t(s * kSlab)};
    int64_t slab_row = -kSlab;
    in_even_blocks<Rows, std::min(Rows, 6), 4, 3, 2, 1>(chunk.rows, [&]<int R>(Int<R> rows, int64_t row) {
      Strip<T> strip{row, first == 0, steps, weight + chunk.weight + row * chunk.weight_stride,
                     chunk.weight_stride};
      if (copy) {
        if (row + R > slab_row + kSlab) {
          slab_row = row;
          copy_rows(strip.weight, steps, std::min(kSlab, chunk.rows - row), slab, kSlab);
        }
        strip.steps = {slab_steps, steps.size()}, strip.weight = slab + row - slab_row;
      }

      constexpr int V = Width(R);
      // Two tiles of two vectors keep the ports busier than one of three and one of one.
      const int64_t count = vectors / V - (V == 3 && vectors % V == 1 && vectors > V);
      tiles(rows, Int<V>{}, strip, 0, count);
      in_blocks<(V > 4 ? 4 : 2), 2, 1>(
          vectors, [&](auto width, int64_t vector) { tiles(rows, width, strip, vector * kLanes<T>, 1); },
          count * V);
    });
  }
}

} // namespace adderops
