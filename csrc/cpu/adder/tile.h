// One task's packed pixels. Packing holds all the geometry, so that a micro-kernel sees a matrix product.
//
// A tile's targets form one run of cells, in the order (row, image, column). The source is packed into planes
// of the same shape, and so for each tap, the pixels that a vector of targets reads are a vector of source
// cells at a fixed distance. With images inside rows, the rows above and below cost no wasted lanes.
#pragma once

#include <span>

#include "cell_map.h"
#include "cpu/simd.h"
#include "plan.h"

namespace adderops {

// One term of every target: where it lies in the packed source and in the weight.
struct Step {
  int64_t cell, weight;
};

// A register tile adds up at most this many terms before they join the total, which bounds rounding.
inline constexpr int64_t kMaxSteps = 256;

template <class Body> void in_pieces(std::span<const Step> steps, const Body &body) {
  const int64_t size = steps.size(),
                piece = size <= kMaxSteps ? size : ceil_div(size, ceil_div(size, kMaxSteps));
  for (int64_t first = 0; first < size; first += piece)
    body(steps.subspan(first, std::min(piece, size - first)));
}

// Part of one group's work: some of its source channels against a block of its target channels.
template <class T> struct Chunk {
  int64_t group;
  Range sources;  // within the group
  const T *cells; // the packed source
  std::span<const Step> steps;
  int64_t target; // where the block starts among the packed targets
};

template <class T> class Tile {
public:
  // Each thread keeps one, for its memory.
  static Tile &of_this_thread();

  // `weight_stride` is the distance in the weight between source channels. Returns false for an empty box.
  bool lay_out(const Plan &plan, Box box, const Planes &rows, const Planes &columns, const Image &source,
               const Image &target, int64_t weight_stride);

  // Packs the block's source a chunk at a time. For each bundle of groups it calls begin(target channels),
  // then body(Chunk) for every chunk of every group, then end(target channels).
  template <class Begin, class Body, class End>
  void sweep(const Plan &plan, const Block &block, const T *source, int64_t source_channels,
             int64_t target_channels, const Begin &begin, const Body &body, const End &end) {
    T *cells = source_cells_.get<T>(plan.bundle * plan.chunk * source_map.stride());
    for (int64_t first = block.groups.begin; first < block.groups.end; first += plan.bundle) {
      const int64_t groups = std::min(plan.bundle, block.groups.end - first);
      const Range targets{first * target_channels + block.channels.begin,
                          (first + groups - 1) * target_channels + block.channels.end};
      begin(targets);
      for (int64_t c = 0; c < source_channels; c += plan.chunk) {
        const int64_t count = std::min(plan.chunk, source_channels - c);
        source_map.pack(source + (first * source_channels + c) * channel_stride_, groups * count, cells);
        for (int64_t g = 0; g < groups; ++g)
          body(Chunk<T>{first + g,
                        {c, c + count},
                        cells + g * count * source_map.stride(),
                        std::span(steps_).first(count * taps),
                        g * target_channels});
      }
      end(targets);
    }
  }

  CellMap<T> source_map, target_map;
  int64_t vectors, source_vectors; // of one packed channel
  int64_t taps;
  Scratch scratch[2]; // for the pass's own use

private:
  Scratch source_cells_;
  std::vector<Step> steps_; // of a chunk, channel by channel
  int64_t channel_stride_;
};

} // namespace adderops
