// The sum of the source values that each target reads in a chunk. It is the same for all rows.
#pragma once

#include "chunk.h"

namespace adderops {

template <class T> struct WindowSums {
  const T *sums;     // in the chunk's scratch memory
  bool non_negative; // whether all those values are known to be
};

template <class T> WindowSums<T> sum_windows(const Chunk<T> &chunk);

} // namespace adderops
