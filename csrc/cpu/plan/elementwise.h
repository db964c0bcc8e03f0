// activation((x + bias) * scale + shift + residual): a step of its own, and the epilogue of others.
#pragma once

#include "cpu/plan/steps.h"

namespace adderops::plan {

template <class T> struct Elementwise {
  const StepCall<T> &call; // gives the activation, the residual and the target
  const void *bias = call.weights.bias, *scale = call.weights.scale, *shift = call.weights.shift; // or null

  // Writes some channels of the target, for pixels that count through all its samples.
  void write(Pixels<T> x, Lanes lanes, Range pixels) const;
};

} // namespace adderops::plan
