// Adder layers, float and quantized, and the choice of their kernels.
//
// A float layer is packed if its filters allow the expanded form (adder/filters.h) and fill the lanes. Then
//
//     (bias - sum |x - w|) * scale = (sum min(x, w) - sum x / 2 + (bias - sum w) / 2) * (2 * scale).
//
// Any other runs on the kernels of the eager operator.
#include "cpu/adder/epilogue.h"
#include "cpu/adder/filters.h"
#include "cpu/plan/product.h"
#include "cpu/quantized/filters.h"
#include "cpu/quantized/forward.h"

namespace adderops::plan {
namespace {

// The sum of x over a window is a plain one, which would round too much over more channels or taps.
constexpr int64_t kMostChannels = 1 << 14, kMostTaps = 256;

// The geometry for packing, which looks only at the weight.
adderops_conv weight_params(const adderops_plan_step &step) {
  adderops_layout output{{1, step.weight.sizes[0], 2, 2}, {}};
  return conv_params(step, output, output);
}

// Calls body(params, input, residual, output) with dense maps of type T, as the eager kernels take them.
template <class T, class Body> void on_dense_maps(const StepCall<T> &call, const Body &body) {
  Buffer buffers[3];
  const bool planar = call.target.is_planar();
  const Value<T> source = call.source.as_dense(call.source.is_planar(), buffers[0]),
                 residual = call.other.as_dense(planar, buffers[1]),
                 target = call.target.as_dense(planar, buffers[2]);
  copy(call.source, source, call.runtime);
  copy(call.other, residual, call.runtime);
  body(conv_params(call.step, source.layout(), target.layout()), source.start(), residual.start(),
       target.start());
  copy(target, call.target, call.runtime);
}

} // namespace

// The packed bias and scale follow the panels.
template <class T>
int64_t Steps<T>::pack_adder(const adderops_plan_step &step, const adderops_plan_weights &weights,
                             const adderops_runtime &runtime) {
  const auto [filters, channels, height, width] = step.weight.sizes;
  const bool fills_lanes = 10 * filters >= 7 * round_up(filters, kLanes<T>);
  if (sizeof(T) > 4 || step.groups > 1 || !fills_lanes || channels > kMostChannels ||
      height * width > kMostTaps)
    return 0;
  const Conv conv(weight_params(step));
  const Filters<T> measured = measure_filters<T>(
      {conv, runtime, nullptr, static_cast<const T *>(weights.weight), nullptr, nullptr, false});
  if (!measured.expandable)
    return 0;
  T *const packed = static_cast<T *>(weights.packed);
  const int64_t size = pack_panels(step, group_panels<T>(step), weights.weight, packed, runtime);
  for (int64_t k = 0; packed && k < filters; ++k) {
    packed[size + k] = (static_cast<const T *>(weights.bias)[k] - measured.sums[k]) / 2;
    packed[size + filters + k] = 2 * static_cast<const T *>(weights.scale)[k];
  }
  return (size + 2 * filters) * sizeof(T);
}

template <class T> void Steps<T>::adder(const StepCall<T> &call) {
  const adderops_plan_weights &weights = call.weights;
  if constexpr (sizeof(T) == 4)
    if (weights.packed) {
      const T *const bias = call.packed() + pack_panels<T>(call.step, group_panels<T>(call.step), nullptr,
                                                           nullptr, call.runtime);
      return sum_minima(call.packed(), {call, bias, bias + call.target.channels});
    }
  on_dense_maps(call, [&](const adderops_conv &params, const T *input, const T *residual, T *output) {
    const Conv conv(params);
    const Epilogue<T> epilogue{static_cast<const T *>(weights.scale), static_cast<const T *>(weights.shift),
                               residual, params.activation};
    adder_forward<T>({.conv = conv,
                      .runtime = call.runtime,
                      .input = input,
                      .weight = static_cast<const T *>(weights.weight),
                      .operand = static_cast<const T *>(weights.bias),
                      .result = output,
                      .sign = false,
                      .epilogue = &epilogue});
  });
}

template <class T>
int64_t Steps<T>::pack_quantized(const adderops_plan_step &step, const adderops_plan_weights &weights,
                                 const adderops_runtime &runtime) {
  const quantized::Filters filters(weight_params(step));
  if (weights.packed)
    filters.pack(static_cast<const uint8_t *>(weights.weight), static_cast<uint8_t *>(weights.packed),
                 runtime);
  return filters.bytes();
}

template <class T> void Steps<T>::quantized(const StepCall<T> &call) {
  const auto floats = [](const void *vector) { return static_cast<const float *>(vector); };
  const adderops_plan_weights &weights = call.weights;
  const adderops_quantized_weights own{static_cast<const uint8_t *>(weights.packed), floats(weights.grid),
                                       floats(weights.bias), floats(weights.scale), floats(weights.shift)};
  on_dense_maps(call, [&](const adderops_conv &params, const T *input, const T *residual, T *output) {
    quantized::forward(params, {own, input, residual, output}, call.runtime);
  });
}

ADDEROPS_PLAN_PACK(pack_adder);
ADDEROPS_PLAN_PACK(pack_quantized);
ADDEROPS_PLAN_RUN(adder);
ADDEROPS_PLAN_RUN(quantized);

} // namespace adderops::plan
