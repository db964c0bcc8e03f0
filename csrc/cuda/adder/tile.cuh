// The shape of a tile, its shared memory, and which thread touches what.
#pragma once

#include "terms.cuh"

namespace adderops {

// A thread holds 8 pixels × 8 channels: 128 arithmetic instructions for every four 16-byte shared loads.
constexpr int kThreadTile = 8;
// Source channels in a stage: one 32-byte sector of a channels-last pixel.
constexpr int kDepth = 8;

// A block computes Pixels × Channels results. Its slices are sets of threads that take turns at the source
// channels, each with a whole tile of sums, so that a small result still occupies every multiprocessor.
template <int Pixels, int Channels, int Slices> struct Tile {
  static constexpr int kPixels = Pixels, kChannels = Channels, kSlices = Slices;
  static constexpr int kPixelLanes = Pixels / kThreadTile, kChannelLanes = Channels / kThreadTile;
  static constexpr int kSliceThreads = kPixelLanes * kChannelLanes, kThreads = kSliceThreads * Slices;

  // To and from global memory, thread t moves pixels t, t + kSliceThreads, ... and these many weights a
  // stage.
  static constexpr int kMovedPixels = Pixels / kSliceThreads;
  static constexpr int kMovedWeights = kDepth * Channels / kSliceThreads;

  // It computes pixels pixel_lane + i · kPixelLanes, and quads of channels channel_lane + j · kChannelLanes.
  // Lanes pair up on the same pixels and alternate pairs on the same channels, which lets the hardware serve
  // a 16-byte load to half a warp at once.
  static ADDEROPS_INLINE int pixel_lane(unsigned thread) { return thread / 2 % kPixelLanes; }
  static ADDEROPS_INLINE int channel_lane(unsigned thread) {
    return thread % 2 + thread / (2 * kPixelLanes) * 2;
  }

  // No access has a bank conflict. Eight lanes fill the banks with 16-byte accesses. In `totals` they touch
  // consecutive pixels, or four in each of two adjacent quads, or all that `skew` sets apart of one or two
  // pixels. A warp stores 4 consecutive weights in each of 8 rows, an odd number of quads apart.
  static_assert(Pixels % 64 == 0 && Channels % 16 == 0 && kMovedPixels * kSliceThreads == Pixels);
  static constexpr int kWeightPitch = Channels + 4, kQuads = Channels / 4;
  static ADDEROPS_INLINE unsigned skew(unsigned quad) {
    return quad % 2 * 4 + quad / 2 % 4 * (kQuads < 8 ? 2 : 1);
  }
  struct Stage {
    float4 source[kDepth / 4][Pixels]; // a quad is 4 source channels
    alignas(16) float weights[kDepth * kWeightPitch];
  };
  struct Shared { // of one slice
    Stage stages[2];
    float4 totals[kQuads][Pixels + 8]; // a quad is 4 result channels
    int64_t offsets[Pixels];           // of each pixel in the result, in bytes. -1 beyond its end
    float source_sums[Pixels];

    ADDEROPS_INLINE float4 &total(unsigned quad, unsigned pixel) { return totals[quad][skew(quad) + pixel]; }
  };
};

} // namespace adderops
