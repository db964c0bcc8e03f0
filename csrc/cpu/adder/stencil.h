// Which source pixels each target pixel reads, in the one form that all three passes share.
//
// The forward pass and the weight gradient have the output as target and the input as source. The input
// gradient has them the other way round, and splits its target into phases: the pixels `stride` apart, which
// all use the same taps.
#pragma once

#include <vector>

#include "conv.h"

namespace adderops {

struct Box {
  Range images, rows, columns;
};

// Along one axis, target i of a phase is pixel `first + i * target_step`. Each of its taps reads source pixel
// `i * source_step + offset`, or zero outside the source.
struct Axis {
  struct Tap {
    int64_t offset, weight; // `weight` is an offset into the filter
  };
  struct Phase {
    int64_t first, targets;
    std::vector<Tap> taps;
  };
  std::vector<Phase> phases; // those that have both pixels and taps
  int64_t targets;           // of the longest phase
  int64_t target_step, sources, source_step;

  // Targets of one phase, and those of its taps that they all read inside the source.
  struct Stretch {
    const Phase *phase;
    Range targets;
    std::vector<Tap> taps;
  };
  // Cuts every phase wherever a tap enters or leaves the padding.
  std::vector<Stretch> stretches() const;

  int64_t target(const Phase &phase, int64_t i) const { return phase.first + i * target_step; }

  // From the first to the last source pixel that some targets read, padding included.
  Range reach(Range of) const;

  // Which of `count` targets from `first` on read inside the source at `offset`, counted from `first`.
  Range inside(int64_t offset, int64_t first, int64_t count) const {
    const int64_t base = first * source_step + offset;
    const auto before = [&](int64_t pixel) {
      return pixel <= base ? 0 : std::min(count, ceil_div(pixel - base, source_step));
    };
    return {before(0), before(sources)};
  }
};

struct Stencil {
  const Axis rows, columns;
  const Image &source, &target;

  static Stencil of_output(const Conv &conv);
  static Stencil of_input(const Conv &conv);

  // The pixels that a box of targets reads, and those that it covers in all phases.
  Box source_box(const Box &targets) const;
  Box target_box(const Box &targets) const;

  // Between channels, in the weight.
  struct Strides {
    int64_t source, target;
  };
  Strides weight_strides(const Conv &conv) const {
    return &target == &conv.input ? Strides{conv.window, conv.weight.channel_stride}
                                  : Strides{conv.weight.channel_stride, conv.window};
  }

  bool empty() const { return rows.phases.empty() || columns.phases.empty(); }
};

// Zeroes the input gradient if some of its pixels belong to no phase.
template <class T> void clear_if_uncovered(const Call<T> &call, const Stencil &stencil) {
  const Conv &conv = call.conv;
  if (std::ssize(stencil.rows.phases) == std::min(conv.stride[0], conv.input.size[0]) &&
      std::ssize(stencil.columns.phases) == std::min(conv.stride[1], conv.input.size[1]))
    return;
  constexpr int64_t kElementsPerTask = 1 << 16;
  const int64_t size = conv.input.elements(conv.batch), tasks = ceil_div(size, kElementsPerTask);
  parallel_tasks(call.runtime, tasks, tasks, [&](int64_t task) {
    const Range range = part(size, tasks, task);
    std::fill_n(call.result + range.begin, range.size(), T(0));
  });
}

} // namespace adderops
