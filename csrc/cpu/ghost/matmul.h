// Matrix products for dense convolutions on channels-last maps: c = a b, a panel of b's columns at a time.
// A tile of rows by up to a panel's vectors stays in registers, and a is read where it lies.
#pragma once

#include "cpu/ghost/traffic.h"

namespace adderops::ghost {

// The sums, a row of the panel and one broadcast fill the registers. GhostNet's maps are multiples of 7 wide.
inline constexpr int kPanelVectors = kRegisters == 32 ? 3 : 2, kTileRows = kRegisters == 32 ? 7 : 6;

// A tile's multiply-adds between prefetches, a few hundred cycles, and the rows of a panel packed between
// them.
inline constexpr int64_t kStepDepth = 48, kPackStepDepth = 8;

// Cuts columns into panels of nearly equal width. An even number of them lets two threads share evenly.
template <class T> struct Panels {
  int64_t columns, vectors, count;

  explicit Panels(int64_t columns)
      : columns(columns), vectors(ceil_div(columns, kLanes<T>)),
        count(vectors <= kPanelVectors ? 1 : round_up(ceil_div(vectors, kPanelVectors), 2)) {}
  Range vector_range(Range panels) const {
    return {panels.begin * vectors / count, panels.end * vectors / count};
  }
  Range vector_range(int64_t panel) const { return vector_range(Range{panel, panel + 1}); }
  Range column_range(int64_t panel) const {
    const Range range = vector_range(panel);
    return {range.begin * kLanes<T>, std::min(columns, range.end * kLanes<T>)};
  }
};

// Element (i, k) of segment s is data[i * row + s * segment + k * step].
template <class T> struct Rows {
  const T *data;
  int64_t count, row, depth, step = 1, segments = 1, segment = 0;

  // How many steps a product takes with its traffic.
  int64_t steps() const { return ceil_div(count, kTileRows) * segments * ceil_div(depth, kStepDepth); }
};

// Copies some channels of b, as its columns, to a row of whole vectors for each of some pixels.
template <class T>
void pack_panel(const Maps<T> &b, int64_t n, Range columns, Range depth, T *panel, Traffic &traffic);

// Writes, or adds to, `columns` columns of c.
template <class T>
void multiply(const Rows<T> &a, const T *panel, int64_t columns, T *c, int64_t c_row, Traffic &traffic,
              bool add = false);

} // namespace adderops::ghost
