// Matrix products for dense convolutions on channels-last maps: c = a b, a panel of b's columns at a time.
// A tile of rows by up to a panel's vectors stays in registers, and a is read where it lies.
#pragma once

#include "cpu/ghost/memory.h"

namespace adderops::ghost {

// The sums, a row of the panel and one broadcast fill the registers. GhostNet's maps are multiples of 7 wide.
inline constexpr int kPanelVectors = kRegisters == 32 ? 3 : 2, kTileRows = kRegisters == 32 ? 7 : 6;

// A tile's multiply-adds between prefetches: a few hundred cycles.
inline constexpr int64_t kStepDepth = 48;

// Cuts columns into panels of nearly equal width. An even number of them lets two threads share evenly.
template <class T> struct Panels {
  int64_t columns, vectors, count;

  explicit Panels(int64_t columns)
      : columns(columns), vectors(ceil_div(columns, kLanes<T>)),
        count(vectors <= kPanelVectors ? 1 : round_up(ceil_div(vectors, kPanelVectors), 2)) {}
  Range vector_range(int64_t panel) const { return {panel * vectors / count, (panel + 1) * vectors / count}; }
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

// Copies b[k * depth_stride + j * column_stride] to rows of whole vectors. One of the strides is 1.
template <class T>
void pack_panel(const T *b, int64_t depth, int64_t depth_stride, int64_t columns, int64_t column_stride,
                T *panel);

// Writes, or adds to, `columns` columns of c.
template <class T>
void multiply(const Rows<T> &a, const T *panel, int64_t columns, T *c, int64_t c_row, Traffic &traffic,
              bool add = false);

} // namespace adderops::ghost
