// The passes of the Ghost operator that take each value by itself: all of its primary form, which is a norm
// and an activation, and the first norm's share of the other forms.
#pragma once

#include "adderops.h"

namespace adderops::ghost {

template <class T> struct FirstNorm {
  const adderops_ghost &ghost;
  const adderops_ghost_tensors &tensors;
  const adderops_runtime &runtime;

  // Fills the mean and the variance.
  void measure() const;
  void forward() const;
  void backward() const;
  // Writes the input's gradient as `partial` less the bracket of affine.h. They may be the same memory.
  void subtract_bracket(const T *partial) const;
};

} // namespace adderops::ghost
