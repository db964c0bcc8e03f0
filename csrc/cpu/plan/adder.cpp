// Adder layers, float and quantized, and the choice of their kernels.
//
// A float layer is packed if its filters allow the expanded form (adder/filters.h) and fill the lanes. Then
//
//     (bias - sum |x - w|) * scale = (sum min(x, w) - sum x / 2 + (bias - sum w) / 2) * (2 * scale).
//
// Any other runs on the kernels of the eager operator, as do a few shapes that suit those better.
#include "cpu/adder/epilogue.h"
#include "cpu/adder/filters.h"
#include "cpu/plan/product.h"
#include "cpu/quantized/filters.h"
#include "cpu/quantized/forward.h"

namespace adderops::plan {
namespace {

// The sum of x over a window is a plain one, which would round too much over more channels or taps.
constexpr int64_t kMostChannels = 1 << 14, kMostTaps = 256;

// More pixels repay the planning and checking that the eager kernels do in each call.
constexpr int64_t kManyPixels = 1024;

// Where the parts of a packed float layer start. The panels come first.
struct PackedAdder {
  int64_t padded_terms, bias, scale, end;

  explicit PackedAdder(const adderops_plan_step &step) {
    const int64_t pitch = round_up(step.weight.sizes[0], kLanes<float>),
                  taps = step.kernel[0] * step.kernel[1];
    padded_terms = pitch * taps * step.weight.sizes[1], bias = padded_terms + pitch * taps;
    scale = bias + pitch, end = scale + pitch;
  }
};

template <class T> bool suits_eager_kernels(const StepCall<T> &call) {
  const Value<T> &source = call.source, &target = call.target;
  if (source.batch * source.pixels() <= 2 && call.step.kernel[0] * call.step.kernel[1] == 1)
    return true; // so few rows wait for the weights, and several filters stream faster than one panel
  if (target.is_planar() && source.pixel == 1 && call.step.stride[1] == 1 && target.pixels() > kManyPixels)
    return true; // panels would transpose both ways
  // A panel of one vector loads a value for every term, which pays only on rows that it need not transpose.
  const bool rows = call.step.kernel[0] == 1 && source.channels > 1 && !target.is_planar();
  return target.channels <= kLanes<T> && !rows && target.batch * target.pixels() > kManyPixels;
}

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

template <class T>
int64_t Steps<T>::pack_adder(const adderops_plan_step &step, const adderops_plan_weights &weights,
                             const adderops_runtime &runtime) {
  const auto [filters, channels, height, width] = step.weight.sizes;
  const int64_t pitch = round_up(filters, kLanes<T>);
  if (sizeof(T) > 4 || step.groups > 1 || 10 * filters < 7 * pitch || channels > kMostChannels ||
      height * width > kMostTaps)
    return 0;
  const T *const weight = static_cast<const T *>(weights.weight);
  const Conv conv(weight_params(step));
  const Filters<T> measured = measure_filters<T>({conv, runtime, nullptr, weight, nullptr, nullptr, false});
  if (!measured.expandable)
    return 0;
  const PackedAdder at(step);
  if (T *const packed = static_cast<T *>(weights.packed)) {
    pack_panels(step, group_panels<T>(step), weight, packed, runtime);
    std::fill(packed + at.padded_terms, packed + at.end, T(0));
    share_out(runtime, 1, filters, conv.window, [&, image = Image(step.weight)](int64_t, Range some) {
      for (int64_t k = some.begin; k < some.end; ++k) {
        packed[at.bias + k] = (static_cast<const T *>(weights.bias)[k] - measured.sums[k]) / 2;
        packed[at.scale + k] = 2 * static_cast<const T *>(weights.scale)[k];
        for (int64_t tap = 0; image.pixels() > 1 && tap < image.pixels(); ++tap) {
          const T *const w = weight + image.offset(k, tap / image.size[1], tap % image.size[1]);
          double sum = 0;
          for (int64_t c = 0; c < image.channels; ++c)
            sum += w[c * image.channel_stride] - std::abs(w[c * image.channel_stride]);
          packed[at.padded_terms + tap * pitch + k] = sum / 2;
        }
      }
    });
  }
  return at.end * sizeof(T);
}

template <class T> void Steps<T>::adder(const StepCall<T> &call) {
  const adderops_plan_weights &weights = call.weights;
  if constexpr (sizeof(T) == 4)
    if (const T *const packed = call.packed(); packed && !suits_eager_kernels(call)) {
      const PackedAdder at(call.step);
      return sum_minima(packed, packed + at.padded_terms, {call, packed + at.bias, packed + at.scale});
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
