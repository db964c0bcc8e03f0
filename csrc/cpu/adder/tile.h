// The packed form of a box of pixels. It holds all the geometry, so that a micro-kernel sees a matrix
// product.
//
// A phase's targets form one run of cells, in the order (row, image, column). The source is packed into
// planes of the same shape, and so for each tap, the pixels that a vector of targets reads are a vector of
// source cells at a fixed distance. With images inside rows, the rows above and below cost no wasted lanes.
#pragma once

#include <span>

#include "cell_map.h"
#include "plan.h"

namespace adderops {

// One term of every target: where it lies in the packed source and in the weight.
struct Step {
  int64_t cell, weight;
};

template <class T> struct Tile {
  void lay_out(const Box &box, const Stencil &stencil, const Planes &rows, const Planes &columns);

  CellMap<T> source_map, target_map; // the latter holds one phase after another
  int64_t vectors;                   // of one phase
  int64_t source_vectors;            // of one channel
  std::vector<Step> taps;            // the steps of one source channel
  std::vector<Range> phases;         // each one's part of `taps`
};

} // namespace adderops
