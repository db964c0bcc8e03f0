// The loops that the three passes share: over tasks, tiles, groups, chunks of source channels and phases.
// They pack, prefetch and unpack, and hand the arithmetic one Chunk at a time.
#pragma once

#include <functional>

#include "chunk.h"

namespace adderops {

template <class T> struct Pass {
  const Call<T> &call;
  const Stencil &stencil;
  const T *source;
  const T *operand; // a tensor to pack as the targets are, or null
  T *result;        // a tensor to unpack the targets into, or null
  TermCost cost;
  int64_t max_slices = INT64_MAX; // tasks that may share a block's tiles
};

template <class T> class Sweep {
public:
  explicit Sweep(const Pass<T> &pass);

  double cycles() const { return plan_.cycles; }
  int64_t slices() const { return plan_.slices; }
  void run(const std::function<void(const Chunk<T> &)> &arithmetic) const;

private:
  class Task;

  const Pass<T> pass_;
  const Plan plan_;
  const Planes rows_, columns_;
};

} // namespace adderops
