// The C entry points of adder convolution, and the choice of what a vector's lanes stand for.
#include "epilogue.h"

namespace adderops {
namespace {

template <class Pass>
const char *run(const adderops_conv &params, const adderops_conv_tensors &tensors,
                const adderops_runtime &runtime, const adderops_layout &result, Pass pass,
                const adderops_epilogue *fused = nullptr) {
  return dispatch(params.dtype, [&]<class T>(T) {
    const Conv conv(params);
    prefer_huge_pages(tensors.result, Image(result).elements(result.sizes[0]) * sizeof(T));
    Epilogue<T> epilogue{};
    if (fused)
      epilogue = {static_cast<const T *>(fused->scale), static_cast<const T *>(fused->shift),
                  static_cast<const T *>(fused->residual), params.activation};
    const Call<T> call{conv,
                       runtime,
                       static_cast<const T *>(tensors.input),
                       static_cast<const T *>(tensors.weight),
                       static_cast<const T *>(tensors.operand),
                       static_cast<T *>(tensors.result),
                       params.sign != 0,
                       params.direct != 0,
                       fused ? &epilogue : nullptr};
    if (ChannelLanes<T>::suits(conv))
      pass(ChannelLanes<T>{}, call);
    else if (RowLanes<T>::suits(conv))
      pass(RowLanes<T>{}, call);
    else if (WindowLanes<T>::suits(conv))
      pass(WindowLanes<T>{}, call);
    else
      pass(PixelLanes<T>{}, call);
  });
}

} // namespace
} // namespace adderops

const char *adderops_adder_conv_forward(const adderops_conv *params, const adderops_conv_tensors *tensors,
                                        const adderops_runtime *runtime) {
  return adderops::run(*params, *tensors, *runtime, params->output,
                       [](auto lanes, auto &call) { lanes.forward(call); });
}

const char *adderops_adder_conv_input_grad(const adderops_conv *params, const adderops_conv_tensors *tensors,
                                           const adderops_runtime *runtime) {
  return adderops::run(*params, *tensors, *runtime, params->input,
                       [](auto lanes, auto &call) { lanes.input_grad(call); });
}

const char *adderops_adder_conv_weight_grad(const adderops_conv *params, const adderops_conv_tensors *tensors,
                                            const adderops_runtime *runtime) {
  return adderops::run(*params, *tensors, *runtime, params->weight,
                       [](auto lanes, auto &call) { lanes.weight_grad(call); });
}

const char *adderops_fused_adder_conv_forward(const adderops_conv *params,
                                              const adderops_fused_conv_tensors *tensors,
                                              const adderops_runtime *runtime) {
  return adderops::run(
      *params, tensors->conv, *runtime, params->output, [](auto lanes, auto &call) { lanes.forward(call); },
      &tensors->epilogue);
}
