// Squeeze-and-excite's product of maps with one gate for each sample and channel, and the gate's gradient.
#include "cpu/ghost/maps.h"
#include "cpu/ghost/memory.h"

namespace adderops::ghost {
namespace {

// About 10 microseconds of work.
constexpr int64_t kThreadBytes = 256 << 10;
// Terms summed apart before they join the total, which keeps long sums accurate.
constexpr int64_t kPartialTerms = 256;

// Calls body(maps, gates) with the offsets of each sample.
template <class T, class Body>
void each_sample(const adderops_pointwise &sizes, const adderops_runtime &runtime, const Body &body) {
  const int64_t size = sizes.in * sizes.pixels;
  parallel_tasks(runtime, sizes.batch * size * sizeof(T) / kThreadBytes, sizes.batch,
                 [&](int64_t n) { body(n * size, n * sizes.in); });
}

template <class T>
void scale(const adderops_pointwise &sizes, const T *input, const T *gates, T *output,
           const adderops_runtime &runtime) {
  const int64_t length = sizes.channels_last ? sizes.in : sizes.pixels, size = sizes.in * sizes.pixels;
  prefer_huge_pages(output, sizes.batch * size * sizeof(T));
  each_sample<T>(sizes, runtime, [&](int64_t maps, int64_t first) {
    for (int64_t line = 0; line * length < size; ++line) {
      const T *from = input + maps + line * length, *gate = gates + first;
      T *to = output + maps + line * length;
      each_vector<T>(length, [=, across = sizes.channels_last](int64_t i, int64_t count) {
        store_first(to + i,
                    load_first(from + i, count) * (across ? load_first(gate + i, count) : splat(gate[line])),
                    count);
      });
    }
  });
}

template <class T>
void dot(const adderops_pointwise &sizes, const T *a, const T *b, T *sums, const adderops_runtime &runtime) {
  const int64_t channels = sizes.in, pixels = sizes.pixels;
  each_sample<T>(sizes, runtime, [&](int64_t maps, int64_t first) {
    const auto product = [=](int64_t i, int64_t count) {
      return load_first(a + maps + i, count) * load_first(b + maps + i, count);
    };
    thread_local Scratch memory;
    Vec<T> *const partial = memory.get<Vec<T>>(ceil_div(channels, kLanes<T>));
    T *const total = sums + first;
    std::fill_n(total, channels, T(0));
    for (int64_t start = 0; sizes.channels_last && start < pixels; start += kPartialTerms) {
      std::fill_n(partial, ceil_div(channels, kLanes<T>), Vec<T>{});
      for (int64_t p = start; p < std::min(pixels, start + kPartialTerms); ++p)
        each_vector<T>(channels, [=](int64_t c, int64_t count) {
          partial[c / kLanes<T>] += product(p * channels + c, count);
        });
      for (int64_t c = 0; c < channels; ++c)
        total[c] += partial[c / kLanes<T>][c % kLanes<T>];
    }
    for (int64_t c = 0; !sizes.channels_last && c < channels; ++c)
      for (int64_t start = 0; start < pixels; start += kPartialTerms * kLanes<T>) {
        Vec<T> lanes{};
        each_vector<T>(std::min(pixels - start, kPartialTerms * kLanes<T>),
                       [&](int64_t p, int64_t count) { lanes += product(c * pixels + start + p, count); });
        total[c] += sum(lanes);
      }
  });
}

} // namespace
} // namespace adderops::ghost

const char *adderops_channel_scale(const adderops_pointwise *sizes, const adderops_pointwise_tensors *tensors,
                                   const adderops_runtime *runtime) {
  return adderops::dispatch(sizes->dtype, [&]<class T>(T) {
    adderops::ghost::scale(*sizes, static_cast<const T *>(tensors->input),
                           static_cast<const T *>(tensors->operand), static_cast<T *>(tensors->result),
                           *runtime);
  });
}

const char *adderops_channel_dot(const adderops_pointwise *sizes, const adderops_pointwise_tensors *tensors,
                                 const adderops_runtime *runtime) {
  return adderops::dispatch(sizes->dtype, [&]<class T>(T) {
    adderops::ghost::dot(*sizes, static_cast<const T *>(tensors->input),
                         static_cast<const T *>(tensors->operand), static_cast<T *>(tensors->result),
                         *runtime);
  });
}
