#include "cpu/ghost/pooling.h"

#include "cpu/activation.h"
#include "cpu/ghost/tiling.h"

namespace adderops::ghost {
namespace {

// Calls body(sample, lanes, rows, written, traffic) for the whole target. `written` has those rows. The body
// takes Traffic steps through the source's pixels.
template <class T, class Body> void each_strip(const Pooling<T> &pooling, const Body &body) {
  const auto &[batch, channels, source, other, target, runtime] = pooling;
  const int64_t blocks = ceil_div(channels, kLanes<T>), values = source.sample + other.sample + target.sample;
  const Job job{
      batch, target.height, target.width, blocks, values * int64_t(sizeof(T)), moving<T>(values) / 2};
  const double steps =
      double(blocks) * source.height / target.height * ceil_div(source.width, Traffic::kStepPixels);
  Tiling(job, runtime).run(Pass<T>{{source, other}, target, steps}, [&](Walk<T> &walk) {
    while (walk.next())
      for (int64_t n = walk.samples.begin; n < walk.samples.end; ++n)
        for (int64_t block = walk.columns.begin; block < walk.columns.end; ++block) {
          const Lanes lanes = block_lanes<T>(block, pooling.channels);
          body(n, lanes, walk.rows, Strip<T>(walk.written, n, lanes, walk.rows, job.width, Access::kWrite),
               walk.traffic);
        }
  });
}

// The sum of all of a map's values, or of their products with a second map's.
template <class T>
Vec<T> total(const SizedMaps<T> &maps, const Maps<T> &factors, int64_t n, Lanes lanes, Traffic &traffic) {
  Vec<T> sum{};
  each_stretch(maps.height * maps.width, [&](Range some) {
    const Strip<T> strip(maps, n, lanes, some, 1), second(factors, n, lanes, some, 1);
    const Pixels<T> a = strip.row(some.begin), b = second.row(some.begin);
    Vec<T> even{}, odd{};
    traffic.each(some.size(), [&](int64_t p) ADDEROPS_INLINED {
      odd = std::exchange(even, odd + (b.count ? a[p] * b[p] : a[p]));
    });
    sum += even + odd;
  });
  return sum;
}

} // namespace

template <class T> void Pooling<T>::mean() const {
  each_strip(*this, [&](int64_t n, Lanes lanes, Range, const Strip<T> &written, Traffic &traffic) {
    written.row(0).set(0, total<T>(source, {}, n, lanes, traffic) / T(source.height * source.width));
  });
}

template <class T> void Pooling<T>::gate(int64_t function) const {
  const Nearest down(other.height, target.height), across(other.width, target.width);
  const Gated<T> gated{function == ADDEROPS_HARDSIGMOID};
  each_strip(*this, [&](int64_t n, Lanes lanes, Range rows, const Strip<T> &written, Traffic &traffic) {
    const Strip<T> maps(source, n, lanes, rows, source.width);
    const Strip<T> gates(other, n, lanes, down.sources(rows), other.width);
    Buffer buffer;
    Vec<T> *const factors = buffer.get<Vec<T>>(other.width);
    for (int64_t h = rows.begin; h < rows.end; ++h) {
      const Pixels<T> from = maps.row(h), to = written.row(h), raw = gates.row(down.source(h));
      if (h == rows.begin || down.source(h) != down.source(h - 1))
        for (int64_t w = 0; w < other.width; ++w)
          factors[w] = function == ADDEROPS_IDENTITY ? raw[w] : gated.gate(raw[w]);
      if (other.width == 1)
        traffic.each(target.width,
                     [=, factor = *factors](int64_t w) ADDEROPS_INLINED { to.set(w, from[w] * factor); });
      else
        traffic.each(target.width,
                     [=](int64_t w) ADDEROPS_INLINED { to.set(w, from[w] * factors[across.source(w)]); });
    }
  });
}

template <class T> void Pooling<T>::dot() const {
  const Nearest down(target.height, source.height), across(target.width, source.width);
  each_strip(*this, [&](int64_t n, Lanes lanes, Range rows, const Strip<T> &written, Traffic &traffic) {
    if (target.height * target.width == 1)
      return written.row(0).set(0, total(source, other, n, lanes, traffic));
    const Range copies = down.copies(rows);
    const Strip<T> first(source, n, lanes, copies, source.width),
        second(other, n, lanes, copies, source.width);
    Buffer buffer;
    Vec<T> *const sums = buffer.get<Vec<T>>(target.width);
    for (int64_t row = rows.begin, h = copies.begin; row < rows.end; ++row) {
      std::fill_n(sums, target.width, Vec<T>{});
      for (; h < copies.end && down.source(h) == row; ++h)
        traffic.each(source.width, [=, a = first.row(h), b = second.row(h)](int64_t w)
                                       ADDEROPS_INLINED { sums[across.source(w)] += a[w] * b[w]; });
      const Pixels<T> to = written.row(row);
      for (int64_t w = 0; w < target.width; ++w)
        to.set(w, sums[w]);
    }
  });
}

template struct Pooling<float>;
template struct Pooling<double>;

namespace {

const char *run_gating(const adderops_gating &sizes, const adderops_pointwise_tensors &tensors,
                       const adderops_runtime &runtime, bool gradient) {
  return dispatch(sizes.dtype, [&]<class T>(T) {
    const auto maps = [&](const void *data, const int64_t (&size)[2]) -> SizedMaps<T> {
      return {Maps<T>::dense(data, {sizes.batch, sizes.channels, size[0], size[1]}, sizes.channels_last,
                             sizes.dtype),
              size[0], size[1]};
    };
    const Pooling<T> pooling{sizes.batch,
                             sizes.channels,
                             maps(tensors.input, sizes.maps),
                             maps(tensors.operand, gradient ? sizes.maps : sizes.gates),
                             maps(tensors.result, gradient ? sizes.gates : sizes.maps),
                             runtime};
    gradient ? pooling.dot() : pooling.gate(ADDEROPS_IDENTITY);
  });
}

} // namespace
} // namespace adderops::ghost

const char *adderops_channel_scale(const adderops_gating *sizes, const adderops_pointwise_tensors *tensors,
                                   const adderops_runtime *runtime) {
  return adderops::ghost::run_gating(*sizes, *tensors, *runtime, false);
}

const char *adderops_channel_dot(const adderops_gating *sizes, const adderops_pointwise_tensors *tensors,
                                 const adderops_runtime *runtime) {
  return adderops::ghost::run_gating(*sizes, *tensors, *runtime, true);
}
