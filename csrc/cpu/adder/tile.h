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
  explicit Tile(Lookahead &ahead) : source_map(ahead), target_map(ahead) {}
  // Tiles of one shape differ only in their origins, so the rest is kept if `like` is the box before and
  // has this one's shape. Returns whether the rest changed.
  bool lay_out(const Box &box, const Box *like, const Stencil &stencil, const Planes &rows,
               const Planes &columns, bool fused);

  // Reads or writes the tensors in place where they look just as the packed tile would.
  void avoid_copies(const Stencil &stencil, int64_t images, bool of_source, bool of_target);

  int64_t source_origin, target_origin; // the offsets that the maps count from

  CellMap<T> source_map, target_map; // the latter holds one phase after another
  int64_t vectors;                   // of one phase
  int64_t source_cells;              // that the targets read
  int64_t source_vectors;            // of one channel
  int64_t cells, pitch, width; // of one phase: all, from line to line, and those of a line that are not halo
  std::vector<Step> taps;      // the steps of one source channel
  struct Phase {
    Range taps;
    int64_t columns; // see Chunk
  };
  std::vector<Phase> phases;
};

} // namespace adderops
