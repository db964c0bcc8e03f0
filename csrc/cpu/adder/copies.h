// Partial sums of the weight gradient. Each slice of the pixels has its own copy, and the copies are added in
// a fixed order.
#pragma once

#include "conv.h"

namespace adderops {

// Elements in all copies of dw together. A larger weight is split by channels alone.
inline constexpr int64_t kCopyElements = 1 << 20;

template <class T> class Copies {
public:
  static int64_t most(const Conv &conv) { return 1 + kCopyElements / (conv.output.channels * conv.window); }

  Copies(const Call<T> &call, int64_t count) : call_(call), spare_((count - 1) * size_) {
    thread_local Scratch memory;
    copies_ = memory.get<T>(spare_);
  }

  T *of(int64_t slice) const { return slice ? copies_ + (slice - 1) * size_ : call_.result; }

  void add_up() const {
    const int64_t tasks = ceil_div(spare_, kCopyElements / 16);
    parallel_tasks(call_.runtime, tasks, tasks, [&](int64_t task) {
      const Range range = part(size_, tasks, task, kLanes<T>);
      for (int64_t copy = 0; copy < spare_; copy += size_)
        for (int64_t i = range.begin; i < range.end; ++i)
          call_.result[i] += copies_[copy + i];
    });
  }

private:
  const Call<T> &call_;
  const int64_t size_ = call_.conv.output.channels * call_.conv.window, spare_;
  T *copies_;
};

} // namespace adderops
