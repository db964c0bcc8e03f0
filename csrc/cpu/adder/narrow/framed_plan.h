// How channel lanes cut up a layer.
//
// A block is up to one vector of neighbouring target channels, and a job is one block of one box of targets.
// Where a block is narrower than a vector, the vector has several slots, each with a box of its own. A round
// gives each slot a box, and a unit is one round of one slab of blocks.
//
// The source channels that a block reads come as planes. Within a plane, every `ring` neighbouring lanes hold
// as many sources of one group, and the targets take turns at them by rotating. Depthwise layers have one
// plane and nothing to rotate.
#pragma once

#include "cpu/adder/stencil.h"

namespace adderops::narrow {

struct FramedPlan {
  FramedPlan(const Conv &conv, const Stencil &stencil, int64_t lanes, int64_t threads);

  // Whether some box of the layer has frames of a reasonable size.
  static bool fits(const Conv &conv);

  const Stencil &stencil;
  int64_t group_sources, group_targets; // channels
  int64_t ring, planes;
  int64_t width, slots, blocks; // `width` is a block's channels
  int64_t slab, slabs;          // `slab` is a slab's blocks
  int64_t sizes[3], extents[3]; // images, rows and columns of targets: in all, and in a full box
  int64_t parts[3], rounds;

  int64_t units() const { return slabs * rounds; }
  Range blocks_of(int64_t index) const { return part(blocks, slabs, index); }
  Range channels_of(Range of) const {
    return {of.begin * width, std::min(stencil.target.channels, of.end * width)};
  }

  // Each slot walks its own run of boxes, so that it reads memory in order. Empty past the last box.
  Box box(int64_t round, int64_t slot) const;

  // The source channel, within its group, that a plane holds in the lane of a target channel.
  int64_t source_of(int64_t plane, int64_t lane) const { return plane * ring + (lane & (ring - 1)); }
  // Whose sum a lane holds after some turns.
  int64_t rotated(int64_t lane, int64_t turns) const {
    return (lane & -ring) + ((lane + turns) & (ring - 1));
  }

private:
  void choose_width(const Conv &conv, int64_t lanes);
  void choose_box(const Conv &conv, int64_t lanes);
  void choose_slab(int64_t threads);
};

} // namespace adderops::narrow
