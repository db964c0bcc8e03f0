// The steps that only move values: copies, which also concatenate and slice, flattening and resizing.
#include "cpu/plan/steps.h"

namespace adderops::plan {
namespace {

template <class In, class Out> ADDEROPS_INLINE void copy_run(const In *from, Out *to, int64_t size) {
  using T = Scalar<decltype(ghost::load_stored(from, 0))>;
  each_vector<T>(size, [=](int64_t i, int64_t lanes) ADDEROPS_INLINED {
    ghost::store_stored(to + i, ghost::load_stored(from + i, lanes), lanes);
  });
}

// Between maps of one layout, in which a sample's values are adjacent, unless they are a channels-last slice.
template <class T> void copy_runs(const Value<T> &from, const Value<T> &to, const adderops_runtime &runtime) {
  const bool adjacent = to.is_planar() || (!from.is_slice && !to.is_slice);
  const int64_t items = adjacent ? to.channels * to.pixels() : to.pixels();
  const auto copy_some = [&](int64_t n, Range some) {
    ghost::with_storage<T>(from.dtype, [&]<class In>(In) {
      ghost::with_storage<T>(to.dtype, [&]<class Out>(Out) {
        const In *in = from.template at<In>(n, 0, 0);
        Out *out = to.template at<Out>(n, 0, 0);
        if (adjacent)
          return copy_run(in + some.begin, out + some.begin, some.size());
        for (int64_t p = some.begin; p < some.end; ++p)
          copy_run(in + p * from.pixel, out + p * to.pixel, to.channels);
      });
    });
  };
  share_out(runtime, to.batch, items, adjacent ? 1 : to.channels, copy_some);
}

template <class T>
void resize_planes(const Value<T> &from, const Value<T> &to, const adderops_runtime &runtime) {
  const ghost::Nearest down(from.height, to.height), across(from.width, to.width);
  Buffer buffer;
  int64_t *const columns = buffer.get<int64_t>(to.width);
  for (int64_t w = 0; w < to.width; ++w)
    columns[w] = across.source(w);
  share_out(runtime, to.batch * to.channels, to.height, to.width, [&](int64_t plane, Range rows) {
    for (int64_t h = rows.begin; h < rows.end; ++h) {
      const T *const in = from.start() + plane * from.channel + down.source(h) * from.width;
      T *const out = to.start() + plane * to.channel + h * to.width;
      if (h > rows.begin && down.source(h) == down.source(h - 1))
        copy_run(out - to.width, out, to.width);
      else
        std::transform(columns, columns + to.width, out, [in](int64_t column) { return in[column]; });
    }
  });
}

} // namespace

template <class T> void copy(const Value<T> &from, const Value<T> &to, const adderops_runtime &runtime) {
  if (!from.data || from.address(0, 0, 0) == to.address(0, 0, 0))
    return;
  if (from.is_planar() == to.is_planar())
    return copy_runs(from, to, runtime);
  share_out(runtime, to.batch, to.pixels(), 2 * to.channels, [&](int64_t n, Range all) {
    each_block<T>(to.channels, all, [&](Lanes lanes, Range pixels) {
      if (to.has_channel_lanes())
        gather(from, n, lanes, pixels, Pixels<T>{to.at(n, lanes.first, pixels.begin), to.pixel, lanes.count});
      else
        scatter(Strip<T>(from, n, lanes, pixels, 1).row(pixels.begin), to, n, lanes, pixels);
    });
  });
}

template <class T> void Steps<T>::flatten(const StepCall<T> &call) {
  const Value<T> &source = call.source, &target = call.target;
  Buffer buffer;
  const Value<T> vectors = target.is_slice ? target.as_dense(false, buffer) : target;
  const Value<T> planes =
      Value<T>::dense(vectors.address(0, 0, 0), {source.batch, source.channels, source.height, source.width},
                      false, vectors.dtype);
  copy(source, planes, call.runtime);
  copy(vectors, target, call.runtime);
}

template <class T> void Steps<T>::resize(const StepCall<T> &call) {
  if (call.source.is_planar() && call.target.is_planar() && !call.source.narrow() && !call.target.narrow())
    return resize_planes(call.source, call.target, call.runtime);
  Buffer buffers[2];
  const Value<T> source = call.source.with_channel_lanes(buffers[0]),
                 target = call.target.with_channel_lanes(buffers[1]);
  const ghost::Nearest down(source.height, target.height), across(source.width, target.width);
  copy(call.source, source, call.runtime);
  const auto resize_rows = [&](int64_t n, Range rows) {
    for (int64_t h = rows.begin; h < rows.end; ++h)
      for (int64_t w = 0; w < target.width; ++w)
        copy_run(source.at(n, 0, down.source(h) * source.width + across.source(w)),
                 target.at(n, 0, h * target.width + w), target.channels);
  };
  share_out(call.runtime, target.batch, target.height, target.width * target.channels, resize_rows);
  copy(target, call.target, call.runtime);
}

template void copy(const Value<float> &, const Value<float> &, const adderops_runtime &);
template void copy(const Value<double> &, const Value<double> &, const adderops_runtime &);
ADDEROPS_PLAN_RUN(flatten);
ADDEROPS_PLAN_RUN(resize);

} // namespace adderops::plan
