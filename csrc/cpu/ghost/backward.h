// What the passes of the Ghost operator's gradient share.
#pragma once

#include "cpu/ghost/cheap.h"

namespace adderops::ghost {

// Calls term(sums, w) for the columns of a row, and returns the total.
template <class T, class Term>
ADDEROPS_INLINE NormSums<T> sum_row(int64_t width, Traffic &traffic, const Term &term) {
  NormSums<T> total;
  each_stretch(width, [&](Range columns) ADDEROPS_INLINED {
    NormSums<T> sums;
    traffic.each(columns, [&](int64_t w) ADDEROPS_INLINED { term(sums, w); });
    total.add(sums);
  });
  return total;
}

// Writes the gradients of a norm's parameters, from each slice's sums for each of its vectors of channels.
template <class T>
void write_norm_grad(const Cheap<T> &cheap, const adderops_ghost_tensors &tensors, int which,
                     const std::vector<NormSums<T>> &sums) {
  const int64_t filters = which ? cheap.multiplier : 1, each = cheap.blocks() * filters;
  for (int64_t index = 0; index < each; ++index) {
    NormSums<T> sum;
    for (size_t slice = index; slice < sums.size(); slice += each)
      sum.add(sums[slice]);
    const Lanes lanes = which ? cheap.cheap(index / filters, index % filters) : cheap.primary(index);
    const Vec<T> inverse = inverse_deviation(tensors.norm[which], cheap.eps[which], reading<T>(lanes));
    write_lanes<T>(sum.along * inverse, lanes, tensors.norm_grad[which].weight);
    write_lanes<T>(sum.total, lanes, tensors.norm_grad[which].bias);
  }
}

// The middle pass, once the second norm has its gradients.
template <class T>
void propagate(const Cheap<T> &cheap, const adderops_ghost_tensors &tensors, const Maps<T> &result,
               const adderops_runtime &runtime);

} // namespace adderops::ghost
