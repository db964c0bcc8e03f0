#pragma once

#include "cpu/simd.h"

namespace adderops {

// Covers [0, count) with blocks of the given descending sizes, the last of which is 1, by calling
// body(Int<size>, first index). Register tiles need their sizes at compile time.
template <int Size, int... Smaller, class Body>
ADDEROPS_INLINE void in_blocks(int64_t count, const Body &body, int64_t first = 0) {
  for (; count - first >= Size; first += Size)
    body(Int<Size>{}, first);
  if constexpr (sizeof...(Smaller) > 0)
    in_blocks<Smaller...>(count, body, first);
}

// The same, but never ends on a block of 1 after a larger one, since that would share no loads.
template <int Size, int... Smaller, class Body>
ADDEROPS_INLINE void in_even_blocks(int64_t count, const Body &body, int64_t first = 0) {
  for (; count - first >= Size && (Size <= 2 || count - first != Size + 1); first += Size)
    body(Int<Size>{}, first);
  if constexpr (sizeof...(Smaller) > 0)
    in_even_blocks<Smaller...>(count, body, first);
}

// Calls body(Int<0>) to body(Int<Count - 1>). Unlike an unrolled loop, it lets arrays become registers in
// time.
template <int Count, class Body> ADDEROPS_INLINE void unrolled(const Body &body) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      ADDEROPS_INLINED { (body(Int<I>{}), ...); }(std::make_integer_sequence<int, Count>{});
}

} // namespace adderops
