// Scratch memory that a thread borrows for a scope from a pool of its own.
#pragma once

#include <utility>

#include "cpu/runtime.h"

namespace adderops::ghost {

class Buffer {
public:
  Buffer() = default;
  Buffer(const Buffer &) = delete;
  ~Buffer() {
    if (pool_ && pool_->count < kKeptBuffers && pool_->bytes + scratch_.bytes() <= kKeptBytes) {
      pool_->bytes += scratch_.bytes();
      pool_->free[pool_->count++] = std::move(scratch_);
    }
  }

  // Uninitialised, and aligned to a cache line.
  template <class T> T *get(int64_t count) {
    if (!pool_) {
      thread_local Pool pool;
      pool_ = &pool;
      if (pool.count)
        scratch_ = std::move(pool.free[--pool.count]), pool.bytes -= scratch_.bytes();
    }
    const size_t before = scratch_.bytes();
    T *data = scratch_.get<T>(count);
    if (scratch_.bytes() > before)
      prefer_huge_pages(data, scratch_.bytes());
    return data;
  }

private:
  // More than any pass holds at a time.
  static constexpr int kKeptBuffers = 16;
  // The most that a thread keeps between calls: room for GhostNet's maps at 720p.
  static constexpr size_t kKeptBytes = 96 << 20;

  struct Pool {
    Scratch free[kKeptBuffers];
    int count = 0;
    size_t bytes = 0;
  };
  Pool *pool_ = nullptr;
  Scratch scratch_;
};

} // namespace adderops::ghost
