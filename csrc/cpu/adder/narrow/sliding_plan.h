// How sliding windows cut up a layer with a square filter, and where their loads and stores go.
//
// A walk takes a strip of targets along one axis, a line of the source at a time. A block is the channels
// that it works on: a vector of them, or one or two planes. A unit is a slab of blocks in one band of one
// image.
#pragma once

#include "methods.h"

namespace adderops::narrow::sliding {

inline constexpr int L = kLanes<float>;
inline constexpr bool kPairs = kVectorBytes == 64; // whether two planes can share a vector

inline uint32_t lanes_between(int64_t begin, int64_t end) {
  const auto below = [](int64_t lane) { return (1u << std::clamp<int64_t>(lane, 0, L)) - 1; };
  return below(end) & ~below(begin);
}

// Those of the source, under a strip of two rows of targets.
constexpr int rows_read(int kernel, int stride, bool up) { return up ? (kernel + 1) / 2 : stride + kernel; }

struct Access {
  int32_t offset; // from the start of a line
  uint32_t lanes;
};

// Small maps put two planes in one vector, and then the accesses come in pairs, one for each half.
struct Strip {
  Access sources[7], targets[2];
  int32_t first_tap; // of RepeatedColumns' first lane
};

// Targets along a walk that share their lines: all of them, or with dilation those that are that far apart.
struct Leg {
  int64_t start;        // the first target's offset, in elements
  int64_t line;         // the first step's line, in bytes
  int64_t oldest, span; // from `start` to the first step's oldest target and to the end, in bytes
};

// Of one vector of a plane: the lanes whose row of taps, and whose column of taps, lies inside the plane.
struct PlaneLanes {
  uint16_t rows[5], columns[5];
  bool inside; // whether all rows do in all lanes
};

struct Plan {
  Plan(const Call<float> &call, Direction direction);

  // Whether the layer has a plan, whatever its filter's size.
  static bool suits(const Conv &conv, Direction direction);

  // Channels-last layers with enough channels have those in the lanes, and their strips are pairs of rows.
  static bool walks_rows(const Conv &conv);
  // Contiguous planes of moderate size are walked whole, without strips, if the layer keeps their size.
  static bool walks_planes(const Conv &conv);
  // Other strips are columns. Those of a strided layer come from two planes if that fills many more lanes.
  static bool pairs_planes(const Conv &conv);

  const Conv &conv;
  const Image &source, &target;
  const int64_t kernel = conv.weight.size[0], stride = conv.stride[0];
  // The input gradient is `up` with stride 2. With stride 1 it is the forward pass with the filter `turned`
  // round.
  const bool up, turned;
  const bool by_rows = walks_rows(conv), flat = walks_planes(conv);
  const bool mixed = !by_rows && source.channels_last(); // a strip of columns holds all their channels
  const bool paired = !by_rows && !up && stride == 2 && pairs_planes(conv);
  const int64_t taps = up && !by_rows ? (kernel + 1) / 2 : kernel; // across a walk
  // A group's channels. A block takes one walk for each source.
  const int64_t turns = source.channels / conv.groups, group_targets = target.channels / conv.groups;
  const int64_t width = by_rows ? L : mixed ? conv.groups : 1 + paired; // a block's channels
  const int64_t blocks = ceil_div(target.channels, width), threads;
  const bool prefetches;
  int64_t bands = 1, slabs = 1;

  std::vector<Strip> strips;
  std::vector<PlaneLanes> plane_lanes; // with a last entry of no lanes
  std::vector<Leg> legs;
  std::vector<size_t> band_legs{0}; // where each band's legs start; with `by_rows` all share the first's

  int64_t padding(int axis) const {
    return turned ? (kernel - 1) * conv.dilation[axis] - conv.padding[axis] : conv.padding[axis];
  }
  Range blocks_of(int64_t slab) const { return part(blocks, slabs, slab); }
  // Its strips if `by_rows`, and else its rows of targets.
  Range band(int64_t index) const {
    return part(by_rows ? std::ssize(strips) : target.size[0], bands, index);
  }

private:
  void list_rows(), list_columns(), list_plane(), list_legs();
  void choose_units();
};

} // namespace adderops::narrow::sliding
