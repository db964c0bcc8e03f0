// Ordinary convolutions and Ghost modules, and the choice of their kernels.
#include "cpu/ghost/module.h"
#include "cpu/ghost/output.h"
#include "cpu/plan/product.h"
#include "cpu/plan/windows.h"

namespace adderops::plan {
namespace {

enum class Method {
  kProduct,
  kCheap,     // the Ghost operator's depthwise kernels
  kDepthwise, // of any window
};

Method choose(const adderops_plan_step &step) {
  if (step.groups == 1 || step.weight.sizes[1] > 1)
    return Method::kProduct;
  const auto fits = [&](int axis) {
    const int64_t size = step.kernel[axis];
    return size % 2 && size <= ghost::kMaxKernel && step.padding[axis] == size / 2 &&
           step.padding[2 + axis] == size / 2 && step.dilation[axis] == 1;
  };
  // The Ghost operator adds its residual after the activation.
  const bool in_order = step.other < 0 || step.activation == ADDEROPS_IDENTITY;
  // It also crosses the maps once for each vector of channels, which few terms on parts of lines do not
  // repay.
  const bool sparse = kVectorBytes < ghost::kLine && step.stride[0] == 2 &&
                      step.kernel[0] * step.kernel[1] <= 9 && step.weight.sizes[0] == step.groups &&
                      step.groups >= 6 * kLanes<float>;
  if (!sparse && fits(0) && fits(1) && step.stride[0] == step.stride[1] && step.stride[0] <= 2 && in_order)
    return Method::kCheap;
  return step.weight.sizes[0] == step.groups ? Method::kDepthwise : Method::kProduct;
}

// The Ghost operator of a Ghost step or a depthwise one. Packing needs no maps.
template <class T>
ghost::Cheap<T> cheap_of(const adderops_plan_step &step, void *packed, const Value<T> &source = {},
                         const Value<T> &target = {}) {
  const bool module = step.kind == ADDEROPS_PLAN_GHOST;
  const Value<T> &input = module ? target : source;
  const int64_t *kernel = module ? step.cheap_kernel : step.kernel;
  return {{.input = {target.batch, module ? step.weight.sizes[0] : step.groups, input.height, input.width},
           .output = {target.batch, target.channels, target.height, target.width},
           .multiplier = module ? step.multiplier : step.weight.sizes[0] / step.groups,
           .kernel = {kernel[0], kernel[1]},
           .stride = module ? 1 : step.stride[0],
           .keep = module,
           .activation = step.activation,
           .channels_last = !target.is_planar(),
           .dtype = 0,
           .batch_statistics = {},
           .eps = {},
           .tracking = {}},
          static_cast<T *>(packed)};
}

template <class T>
void pack_cheap(const ghost::Cheap<T> &cheap, const void *first_bias, const void *weight, const void *bias) {
  cheap.pack_weights(static_cast<const T *>(weight));
  cheap.pack_norm(0, {nullptr, first_bias, nullptr, nullptr});
  cheap.pack_norm(1, {nullptr, bias, nullptr, nullptr});
}

// The packed weights are a row of whole vectors for each tap.
template <class T> void depthwise(const StepCall<T> &call) {
  Buffer buffer;
  const Value<T> source = call.source.with_channel_lanes(buffer), &target = call.target;
  const int64_t pitch = round_up(source.channels, kLanes<T>), width = target.width;
  copy(call.source, source, call.runtime);
  share_out(call.runtime, target.batch, target.height,
            width * pitch * call.step.kernel[0] * call.step.kernel[1], [&](int64_t n, Range rows) {
              Buffer row_buffer;
              T *const row = row_buffer.get<T>(width * pitch);
              for (int64_t h = rows.begin; h < rows.end; ++h) {
                reduce_windows(
                    call.step, source, n, h, width, row, pitch, T(0),
                    [weights = call.packed(), pitch](Vec<T> total, Vec<T> x, int64_t tap, int64_t channel)
                        ADDEROPS_INLINED { return total + x * load(weights + tap * pitch + channel); },
                    [](Vec<T> total, const Taps &, const Taps &) ADDEROPS_INLINED { return total; });
                const int64_t first = (n * target.height + h) * width;
                each_block<T>(target.channels, {first, first + width}, [&](Lanes lanes, Range pixels) {
                  Elementwise<T>{call}.write(
                      {row + (pixels.begin - first) * pitch + lanes.first, pitch, lanes.count}, lanes,
                      pixels);
                });
              }
            });
}

} // namespace

template <class T>
int64_t Steps<T>::pack_conv(const adderops_plan_step &step, const adderops_plan_weights &weights,
                            const adderops_runtime &runtime) {
  T *const packed = static_cast<T *>(weights.packed);
  const Method method = choose(step);
  if (method == Method::kProduct)
    return pack_panels(step, group_panels<T>(step), weights.weight, packed, runtime) * sizeof(T);
  if (method == Method::kCheap) {
    const ghost::Cheap<T> cheap = cheap_of<T>(step, packed);
    if (packed)
      pack_cheap(cheap, nullptr, weights.weight, weights.bias);
    return cheap.packed_size() * sizeof(T);
  }
  const int64_t taps = step.kernel[0] * step.kernel[1];
  if (ghost::Traffic idle; packed)
    ghost::pack_panel<T>({weights.weight, 0, taps, 1}, 0, {0, step.groups}, {0, taps}, packed, idle);
  return taps * round_up(step.groups, kLanes<T>) * sizeof(T);
}

template <class T> void Steps<T>::conv(const StepCall<T> &call) {
  switch (choose(call.step)) {
  case Method::kProduct:
    return sum_products(call.packed(), Elementwise<T>{call});
  case Method::kCheap:
    return write_output(cheap_of(call.step, call.weights.packed, call.source, call.target), call.source,
                        call.other, call.target, call.runtime);
  case Method::kDepthwise:
    return depthwise(call);
  }
}

// The convolution's panels follow the Ghost operator's parameters.
template <class T>
int64_t Steps<T>::pack_ghost(const adderops_plan_step &step, const adderops_plan_weights &weights,
                             const adderops_runtime &runtime) {
  T *const packed = static_cast<T *>(weights.packed);
  const ghost::Cheap<T> cheap = cheap_of<T>(step, packed);
  if (packed)
    pack_cheap(cheap, weights.bias, weights.cheap_weight, weights.cheap_bias);
  T *const panels = packed ? packed + cheap.packed_size() : nullptr;
  return (cheap.packed_size() +
          pack_panels(step, Panels<T>(step.weight.sizes[0]), weights.weight, panels, runtime)) *
         sizeof(T);
}

template <class T> void Steps<T>::ghost(const StepCall<T> &call) {
  const adderops_plan_step &step = call.step;
  const Value<T> &source = call.source;
  const ghost::Cheap<T> cheap = cheap_of(step, call.weights.packed, source, call.target);
  const ghost::Convolution<T> conv{.channels = source.channels,
                                   .height = source.height,
                                   .width = source.width,
                                   .kernel = {step.kernel[0], step.kernel[1]},
                                   .stride = step.stride[0],
                                   .panels = Panels<T>(step.weight.sizes[0]),
                                   .weights = {},
                                   .packed = call.packed() + cheap.packed_size()};
  run_module(conv, cheap, source, call.other, call.target, call.runtime);
}

ADDEROPS_PLAN_PACK(pack_conv);
ADDEROPS_PLAN_PACK(pack_ghost);
ADDEROPS_PLAN_RUN(conv);
ADDEROPS_PLAN_RUN(ghost);

} // namespace adderops::plan
