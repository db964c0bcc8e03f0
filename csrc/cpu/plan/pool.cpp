// Pools. A maximum is NaN if its window holds one.
#include <limits>

#include "cpu/plan/windows.h"

namespace adderops::plan {
namespace {

template <class T> constexpr T kLowest = -std::numeric_limits<T>::infinity();

template <class V> ADDEROPS_INLINE V greater(V a, V b) { return b != b ? b : max(b, a); }

// Maxima of dense planes, with a row's pixels in the lanes.
template <class T> struct PlanarMaxima {
  using V = Vec<T>;
  using Index = Scalar<Bits<V>>;
  static constexpr int L = kLanes<T>;

  const adderops_plan_step &step;
  const Value<T> &source, &target;

  // Whole vectors are read where the maps have them, and the lanes beside the row are dropped.
  void row(int64_t plane, int64_t y) const {
    const Taps rows(step, 0, source.height, y);
    const int64_t pitch = source.width, width = target.width, stride = step.stride[1],
                  elements = source.batch * source.sample;
    const int64_t top = (plane * source.height + rows.origin + rows.begin) * pitch,
                  span = (rows.size() - 1) * pitch;
    const T *const from = source.start();
    T *const to = target.start() + (plane * target.height + y) * width;
    Bits<V> steps;
    for (int i = 0; i < L; ++i)
      steps[i] = i * std::min<int64_t>(stride, 2);
    for (int64_t x = 0; x < width; x += L) {
      const int64_t lanes = std::min<int64_t>(L, width - x), left = x * stride - step.padding[1],
                    right = left + step.kernel[1];
      V most = splat(kLowest<T>);
      if (stride > 2 || top + left < 0 || top + span + right + 2 * L > elements)
        most = one_by_one(from + top, rows.size(), x, lanes);
      else
        for (int64_t column = left; column < right; ++column) {
          V down = splat(kLowest<T>);
          for (const T *at = from + top + column, *last = at + span; at <= last; at += pitch)
            down = greater(down, stride == 1 ? load(at)
                                             : shuffle(load(at), load(at + L), [](int i) { return 2 * i; }));
          const auto near = [](int64_t value) { return Index(std::clamp<int64_t>(value, 0, 2 * L)); };
          const auto inside = (steps >= near(-column)) & (steps < near(pitch - column));
          most = inside ? greater(most, down) : most;
        }
      store_first(to + x, most, lanes);
    }
  }

  __attribute__((noinline)) V one_by_one(const T *top, int64_t rows, int64_t x, int64_t lanes) const {
    V result{};
    for (int lane = 0; lane < lanes; ++lane) {
      const Taps columns(step, 1, source.width, x + lane);
      V most = splat(kLowest<T>);
      for (int64_t i = 0; i < rows; ++i)
        for (int64_t j = columns.begin; j < columns.end; ++j)
          most = greater(most, splat(top[i * source.width + columns.origin + j]));
      result[lane] = most[0];
    }
    return result;
  }
};

template <class T>
void pool_row(const adderops_plan_step &step, const Value<T> &source, const Value<T> &target, int64_t n,
              int64_t h) {
  using V = Vec<T>;
  T *const to = target.at(n, 0, h * target.width);
  if (step.kind == ADDEROPS_PLAN_MAX_POOL)
    return reduce_windows(
        step, source, n, h, target.width, to, target.pixel, kLowest<T>,
        [](V most, V x, int64_t, int64_t) ADDEROPS_INLINED { return greater(most, x); },
        [](V most, const Taps &, const Taps &) ADDEROPS_INLINED { return most; });
  // As in torch, what a last window reaches beyond the padding never counts.
  const auto counted = [&](const Taps &taps, int axis, int64_t size) {
    return step.count_include_pad ? std::min(step.kernel[axis], size + step.padding[axis] - taps.origin)
                                  : taps.size();
  };
  reduce_windows(
      step, source, n, h, target.width, to, target.pixel, T(0),
      [](V total, V x, int64_t, int64_t) ADDEROPS_INLINED { return total + x; },
      [&](V total, const Taps &rows, const Taps &columns) ADDEROPS_INLINED {
        return total / T(counted(rows, 0, source.height) * counted(columns, 1, source.width));
      });
}

// The maximum or the mean of a whole plane.
template <class T> T pool_plane(const T *x, int64_t size, bool maximum) {
  Vec<T> total = splat(maximum ? x[0] : 0);
  ghost::each_stretch(size, [&](Range some) {
    Vec<T> own = maximum ? total : Vec<T>{};
    each_vector<T>(some.size(), [&](int64_t i, int64_t lanes) ADDEROPS_INLINED {
      Vec<T> values = load_first(x + some.begin + i, lanes);
      for (int64_t lane = lanes; maximum && lane < kLanes<T>; ++lane)
        values[lane] = x[0];
      own = maximum ? greater(own, values) : own + values;
    });
    total = maximum ? own : total + own;
  });
  if (!maximum)
    return sum(total) / T(size);
  for (int lane = 1; lane < kLanes<T>; ++lane)
    total = greater(total, splat(total[lane]));
  return total[0];
}

} // namespace

template <class T> void Steps<T>::pool(const StepCall<T> &call) {
  adderops_plan_step step = call.step;
  const bool maxima = step.kind == ADDEROPS_PLAN_MAX_POOL;
  if (!step.kernel[0] && call.source.pixel == 1 && call.source.pixels() > 1 && !call.source.narrow() &&
      !call.target.narrow())
    return share_out(call.runtime, call.target.batch, call.target.channels, call.source.pixels(),
                     [&](int64_t n, Range channels) {
                       for (int64_t c = channels.begin; c < channels.end; ++c)
                         *call.target.at(n, c, 0) =
                             pool_plane(call.source.at(n, c, 0), call.source.pixels(), maxima);
                     });
  if (!step.kernel[0] && !maxima)
    return ghost::Pooling<T>{call.target.batch, call.target.channels, call.source,
                             call.other,        call.target,          call.runtime}
        .mean();
  if (!step.kernel[0])
    step.kernel[0] = call.source.height, step.kernel[1] = call.source.width;
  const bool planar =
      maxima && call.target.width > 1 && (call.source.is_planar() || call.source.channels == 1);
  Buffer buffers[2];
  const Value<T> source = planar ? call.source.as_dense(true, buffers[0])
                                 : call.source.with_channel_lanes(buffers[0]),
                 target = planar ? call.target.as_dense(true, buffers[1])
                                 : call.target.with_channel_lanes(buffers[1]);
  copy(call.source, source, call.runtime);
  const int64_t planes = planar ? target.channels : 1, reads = target.width * step.kernel[0] * step.kernel[1];
  share_out(call.runtime, target.batch * planes, target.height, reads * target.channels / planes,
            [&](int64_t index, Range rows) {
              for (int64_t h = rows.begin; h < rows.end; ++h)
                planar ? PlanarMaxima<T>{step, source, target}.row(index, h)
                       : pool_row(step, source, target, index, h);
            });
  copy(target, call.target, call.runtime);
}

ADDEROPS_PLAN_RUN(pool);

} // namespace adderops::plan
