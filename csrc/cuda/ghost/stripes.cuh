// How the passes without a window divide the maps.
//
// A block owns a set of channels. The pixels are cut into stripes of one patch for each thread, which the
// blocks of a set take in turn. So all blocks move through the maps together, and a pass that runs the other
// way than the one before it starts with what the L2 cache still holds.
#pragma once

#include <algorithm>

#include "../divisor.cuh"
#include "patch.cuh"

namespace adderops::ghost {

// One large block on each multiprocessor leaves the next kernel few parts to add up.
constexpr int kStripeThreads = 512;

struct Striping {
  static constexpr int kMaxSteps = 256; // bounds the length of a thread's float32 sums

  Striping(const adderops_ghost &ghost, int64_t blocks_at_once)
      : channels(ghost.input[1]), batch(ghost.input[0]), pixels(ghost.input[2] * ghost.input[3]),
        channels_last(ghost.channels_last), patches(ceil_div(pixels, kEdge)) {
    // Whole pixels where they are short, and otherwise about a cache line of each.
    const int64_t all_quads = ceil_div(channels, kEdge);
    sets = !channels_last ? all_quads : all_quads <= kMaxQuads ? 1 : ceil_div(all_quads, kLineQuads);
    quads = int(ceil_div(all_quads, sets.value)), rows = kStripeThreads / quads;
    stripes = ceil_div(channels_last ? ceil_div(batch * pixels, kEdge) : batch * patches.value, rows);
    parts = std::clamp(blocks_at_once / sets.value, ceil_div(stripes, kMaxSteps), stripes);
  }

  __host__ __device__ int64_t blocks() const { return sets.value * parts; }

  // Channels-last, a patch's pixels lie `rows` apart, so that each of a warp's accesses is contiguous.
  Maps maps(const void *data, int64_t dtype) const {
    Maps maps(data, {batch, channels, 1, pixels}, dtype, channels_last);
    maps.between *= channels_last ? rows : 1;
    return maps;
  }

  int64_t channels, batch, pixels;
  bool channels_last;
  Divisor patches; // in a contiguous map
  Divisor sets;
  int quads, rows; // a thread's index: its channels, and its patch in the stripe
  int64_t stripes, parts;
};

// A thread's place in those passes.
struct Stripes : Share {
  ADDEROPS_INLINE Stripes(const Striping &striping, int64_t block)
      : Share(striping.sets.peel(block), striping.quads, striping.channels), t(striping),
        row(threadIdx.x / striping.quads) {
    part = block, quad = threadIdx.x - row * t.quads;
  }

  struct Site {
    int64_t sample, pixel;
    int columns; // 0 outside the maps
  };

  ADDEROPS_INLINE Site site(int64_t stripe) const {
    const bool exists = row < t.rows && uint64_t(stripe) < uint64_t(t.stripes);
    if (t.channels_last) {
      const int64_t pixel = stripe * kEdge * t.rows + row;
      const int left = exists ? int(lesser<int64_t>(t.batch * t.pixels - pixel, kEdge * t.rows)) : 0;
      return {0, pixel, (left > 0) + (left > t.rows) + (left > 2 * t.rows) + (left > 3 * t.rows)};
    }
    int64_t sample = exists ? stripe * t.rows + row : 0;
    const int64_t pixel = t.patches.peel(sample) * kEdge;
    return {sample, pixel, exists && sample < t.batch ? int(lesser<int64_t>(kEdge, t.pixels - pixel)) : 0};
  }

  ADDEROPS_INLINE Address at(const Maps &maps, const Site &site) const {
    return maps.data + channel() * maps.channel + site.sample * maps.sample + site.pixel * maps.column;
  }
  ADDEROPS_INLINE Extent extent(const Site &site) const { return {site.columns, own_channels()}; }

  const Striping &t;
  const int row;
};

} // namespace adderops::ghost
