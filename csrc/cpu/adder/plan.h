// Cuts a pass into tasks: tiles of target pixels times blocks of target channels.
#pragma once

#include "planes.h"

namespace adderops {

struct Box {
  Range images, rows, columns;
};

struct Block {
  Range groups, channels; // `channels` counts within each group
};

struct Workload {
  const Axis &rows, &columns;
  int64_t images, groups, source_channels, target_channels; // channels of one group
  int64_t element_size, threads;
  double term_cycles;             // for a vector of terms
  int64_t max_slices = INT64_MAX; // how many tasks may share one block's pixels
};

class Plan {
public:
  explicit Plan(const Workload &work);

  int64_t tiles() const { return parts_[0] * parts_[1] * parts_[2]; }
  int64_t blocks() const { return group_parts_ * channel_parts_; }
  Box box(int64_t tile) const;
  Block block(int64_t index) const;

  bool share_rows, share_columns; // see Planes
  int64_t threads;
  int64_t chunk;  // source channels of one group that are packed at a time
  int64_t bundle; // groups that are packed at a time; more than one only if they fit whole

private:
  void cut_pixels(const Workload &work, const Planes &columns, int64_t cells);
  double cut_channels(const Workload &work, const Planes &rows, const Planes &columns);

  int64_t sizes_[3], parts_[3]; // images, rows, columns
  int64_t groups_, group_parts_, channels_, channel_parts_, lanes_;
};

} // namespace adderops
