// The kinds of step. Each takes values of any layout and dtype.
#pragma once

#include "cpu/plan/value.h"

namespace adderops::plan {

// A step, on some samples.
template <class T> struct StepCall {
  const adderops_plan_step &step;
  const adderops_plan_weights &weights;
  Value<T> source, other, target;
  const adderops_runtime &runtime;

  const T *packed() const { return static_cast<const T *>(weights.packed); }
};

// The geometry of a step with a window, between maps of these layouts.
inline adderops_conv conv_params(const adderops_plan_step &step, const adderops_layout &input,
                                 const adderops_layout &output) {
  return {.input = input,
          .weight = step.weight,
          .output = output,
          .stride = {step.stride[0], step.stride[1]},
          .padding = {step.padding[0], step.padding[1]},
          .dilation = {step.dilation[0], step.dilation[1]},
          .groups = step.groups,
          .dtype = 0,
          .sign = 0,
          .activation = step.activation};
}

template <class T> struct Steps {
  // Returns the bytes of `weights.packed`, and fills it unless it is null.
  using Pack = int64_t(const adderops_plan_step &, const adderops_plan_weights &, const adderops_runtime &);
  using Run = void(const StepCall<T> &);

  static Pack pack_conv, pack_adder, pack_quantized, pack_ghost;
  static Run conv, adder, quantized, ghost, elementwise, gate, pool, resize, flatten;
};

// Instantiates one of those functions for both precisions.
#define ADDEROPS_PLAN_PACK(name)                                                                             \
  template int64_t Steps<float>::name(const adderops_plan_step &, const adderops_plan_weights &,             \
                                      const adderops_runtime &);                                             \
  template int64_t Steps<double>::name(const adderops_plan_step &, const adderops_plan_weights &,            \
                                       const adderops_runtime &)
#define ADDEROPS_PLAN_RUN(name)                                                                              \
  template void Steps<float>::name(const StepCall<float> &);                                                 \
  template void Steps<double>::name(const StepCall<double> &)

} // namespace adderops::plan
