// Which source pixels each target pixel reads, in the one form that all three passes share.
//
// The forward pass and the weight gradient have the output as target and the input as source. The input
// gradient has them the other way round, and splits its target by phase: the pixels `stride` apart, which
// all use the same taps.
#pragma once

#include <vector>

#include "conv.h"

namespace adderops {

// Along one axis, target i is pixel `target_first + i * target_step`, and its tap t reads source pixel
// `i * source_step + taps[t].offset`, or zero outside the source.
struct Axis {
  struct Tap {
    int64_t offset, weight; // `weight` is an offset into the filter
  };
  std::vector<Tap> taps; // by ascending offset
  int64_t targets, target_first, target_step;
  int64_t sources, source_step;

  // Which of `count` targets from `first` on read inside the source at `offset`, counted from `first`.
  Range inside(int64_t offset, int64_t first, int64_t count) const {
    const int64_t base = first * source_step + offset;
    const auto before = [&](int64_t pixel) {
      return pixel <= base ? 0 : std::min(count, ceil_div(pixel - base, source_step));
    };
    return {before(0), before(sources)};
  }
};

Axis output_axis(const Conv &conv, int axis);

// The phases that have both pixels and taps.
std::vector<Axis> input_phases(const Conv &conv, int axis);

// Zeroes the input gradient if some of its pixels belong to none of the phases.
template <class T>
void clear_if_uncovered(const Call<T> &call, const std::vector<Axis> &rows,
                        const std::vector<Axis> &columns) {
  const Conv &conv = call.conv;
  if (std::ssize(rows) == std::min(conv.stride[0], conv.input.size[0]) &&
      std::ssize(columns) == std::min(conv.stride[1], conv.input.size[1]))
    return;
  constexpr int64_t kElementsPerTask = 1 << 16;
  const int64_t size = conv.batch * conv.input.channels * conv.input.pixels();
  const int64_t tasks = ceil_div(size, kElementsPerTask);
  parallel_tasks(call.runtime, tasks, tasks, [&](int64_t task) {
    const Range range = part(size, tasks, task);
    std::fill_n(call.result + range.begin, range.size(), T(0));
  });
}

} // namespace adderops
