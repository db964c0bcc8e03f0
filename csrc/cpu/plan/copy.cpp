// The steps that only move values: copies, which also concatenate and slice, flattening and resizing.
#include "cpu/plan/steps.h"

namespace adderops::plan {
namespace {

// `count` runs of `size` adjacent values in each sample, which lie `from_step` and `to_step` apart.
template <class T>
void copy_runs(const Value<T> &from, int64_t from_step, const Value<T> &to, int64_t to_step, int64_t count,
               int64_t size, const adderops_runtime &runtime) {
  const bool adjacent = from_step == size && to_step == size;
  share_out(runtime, to.batch, adjacent ? count * size : count, adjacent ? 1 : size,
            [&](int64_t n, Range some) {
              const int64_t runs = adjacent ? 1 : some.size(), length = adjacent ? some.size() : size;
              ghost::with_storage<T>(from.dtype, [&]<class In>(In) {
                ghost::with_storage<T>(to.dtype, [&]<class Out>(Out) {
                  const In *in = from.template at<In>(n, 0, 0) + some.begin * (adjacent ? 1 : from_step);
                  Out *out = to.template at<Out>(n, 0, 0) + some.begin * (adjacent ? 1 : to_step);
                  for (int64_t run = 0; run < runs; ++run)
                    each_vector<T>(length, [in = in + run * from_step, out = out + run * to_step](
                                               int64_t i, int64_t lanes) ADDEROPS_INLINED {
                      ghost::store_stored(out + i, ghost::load_stored(in + i, lanes), lanes);
                    });
                });
              });
            });
}

} // namespace

template <class T> void copy(const Value<T> &from, const Value<T> &to, const adderops_runtime &runtime) {
  if (!from.data || from.address(0, 0, 0) == to.address(0, 0, 0))
    return;
  if (!from.is_planar() && !to.is_planar())
    return copy_runs(from, from.pixel, to, to.pixel, to.pixels(), to.channels, runtime);
  if (from.is_planar() && to.is_planar())
    return copy_runs(from, from.channel, to, to.channel, to.channels, to.pixels(), runtime);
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
  Value<T> planes =
      Value<T>::dense(vectors.address(0, 0, 0), {source.batch, source.channels, source.height, source.width},
                      false, vectors.dtype);
  copy(source, planes, call.runtime);
  copy(vectors, target, call.runtime);
}

template <class T> void Steps<T>::resize(const StepCall<T> &call) {
  Buffer buffers[2];
  const Value<T> source = call.source.with_channel_lanes(buffers[0]),
                 target = call.target.with_channel_lanes(buffers[1]);
  const ghost::Nearest down(source.height, target.height), across(source.width, target.width);
  copy(call.source, source, call.runtime);
  share_out(
      call.runtime, target.batch, target.height, target.width * target.channels, [&](int64_t n, Range rows) {
        for (int64_t h = rows.begin; h < rows.end; ++h)
          for (int64_t w = 0; w < target.width; ++w) {
            const T *from = source.at(n, 0, down.source(h) * source.width + across.source(w));
            each_vector<T>(target.channels,
                           [from, to = target.at(n, 0, h * target.width + w)](int64_t c, int64_t lanes)
                               ADDEROPS_INLINED { store_first(to + c, load_first(from + c, lanes), lanes); });
          }
      });
  copy(target, call.target, call.runtime);
}

template void copy(const Value<float> &, const Value<float> &, const adderops_runtime &);
template void copy(const Value<double> &, const Value<double> &, const adderops_runtime &);
ADDEROPS_PLAN_RUN(flatten);
ADDEROPS_PLAN_RUN(resize);

} // namespace adderops::plan
