// The tasks of depthwise and narrow-group layers. Channels are cut into slabs and pixels into rounds, and a
// task takes a run of (slab, round) units. It then packs each slab's weights, and starts its sums, only once.
#pragma once

#include <functional>
#include <span>

#include "methods.h"

namespace adderops::narrow {

// Similar terms all round the same way, so a sum takes about this many additions before it joins a larger
// one.
inline constexpr int64_t kMaxAdditions = 256;

struct Unit {
  int64_t slab, round;
  bool first, last; // of its slab within the task, and of the task
};

class SlabTasks {
public:
  SlabTasks(int64_t slabs, int64_t rounds, int64_t threads)
      : slabs_(slabs), rounds_(rounds), threads_(threads),
        tasks_(std::clamp(threads == 1 ? 1 : 2 * threads, ceil_div(slabs * rounds, kMaxUnits),
                          slabs * rounds)) {}

  Unit after(const Unit &unit) const {
    const bool wraps = unit.round + 1 == rounds_;
    return {unit.slab + wraps, wraps ? 0 : unit.round + 1, wraps, false};
  }

  // Each task calls start(), and then what that returned with (Unit, the slab's sums) for each of its units.
  // With `size` sums to a slab, finish(slab, totals) follows for every slab. A unit adds to each sum about
  // `additions` times.
  template <class T, class Start, class Finish>
  void run(const adderops_runtime &runtime, int64_t size, int64_t additions, const Start &start,
           const Finish &finish) const {
    // Tasks take units in order, so a task's number plus a slab's names their sums.
    Scratch memory;
    T *const sums = size ? memory.get<T>((tasks_ + slabs_ - 1) * size) : nullptr;
    parallel_tasks(runtime, threads_, tasks_, [&](int64_t task) {
      const Range units = units_of(task);
      auto worker = start();
      Unit unit{units.begin / rounds_, units.begin % rounds_, true, false};
      std::vector<T> earlier; // what has been moved out of the slab's sums
      for (int64_t left = units.size(), added = 0; left > 0; unit = after(unit)) {
        T *const own = sums + (task + unit.slab) * size;
        if (unit.first)
          std::fill_n(own, size, T(0)), added = 0;
        unit.last = --left == 0;
        worker(unit, own);
        if (unit.last || unit.round + 1 == rounds_) {
          std::ranges::transform(earlier, std::span(own, size), own, std::plus{});
          earlier.clear();
        } else if ((added += additions) >= kMaxAdditions) {
          earlier.resize(size), added = 0;
          for (int64_t i = 0; i < size; ++i)
            earlier[i] += std::exchange(own[i], T(0));
        }
      }
    });
    if (size == 0)
      return;
    constexpr int64_t kSumsPerThread = 8192;
    parallel_tasks(runtime, slabs_ * size / kSumsPerThread, slabs_, [&](int64_t slab) {
      const int64_t first = task_of(slab * rounds_), count = task_of((slab + 1) * rounds_ - 1) - first + 1;
      T *const totals = sums + (first + slab) * size;
      for (int64_t at = 0; at < size && count > 1; at += kLanes<T>) {
        double total[kLanes<T>] = {};
        for (int64_t task = 0; task < count; ++task)
          for (int lane = 0; lane < kLanes<T>; ++lane)
            total[lane] += totals[task * size + at + lane];
        std::copy_n(total, kLanes<T>, totals + at);
      }
      finish(slab, totals);
    });
  }

private:
  // A task's sums are not kept in double, so this bounds their rounding.
  static constexpr int64_t kMaxUnits = 128;

  Range units_of(int64_t task) const { return part(slabs_ * rounds_, tasks_, task); }
  int64_t task_of(int64_t unit) const {
    const int64_t each = slabs_ * rounds_ / tasks_, longer = slabs_ * rounds_ % tasks_;
    return unit < longer * (each + 1) ? unit / (each + 1) : (unit - longer) / each;
  }

  const int64_t slabs_, rounds_, threads_, tasks_;
};

} // namespace adderops::narrow
