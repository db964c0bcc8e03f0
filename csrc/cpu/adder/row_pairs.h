#pragma once

#include "conv.h"

namespace adderops {

// A vector's lanes are neighbouring elements of a window that is read in place: for batched distances, and
// linear layers with few rows or filters.
template <class T> struct RowPairs {
  static bool suits(const Conv &);
  static void forward(const Call<T> &), input_grad(const Call<T> &), weight_grad(const Call<T> &);
};

} // namespace adderops
