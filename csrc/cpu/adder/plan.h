// Cuts a pass into tiles of target pixels and blocks of target channels.
#pragma once

#include <cmath>

#include "planes.h"

namespace adderops {

// Images, rows and columns of targets, each cut into parts.
struct Grid {
  int64_t sizes[3], parts[3];

  int64_t tiles() const { return parts[0] * parts[1] * parts[2]; }
  // Columns are cut at multiples of `unit`.
  Box box(int64_t tile, int64_t unit = 1) const {
    return {part(sizes[0], parts[0], tile / (parts[1] * parts[2])),
            part(sizes[1], parts[1], tile / parts[2] % parts[1]),
            part(sizes[2], parts[2], tile % parts[2], unit)};
  }
};

struct Block {
  Range groups, channels; // `channels` counts within each group
};

// In cycles, where a multiply-add of two vectors takes 0.5.
struct TermCost {
  double vector;            // of terms
  double weight = 0.6;      // each weight, in each tile
  int64_t max_cells = 2176; // of a tile: two 32 x 32 images with their halo
};

struct Workload {
  const Stencil &stencil;
  int64_t images, groups;
  int64_t element_size, threads;
  TermCost cost;
  int64_t target_buffers; // tensors that are packed as the targets are
  int64_t max_slices;
  bool far; // whether the activations may have left the last-level cache
};

// A slice's weight gradient takes an addition for each tile, and similar ones all round the same way.
inline constexpr int64_t kMaxSliceTiles = 256;

// How far ahead of the arithmetic memory is fetched.
enum class Prefetch { kNothing, kChunks, kTiles };

// A task is one block over one slice of the tiles.
class Plan {
public:
  explicit Plan(const Workload &work);

  int64_t tiles() const { return grid_.tiles(); }
  int64_t blocks() const { return group_parts_ * channel_parts_; }
  Box box(int64_t tile) const { return grid_.box(tile, lanes_); }
  Block block(int64_t index) const;

  int64_t source_channels, target_channels; // of one group
  double cycles = INFINITY;                 // the estimate
  int64_t threads, slices = 1;
  bool source_in_place, target_in_place; // for the tiles that allow it
  Prefetch prefetch = Prefetch::kNothing;
  bool share_rows = false, share_columns = false; // see Planes
  int64_t chunk = 1;                              // source channels of one group that are packed at a time
  int64_t bundle = 1; // groups that are packed at a time; more than one only if they fit whole

private:
  void cut_pixels(const Planes &rows, const Planes &columns, int64_t cells);
  double cut_channels(const Workload &work, const Planes &rows, const Planes &columns);
  double fetch(const Workload &work, double source_bytes, double target_bytes);

  Grid grid_;
  int64_t groups_, lanes_, group_parts_ = 1, channel_parts_ = 1;
};

} // namespace adderops
