// Elementwise steps and gates.
#include "cpu/plan/elementwise.h"

#include <array>

#include "cpu/activation.h"
#include "cpu/ghost/affine.h"

namespace adderops::plan {
namespace {

template <class T> struct Affine {
  Vec<T> bias, scale, shift;
};

// Finishes `count` vectors. An absent residual has no lanes.
template <class T>
void finish(const Pixels<T> x, const Affine<T> affine, const Pixels<T> residual, int64_t activation,
            const Pixels<T> to, int64_t count) {
  const auto run = [&](const auto activate) ADDEROPS_INLINED {
    const auto scaled = [&](Vec<T> value)
                            ADDEROPS_INLINED { return (value + affine.bias) * affine.scale + affine.shift; };
    if (std::min(x.count, to.count) < kLanes<T> || (residual.count && residual.count < kLanes<T>))
      for (int64_t i = 0; i < count; ++i)
        to.set(i, activate(scaled(x[i]) + residual[i]));
    else if (residual.count)
      for (int64_t i = 0; i < count; ++i)
        store(to.data + i * to.pitch,
              activate(scaled(load(x.data + i * x.pitch)) + load(residual.data + i * residual.pitch)));
    else
      for (int64_t i = 0; i < count; ++i)
        store(to.data + i * to.pitch, activate(scaled(load(x.data + i * x.pitch))));
  };
  if (activation < ADDEROPS_SIGMOID)
    return with_activation<T>(activation, run);
  run([function = Gated<T>{activation == ADDEROPS_HARDSIGMOID}](Vec<T> value)
          ADDEROPS_INLINED { return function.gate(value); });
}

// Whether all its values are dense maps of type T, with one size and layout.
template <class T> bool are_alike(const StepCall<T> &call) {
  const auto alike = [&target = call.target](const Value<T> &maps) {
    return !maps.data || (!maps.narrow() && !maps.is_slice && maps.is_planar() == target.is_planar() &&
                          maps.height == target.height && maps.width == target.width);
  };
  return alike(call.source) && alike(call.other) && alike(call.target);
}

// Adjacent values that all take the same `affine`, counted from the start of one channel of one sample.
template <class T>
void finish_run(const StepCall<T> &call, const Affine<T> &affine, int64_t n, int64_t channel, Range run) {
  const int64_t whole = run.size() / kLanes<T>, rest = run.size() % kLanes<T>;
  for (const auto &[first, vectors, lanes] :
       {std::array<int64_t, 3>{0, whole, kLanes<T>}, {whole, rest > 0, rest}}) {
    const auto of = [&, first = first, lanes = lanes](const Value<T> &maps) {
      return maps.data ? Pixels<T>{maps.at(n, channel, 0) + run.begin + first * kLanes<T>, kLanes<T>, lanes}
                       : Pixels<T>{call.target.start(), 0, 0};
    };
    finish(of(call.source), affine, of(call.other), call.step.activation, of(call.target), vectors);
  }
}

} // namespace

template <class T> void Elementwise<T>::write(Pixels<T> x, Lanes lanes, Range pixels) const {
  const auto read = ghost::reading<T>(lanes);
  const Affine<T> affine{read(bias, 0), read(scale, 1), read(shift, 0)};
  // Channels-last samples follow each other as their pixels do, so they need no splitting.
  const int64_t size = call.target.is_planar() || call.other.is_planar() ? call.target.pixels() : pixels.end;
  while (pixels.size() > 0) {
    const int64_t n = pixels.begin < size ? 0 : pixels.begin / size;
    const Range own{pixels.begin - n * size, std::min(size, pixels.end - n * size)};
    const Strip<T> residual(call.other, n, lanes, own, 1),
        target(call.target, n, lanes, own, 1, Access::kWrite);
    finish(x, affine, residual.row(own.begin), call.step.activation, target.row(own.begin), own.size());
    if ((pixels.begin += own.size()) < pixels.end)
      x.data += own.size() * x.pitch;
  }
}

template <class T> void Steps<T>::elementwise(const StepCall<T> &call) {
  const Value<T> &source = call.source, &target = call.target;
  const bool in_order = are_alike(call);
  const auto entry = [](const void *vector, int64_t channel, T otherwise) {
    return splat(vector ? static_cast<const T *>(vector)[channel] : otherwise);
  };
  const auto affine = [&](int64_t c) {
    return Affine<T>{entry(call.weights.bias, c, 0), entry(call.weights.scale, c, 1),
                     entry(call.weights.shift, c, 0)};
  };
  const int64_t pixels = target.pixels();
  if (in_order && (!call.weights.scale || target.channels == 1))
    return share_out(call.runtime, 1, target.batch * target.sample, 2,
                     [&](int64_t, Range run) { finish_run(call, affine(0), 0, 0, run); });
  if (in_order && target.is_planar())
    return share_out(call.runtime, target.batch * target.channels, pixels, 2, [&](int64_t plane, Range run) {
      const int64_t channel = plane % target.channels;
      finish_run(call, affine(channel), plane / target.channels, channel, run);
    });
  const int64_t batch = source.is_planar() ? target.batch : 1, size = target.batch / batch * pixels;
  share_out(call.runtime, batch, size, 2 * target.channels, [&](int64_t n, Range all) {
    each_block<T>(target.channels, all, [&](Lanes lanes, Range some) {
      Elementwise<T>{call}.write(Strip<T>(source, n, lanes, some, 1).row(some.begin), lanes,
                                 {n * size + some.begin, n * size + some.end});
    });
  });
}

template <class T> void Steps<T>::gate(const StepCall<T> &call) {
  const Value<T> &source = call.source, &target = call.target;
  const int64_t function = call.step.activation;
  if (!are_alike(call))
    return ghost::Pooling<T>{target.batch, target.channels, source, call.other, target, call.runtime}.gate(
        function);
  share_out(call.runtime, 1, target.batch * target.sample, 3, [&](int64_t, Range run) {
    const T *const x = source.start() + run.begin, *const gates = call.other.start() + run.begin;
    T *const to = target.start() + run.begin;
    const Gated<T> gated{function == ADDEROPS_HARDSIGMOID};
    each_vector<T>(run.size(), [=](int64_t i, int64_t lanes) ADDEROPS_INLINED {
      const Vec<T> raw = load_first(gates + i, lanes);
      store_first(to + i, load_first(x + i, lanes) * (function == ADDEROPS_IDENTITY ? raw : gated.gate(raw)),
                  lanes);
    });
  });
}

template struct Elementwise<float>;
template struct Elementwise<double>;
ADDEROPS_PLAN_RUN(elementwise);
ADDEROPS_PLAN_RUN(gate);

} // namespace adderops::plan
