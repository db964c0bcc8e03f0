// The C entry points of adder convolution, and the choice of what a vector's lanes stand for.
#include <vector>

#include "epilogue.h"
#include "row_pairs.h"

namespace adderops {
namespace {

// Calls pass(one of the Lanes types, call).
template <class T, class Pass> void with_lanes(const Call<T> &call, const Pass &pass) {
  if (RowPairs<T>::suits(call.conv))
    pass(RowPairs<T>{}, call);
  else if (NarrowGroups<T>::suits(call.conv))
    pass(NarrowGroups<T>{}, call);
  else if (WindowLanes<T>::suits(call.conv))
    pass(WindowLanes<T>{}, call);
  else
    pass(PixelLanes<T>{}, call);
}

// The body of an entry point. `result` is the layout of the tensor that it writes.
template <class Pass>
const char *run(const adderops_conv &params, const adderops_conv_tensors &tensors,
                const adderops_runtime &runtime, const adderops_layout &result, const Pass &pass) {
  return dispatch(params.dtype, [&]<class T>(T) {
    prefer_huge_pages(tensors.result, Image(result).elements(result.sizes[0]) * sizeof(T));
    const Conv conv(params);
    const Call<T> call{conv,
                       runtime,
                       static_cast<const T *>(tensors.input),
                       static_cast<const T *>(tensors.weight),
                       static_cast<const T *>(tensors.operand),
                       static_cast<T *>(tensors.result),
                       params.sign != 0};
    with_lanes(call, pass);
  });
}

} // namespace

template <class T> void adder_forward(const Call<T> &call) {
  with_lanes(call, [](auto lanes, auto &call) { lanes.forward(call); });
}

template void adder_forward(const Call<float> &);
template void adder_forward(const Call<double> &);

} // namespace adderops

using adderops::Call, adderops::Epilogue, adderops::run;

const char *adderops_adder_conv_forward(const adderops_conv *params, const adderops_conv_tensors *tensors,
                                        const adderops_runtime *runtime) {
  return run(*params, *tensors, *runtime, params->output,
             [](auto lanes, auto &call) { lanes.forward(call); });
}

const char *adderops_adder_conv_input_grad(const adderops_conv *params, const adderops_conv_tensors *tensors,
                                           const adderops_runtime *runtime) {
  return run(*params, *tensors, *runtime, params->input,
             [](auto lanes, auto &call) { lanes.input_grad(call); });
}

const char *adderops_adder_conv_weight_grad(const adderops_conv *params, const adderops_conv_tensors *tensors,
                                            const adderops_runtime *runtime) {
  return run(*params, *tensors, *runtime, params->weight,
             [](auto lanes, auto &call) { lanes.weight_grad(call); });
}

const char *adderops_adder_conv_distance(const adderops_conv *params, const adderops_conv_tensors *tensors,
                                         const adderops_runtime *runtime) {
  return run(*params, *tensors, *runtime, params->output, []<class T>(auto lanes, Call<T> call) {
    const std::vector<T> scale(call.conv.output.channels, -1), shift(scale.size());
    const Epilogue<T> negate{scale.data(), shift.data(), nullptr, ADDEROPS_IDENTITY};
    call.direct = true, call.epilogue = &negate;
    lanes.forward(call);
  });
}

const char *adderops_fused_adder_conv_forward(const adderops_conv *params,
                                              const adderops_fused_conv_tensors *tensors,
                                              const adderops_runtime *runtime) {
  return run(*params, tensors->conv, *runtime, params->output, [&]<class T>(auto lanes, Call<T> call) {
    const auto [scale, shift, residual] = tensors->epilogue;
    const Epilogue<T> epilogue{static_cast<const T *>(scale), static_cast<const T *>(shift),
                               static_cast<const T *>(residual), params->activation};
    call.epilogue = &epilogue;
    lanes.forward(call);
  });
}
