// Shares out the tiles of one pass of the Ghost operator, and keeps their memory moving.
#pragma once

#include "cpu/ghost/cheap.h"

namespace adderops::ghost {

template <class T> struct Pass {
  Maps<T> read[2], written;
  int64_t loops; // about how many times a tile steps through each of its rows
};

// A slice is a run of bands. Sums over the batch are kept for each slice and added in order, so they do not
// depend on which thread took which.
template <class T> class Tiling {
  // A band's input and output stay in L2, beside the next band's, while its blocks take their turns.
  static constexpr int64_t kBandBytes = 256 << 10;
  // Fewer rows would mostly recompute their neighbours'.
  static constexpr int64_t kLeastRows = 9;
  // About 10 microseconds of work, several times the cost of waking a thread.
  static constexpr int64_t kThreadBytes = 128 << 10;
  // So that a slow core holds up the others little.
  static constexpr int64_t kSlicesPerThread = 4;

public:
  // Over the rows of maps of this size. With a `depth`, the input is first convolved from that many channels.
  Tiling(const Cheap<T> &cheap, const int64_t (&sizes)[4], const adderops_runtime &runtime, int64_t depth = 0)
      : cheap_(cheap), runtime_(runtime), batch_(sizes[0]), height_(sizes[2]), width_(sizes[3]) {
    const auto bytes = [](const int64_t (&size)[4]) {
      return size[1] * size[2] * size[3] * int64_t(sizeof(T));
    };
    const int64_t sample_bytes =
        (depth ? bytes({1, depth, height_, width_}) : bytes(cheap.input)) + bytes(cheap.output);
    // Moving a vector takes about as long as eight multiply-adds.
    const int64_t work = sample_bytes + bytes(cheap.input) * depth / 8;
    const int64_t staged = cheap.channels_last ? 0 : cheap.input[2] * cheap.input[3] * kVectorBytes;
    threads_ = std::clamp<int64_t>(batch_ * work / kThreadBytes, 1, runtime.threads);
    const int64_t wanted = std::max(ceil_div(sample_bytes + staged, kBandBytes), ceil_div(threads_, batch_));
    bands_ = std::clamp<int64_t>(height_ / kLeastRows, 1, wanted);
    slices_ = std::min(batch_ * bands_, threads_ == 1 ? 1 : threads_ * kSlicesPerThread);
    groups_ = std::min(cheap.blocks(), ceil_div(threads_, slices_));
  }

  int64_t slices() const { return slices_; }

  // Calls body(tile, slice, written, workspace) for every tile. `written` may stand in for the pass's.
  template <class Body> void run(const Pass<T> &pass, const Body &body) const {
    const int64_t written_bytes = batch_ * pass.written.sample * sizeof(T);
    prefer_huge_pages(pass.written.data, written_bytes);
    parallel_tasks(runtime_, threads_, slices_ * groups_, [&](int64_t task) {
      const Range bands = part(batch_ * bands_, slices_, task / groups_);
      const Range blocks = part(cheap_.blocks(), groups_, task % groups_);
      const bool streams = written_bytes >= kStreamBytes && groups_ == 1 && bands.size() > 1;
      Workspace<T> space(cheap_);
      Traffic &traffic = space.traffic;
      traffic.active = groups_ == 1 && bands.size() > 1;
      for (int64_t band = bands.begin; band < bands.end; ++band) {
        const Range rows = part(height_, bands_, band % bands_);
        const int64_t steps =
            pass.loops * rows.size() * blocks.size() * ceil_div(width_, Traffic::kStepPixels);
        traffic.in.clear();
        for (const Maps<T> &maps : {pass.read[0], pass.read[1], streams ? Maps<T>{} : pass.written})
          if (maps.data && band + 1 < bands.end)
            traffic.in.add(runs(maps, band + 1));
        traffic.in.spread_over(steps);
        const Maps<T> written = streams ? stand_in(pass.written, rows, band % 2) : pass.written;
        for (int64_t block = blocks.begin; block < blocks.end; ++block)
          body(Tile{band / bands_, block, rows, block == blocks.begin}, task / groups_, written, space);
        if (streams)
          traffic.out.start(written.data, runs(pass.written, band), steps);
      }
      traffic.out.finish();
    });
  }

private:
  Runs runs(const Maps<T> &maps, int64_t band) const {
    const Range rows = part(height_, bands_, band % bands_);
    const int64_t run = maps.channel == 1 || bands_ == 1 ? maps.sample : maps.channel; // with all its rows
    const int64_t begin = run * rows.begin / height_, end = run * rows.end / height_, element = sizeof(T);
    return {reinterpret_cast<char *>(maps.at(band / bands_, 0, 0) + begin), (end - begin) * element,
            maps.sample / run, run * element};
  }

  // One band of the maps, in one of two buffers that take turns.
  Maps<T> stand_in(const Maps<T> &maps, Range rows, int turn) const {
    thread_local Scratch buffers[2];
    T *data = buffers[turn].get<T>(maps.sample / height_ * rows.size());
    return {data, 0, maps.channel == 1 ? 1 : rows.size() * width_, maps.pixel,
            -rows.begin * width_ * maps.pixel};
  }

  const Cheap<T> &cheap_;
  const adderops_runtime &runtime_;
  int64_t batch_, height_, width_, threads_, bands_, slices_, groups_;
};

} // namespace adderops::ghost
