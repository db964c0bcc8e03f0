// The kernel and the number of splits for a gather, from instruction counts. Nothing here has been timed.
#pragma once

#include "parts.cuh"
#include "tiled.cuh"

namespace adderops {

using Wide = Tile<128, 64, 1>;
using Sliced = Tile<64, 64, 2>; // few pixels and many channels, as on 7×7 maps
using Narrow32 = Tile<128, 32, 1>;
using Narrow16 = Tile<256, 16, 1>;

// Instructions that a thread issues in a stage, and outside the stages, as the sm_90 disassembly has them.
template <class T> constexpr int64_t kStageCost = 1100 + 30 * T::kMovedPixels + 4 * T::kMovedWeights;
constexpr int64_t kFixedCost = 900;
// In the same unit, a cycle: a launch of 2 µs, the parts of one wave of blocks through the L2 cache, and one
// more part for a thread to wait for.
constexpr int64_t kLaunchCost = 4000, kPartsCost = 3000, kSplitCost = 50;
constexpr int kSchedulers = 4; // of a multiprocessor, each of which one warp of a tile keeps busy

class GatherPlan {
public:
  GatherPlan(const Gather &g, int64_t multiprocessors) : g_(g), multiprocessors_(multiprocessors) {}

  bool is_tiled() const {
    // The narrowest tile works on 16 × 4 channels at a time. A direct term costs about four tiled ones where
    // samples share its weight, and twelve where they do not.
    const int64_t used = lesser<int64_t>(g_.result_channels, 16) * lesser<int64_t>(g_.source_channels, 4);
    // A direct thread waits for each term's loads, so idle schedulers are better spent on a padded tile.
    const bool few_and_long = g_.source_channels >= 2 * kDepth && waves<Narrow16>(1) == 1;
    return fits_tiled(g_) && (used * (g_.batch >= kSharingBatch ? 4 : 12) > 16 * 4 || few_and_long);
  }

  // Returns body(tile).
  template <class Body> auto with_tile(Body body) const {
    if (padded_cost<Narrow16>() < std::min(padded_cost<Narrow32>(), padded_cost<Wide>()))
      return body(Narrow16{});
    if (padded_cost<Narrow32>() < padded_cost<Wide>())
      return body(Narrow32{});
    return cost<Sliced>(1) < cost<Wide>(1) ? body(Sliced{}) : body(Wide{});
  }

  // The cheapest of no split, and of as many as fill one, two or three waves. None of them is empty.
  template <class T> int64_t splits() const {
    int64_t best = 1;
    for (int count = 1; count <= 3; ++count) {
      const int64_t most = std::clamp<int64_t>(count * wave<T>() / tiles<T>(g_), 1, kMaxSplits);
      const int64_t splits = ceil_div(g_.source_channels, split_channels<T>(g_, most));
      if (cost<T>(splits) < cost<T>(best))
        best = splits;
    }
    return best;
  }

  int64_t splits() const {
    return is_tiled() ? with_tile([&](auto tile) { return splits<decltype(tile)>(); }) : 1;
  }

  // From this batch on, a direct thread takes several samples.
  static constexpr int64_t kSharingBatch = 4;

private:
  // Blocks that give every scheduler a warp.
  template <class T> int64_t wave() const { return multiprocessors_ * kSchedulers * kWarp / T::kThreads; }
  template <class T> int64_t waves(int64_t splits) const {
    return ceil_div(tiles<T>(g_) * splits, wave<T>());
  }

  template <class T> int64_t padded_cost() const {
    return ceil_div(g_.result_channels, T::kChannels) * T::kChannels * kStageCost<T>;
  }

  // The instructions that the busiest scheduler issues.
  template <class T> int64_t cost(int64_t splits) const {
    const int64_t steps = split_channels<T>(g_, splits) / (kDepth * T::kSlices);
    const int64_t stages = ceil_div(g_.taps * steps, g_.rows.phases.value * g_.columns.phases.value);
    const int64_t adding = kLaunchCost + kPartsCost * waves<T>(splits) + kSplitCost * splits;
    return waves<T>(splits) * (stages * kStageCost<T> + kFixedCost) + (splits > 1 ? adding : 0);
  }

  const Gather &g_;
  const int64_t multiprocessors_;
};

} // namespace adderops
