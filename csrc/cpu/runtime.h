// Threads, scratch memory and errors, for every CPU kernel.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <new>
#include <vector>

#include <sys/mman.h>

#include "adderops.h"

namespace adderops {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
  bool operator==(const Range &) const = default;
};

// Part `index` of [0, size), cut as evenly as multiples of `unit` allow.
inline Range part(int64_t size, int64_t parts, int64_t index, int64_t unit = 1) {
  const int64_t units = ceil_div(size, unit), each = units / parts, extra = units % parts;
  const int64_t begin = index * each + std::min(index, extra);
  return {std::min(size, begin * unit), std::min(size, (begin + each + (index < extra)) * unit)};
}

// Uninitialised memory aligned to a cache line. Kept thread_local, it spares each call the page faults of a
// fresh allocation; kernels size their requests to the caches, so it stays small.
class Scratch {
public:
  // Keeps the contents only if asked for the same size again.
  template <class T> T *get(int64_t count) {
    const size_t bytes = count * sizeof(T);
#ifdef __SANITIZE_ADDRESS__
    if (bytes != capacity_)
      data_.reset(); // an exact fit, so that overruns show
#endif
    if (bytes > capacity_ || !data_) {
      data_.reset();
      data_.reset(new (kAlignment) std::byte[bytes]);
      capacity_ = bytes;
    }
    return reinterpret_cast<T *>(data_.get());
  }

  size_t bytes() const { return capacity_; }

private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(std::byte *data) const { operator delete[](data, kAlignment); }
  };
  std::unique_ptr<std::byte[], Free> data_;
  size_t capacity_ = 0;
};

// A large result is often fresh memory, whose first touch in 4 KB pages takes longer than the arithmetic.
inline void prefer_huge_pages(void *result, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t skip = -uintptr_t(result) % kHugePage;
  if (bytes >= 2 * kHugePage) // only a hint, so a refusal does not matter
    madvise(static_cast<char *>(result) + skip, (bytes - skip) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

// Runs body(task) for every task in [0, tasks) on up to `threads` threads. Each starts on its own run of
// tasks, as torch's operators would, so that it tends to find their data in its own cache. Then it helps the
// others, which evens out cores of different speeds, so a result must not depend on who computes it.
template <class Body>
void parallel_tasks(const adderops_runtime &runtime, int64_t threads, int64_t tasks, const Body &body) {
  threads = std::min({threads, runtime.threads, tasks});
  if (threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task)
      body(task);
    return;
  }
  struct alignas(64) Run {
    std::atomic<int64_t> taken{0};
  };
  struct Shared {
    const Body &body;
    const int64_t threads, tasks;
    std::vector<Run> runs = std::vector<Run>(threads);
    std::atomic_flag failed{};
    std::exception_ptr error{};
  } shared{body, threads, tasks};
  const auto worker = [](int64_t own, int64_t, void *context) {
    Shared &shared = *static_cast<Shared *>(context);
    try {
      for (int64_t i = 0; i < shared.threads; ++i) {
        const int64_t run = (own + i) % shared.threads;
        const Range range = part(shared.tasks, shared.threads, run);
        for (int64_t task; (task = range.begin + shared.runs[run].taken++) < range.end;)
          shared.body(task);
      }
    } catch (...) {
      if (!shared.failed.test_and_set())
        shared.error = std::current_exception();
    }
  };
  runtime.parallel_for(0, threads, 1, worker, &shared);
  if (shared.error)
    std::rethrow_exception(shared.error);
  if (shared.runs[0].taken == 0)
    throw std::bad_alloc(); // no worker started
}

// The body of an entry point: calls run(T{}) with the scalar type of `dtype`, and lets no exception out.
template <class Run> const char *dispatch(int64_t dtype, const Run &run) noexcept {
  try {
    if (dtype == ADDEROPS_FLOAT32)
      run(float{});
    else if (dtype == ADDEROPS_FLOAT64)
      run(double{});
    else
      return "the CPU kernels take float32 and float64";
    return nullptr;
  } catch (const std::exception &) {
    return "out of memory"; // allocation is all that throws
  }
}

} // namespace adderops
