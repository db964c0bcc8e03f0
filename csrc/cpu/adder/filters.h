// One pass over the weight: each filter's sum, and whether the expanded forms are accurate for it.
#pragma once

#include <vector>

#include "conv.h"

namespace adderops {

// The expanded forms, x + w - 2 min(x, w) and sum(g x) - w sum(g), round in proportion to |x| + |w| and not
// to |x - w|. But no window is close to two filters that are far apart: |w - v| <= |x - w| + |x - v|. So if
// neighbouring filters differ by about their own size, they lose under two bits on any input. A shared offset
// or a non-finite weight fails that test.
template <class T> struct Filters {
  bool expandable = false; // accurately, and at a gain
  std::vector<T> sums;
};

template <class T> Filters<T> measure_filters(const Call<T> &call);

} // namespace adderops
