// The three passes for calls with fewer output pixels than a vector has lanes, such as a linear layer on a
// small batch. Reading the weight bounds them, so it is streamed once in its own order, against the few
// windows unfolded into that order.
#include <vector>

#include "blocks.h"
#include "epilogue.h"
#include "terms.h"

namespace adderops {
namespace {

// Elements of a window taken at a time: four filters' worth stay in the first-level cache for all pixels.
constexpr int64_t kPiece = 1024;
// What reading a weight costs, in terms.
constexpr double kWeightCost = 16;

template <class T> struct Windows {
  const Conv &conv;
  const int64_t pixels, stride; // a window is padded with zeros to whole vectors
  std::vector<T> values;

  explicit Windows(const Conv &of)
      : conv(of), pixels(of.batch * of.output.pixels()), stride(round_up(of.window, kLanes<T>)),
        values(of.groups * pixels * stride) {}

  Windows(const Conv &of, const T *input) : Windows(of) {
    pair_with_input([&](T &value, int64_t offset) { value = input[offset]; });
  }

  T *window(int64_t group, int64_t pixel) { return values.data() + (group * pixels + pixel) * stride; }

  int64_t output_offset(int64_t pixel, int64_t channel) const {
    const Image &output = conv.output;
    return output.offset(pixel / output.pixels(), pixel / output.size[1] % output.size[0],
                         pixel % output.size[1]) +
           channel * output.channel_stride;
  }

  // Calls visit(value, its offset in the input) for every value that is not padding.
  template <class Visit> void pair_with_input(const Visit &visit) {
    const Image &input = conv.input, &weight = conv.weight, &output = conv.output;
    for (int64_t p = 0; p < pixels; ++p)
      for (int64_t tap = 0; tap < weight.pixels(); ++tap) {
        const int64_t i = tap / weight.size[1], j = tap % weight.size[1];
        const int64_t row =
            p / output.size[1] % output.size[0] * conv.stride[0] + i * conv.dilation[0] - conv.padding[0];
        const int64_t column = p % output.size[1] * conv.stride[1] + j * conv.dilation[1] - conv.padding[1];
        if (row < 0 || row >= input.size[0] || column < 0 || column >= input.size[1])
          continue;
        int64_t offset = input.offset(p / output.pixels(), row, column);
        for (int64_t g = 0; g < conv.groups; ++g) {
          T *first = window(g, p) + weight.offset(0, i, j);
          for (int64_t c = 0; c < conv.in_channels; ++c, offset += input.channel_stride)
            visit(first[c * weight.channel_stride], offset);
        }
      }
  }
};

// Calls body(offset, loader, lanes in use) for each vector of a range of a filter.
template <class T, class Body> ADDEROPS_INLINE void each_vector(Range range, const Body &body) {
  int64_t i = range.begin;
  for (; i + kLanes<T> <= range.end; i += kLanes<T>)
    body(i, [](const T *from) { return load(from); }, kLanes<T>);
  if (i < range.end)
    body(i, [&](const T *from) { return load_first(from, range.end - i); }, range.end - i);
}

template <class T> int64_t threads(const Call<T> &call) {
  return call.threads(2 + kWeightCost / (call.conv.batch * call.conv.output.pixels()));
}

// Shares out the filters, and calls body(count as a constant, group, first filter) on a few of one group.
template <class T, class Body> void each_filter_block(const Call<T> &call, const Body &body) {
  const Conv &conv = call.conv;
  const int64_t count = threads(call), tasks = std::min(4 * count, ceil_div(conv.output.channels, 4));
  parallel_tasks(call.runtime, count, tasks, [&](int64_t task) {
    for (Range rest = part(conv.output.channels, tasks, task, 4); rest.size() > 0;) {
      const int64_t group = rest.begin / conv.out_channels;
      const int64_t end = std::min(rest.end, (group + 1) * conv.out_channels);
      in_blocks<4, 1>(end, [&](auto height, int64_t k) { body(height, group, k); }, rest.begin);
      rest.begin = end;
    }
  });
}

template <class T> constexpr int64_t kMaxPixels = kLanes<T> * 3 / 4;

// The upstream gradient as [channel][pixel].
template <class T> std::vector<T> gradient_by_channel(const Call<T> &call, const Windows<T> &windows) {
  const Image &output = call.conv.output;
  std::vector<T> g(output.channels * windows.pixels);
  for (int64_t p = 0; p < windows.pixels; ++p)
    for (int64_t k = 0, offset = windows.output_offset(p, 0); k < output.channels; ++k)
      g[k * windows.pixels + p] = call.operand[offset + k * output.channel_stride];
  return g;
}

} // namespace

template <class T> bool WindowLanes<T>::suits(const Conv &conv) {
  return conv.batch * conv.output.pixels() <= kMaxPixels<T> && conv.window >= kLanes<T>;
}

template <class T> void WindowLanes<T>::forward(const Call<T> &call) {
  const Conv &conv = call.conv;
  Windows<T> x(conv, call.input);
  int64_t offsets[kMaxPixels<T>];
  for (int64_t p = 0; p < x.pixels; ++p)
    offsets[p] = x.output_offset(p, 0);
  each_filter_block(call, [&]<int R>(Int<R>, int64_t group, int64_t k) {
    const T *filters = call.weight + k * conv.window;
    double totals[kMaxPixels<T>][R] = {};
    for (int64_t first = 0; first < conv.window; first += kPiece)
      for (int64_t p = 0; p < x.pixels; ++p) {
        const T *window = x.window(group, p);
        Vec<T> sums[R] = {};
        each_vector<T>({first, std::min(conv.window, first + kPiece)},
                       [&](int64_t i, auto load_weight, int64_t) {
                         ADDEROPS_UNROLL
                         for (int r = 0; r < R; ++r)
                           sums[r] += abs(load(window + i) - load_weight(filters + r * conv.window + i));
                       });
        ADDEROPS_UNROLL
        for (int r = 0; r < R; ++r)
          totals[p][r] += sum(sums[r]);
      }
    for (int64_t p = 0; p < x.pixels; ++p)
      for (int r = 0; r < R; ++r)
        call.result[offsets[p] + (k + r) * conv.output.channel_stride] =
            T((call.operand ? call.operand[k + r] : 0) - totals[p][r]);
  });
  if (call.epilogue)
    call.epilogue->apply(call);
}

template <class T> void WindowLanes<T>::input_grad(const Call<T> &call) {
  const Conv &conv = call.conv;
  Windows<T> x(conv, call.input), dx(conv);
  const std::vector<T> g = gradient_by_channel(call, x);
  const int64_t count = threads(call);
  const int64_t pieces = std::min(round_up(ceil_div(conv.window, kPiece), ceil_div(count, conv.groups)),
                                  ceil_div(conv.window, kLanes<T>));
  parallel_tasks(call.runtime, count, conv.groups * pieces, [&](int64_t task) {
    const int64_t group = task / pieces, first = group * conv.out_channels;
    const Range piece = part(conv.window, pieces, task % pieces, kLanes<T>);
    with_slope<HardTanh, T>(call.sign, [&](auto slope) {
      in_blocks<8, 1>(
          first + conv.out_channels,
          [&]<int R>(Int<R>, int64_t k) {
            const T *filters = call.weight + k * conv.window;
            for (int64_t p = 0; p < x.pixels; ++p) {
              const T *window = x.window(group, p);
              T *out = dx.window(group, p);
              Vec<T> upstream[R];
              for (int r = 0; r < R; ++r)
                upstream[r] = splat(g[(k + r) * x.pixels + p]);
              each_vector<T>(piece, [&](int64_t i, auto load_weight, int64_t) {
                Vec<T> total{};
                ADDEROPS_UNROLL
                for (int r = 0; r < R; ++r)
                  total += upstream[r] * slope(load_weight(filters + r * conv.window + i) - load(window + i));
                store(out + i, load(out + i) + total);
              });
            }
          },
          first);
    });
  });
  std::fill_n(call.result, conv.batch * conv.input.channels * conv.input.pixels(), T(0));
  dx.pair_with_input([&](T &value, int64_t offset) { call.result[offset] += value; });
}

template <class T> void WindowLanes<T>::weight_grad(const Call<T> &call) {
  const Conv &conv = call.conv;
  Windows<T> x(conv, call.input);
  const std::vector<T> g = gradient_by_channel(call, x);
  with_slope<Identity, T>(call.sign, [&](auto slope) {
    each_filter_block(call, [&]<int R>(Int<R>, int64_t group, int64_t k) {
      const T *windows = x.window(group, 0), *upstream = &g[k * x.pixels];
      each_vector<T>({0, conv.window}, [&](int64_t i, auto load_weight, int64_t lanes) {
        Vec<T> w[R], sums[R] = {};
        ADDEROPS_UNROLL
        for (int r = 0; r < R; ++r)
          w[r] = load_weight(call.weight + (k + r) * conv.window + i);
        for (int64_t p = 0; p < x.pixels; ++p) {
          ADDEROPS_UNROLL
          for (int r = 0; r < R; ++r)
            sums[r] += upstream[r * x.pixels + p] * slope(load(windows + p * x.stride + i) - w[r]);
        }
        ADDEROPS_UNROLL
        for (int r = 0; r < R; ++r)
          store_first(call.result + (k + r) * conv.window + i, sums[r], lanes);
      });
    });
  });
}

template struct WindowLanes<float>;
template struct WindowLanes<double>;

} // namespace adderops
