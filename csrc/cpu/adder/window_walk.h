// Tiles of targets whose windows are read from a channels-last source as it lies, with no transposition. Only
// a tile that reaches into the padding is copied.
#pragma once

#include <span>

#include "lookahead.h"
#include "plan.h"

namespace adderops {

struct Pixel {
  int64_t source, target; // offsets, the former of the window's first pixel
};

template <class T> class WindowWalk {
public:
  // Kept by a thread between calls.
  struct Workspace {
    Scratch copy, pixels;
    Lookahead ahead;
  };

  class Tile {
  public:
    Tile(const WindowWalk &walk, int64_t index, Workspace &work);

    // A whole vector can be loaded from every element of a window.
    const T *source() const { return source_; }
    // From a window's first pixel to a tap's.
    int64_t offset(const Axis::Tap &row, const Axis::Tap &column) const {
      return (row.offset - walk_.first_tap_[0]) * strides_[1] +
             (column.offset - walk_.first_tap_[1]) * strides_[2];
    }
    // Valid until the next call. Their targets count from the start of the tensor.
    std::span<const Pixel> pixels(const Axis::Phase &rows, const Axis::Phase &columns) const;
    // Queues the source and these targets of the next tile, over `work` units for each pixel of this one.
    void look_ahead(std::initializer_list<const T *> targets, int64_t work) const;

  private:
    void copy_with_padding(Range rows, Range columns);

    const WindowWalk &walk_;
    const int64_t index_;
    const Box box_;
    Workspace &work_;
    const T *source_;
    int64_t strides_[3]; // between images, rows and columns
  };

  // Cuts at least `tiles` tiles if that leaves each enough pixels.
  WindowWalk(const Conv &conv, const Stencil &stencil, const T *source, int64_t tiles);

  int64_t tiles() const { return grid_.tiles(); }
  // The cycles of copying, for each target pixel. Infinite if the source does not suit.
  double copy_cycles() const;

private:
  const Conv &conv_;
  const Stencil &stencil_;
  const T *const source_;
  const int64_t first_tap_[2];
  Grid grid_;
};

} // namespace adderops
