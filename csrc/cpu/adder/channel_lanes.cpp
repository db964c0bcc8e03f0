// The three passes of channels-last depthwise layers. Memory bounds them, so nothing is packed but the
// weight: a vector holds neighbouring channels of one pixel, read in place.
//
// Each row of targets is cut into segments within which every tap is either all padding or none.
#include "blocks.h"
#include "epilogue.h"
#include "lookahead.h"
#include "terms.h"

namespace adderops {
namespace {

// What a term costs, relative to a dense layer's.
constexpr double kTermCost = 4;

// The weight as [tap][channel], with the channels padded to whole vectors.
template <class T> struct Taps {
  const Conv &conv;
  const int64_t stride;
  std::vector<T> values;

  explicit Taps(const Conv &of, int64_t copies = 1)
      : conv(of), stride(round_up(of.groups, kLanes<T>)), values(copies * of.window * stride) {}

  Taps(const Conv &of, const T *weight) : Taps(of) {
    for (int64_t c = 0; c < conv.groups; ++c)
      for (int64_t t = 0; t < conv.window; ++t)
        values[t * stride + c] = weight[c * conv.window + t];
  }
};

struct Read {
  int64_t source, weight; // offsets of the segment's first source pixel, and into Taps
};

struct Segment {
  int64_t target, pixels, target_step, source_step;
  std::vector<Read> reads;
  std::vector<int64_t> padded; // offsets into Taps
};

// Calls body(Segment, Lookahead) over one task's share of the rows of all images. While it runs, the pixels
// that the next row adds are prefetched: those of `source`, and those of `targets`.
template <class T, class Body>
void each_segment(const Conv &conv, const Stencil &stencil, const T *source,
                  std::initializer_list<const T *> targets, int64_t tap_stride, int64_t tasks, int64_t task,
                  const Body &body) {
  const Axis &y = stencil.rows, &x = stencil.columns;
  std::vector<int64_t> cuts{0};
  for (const Axis::Phase &phase : x.phases)
    for (const Axis::Tap &tap : phase.taps) {
      const Range inside = x.inside(tap.offset, 0, phase.targets);
      cuts.insert(cuts.end(), {inside.begin, inside.end, phase.targets});
    }
  std::ranges::sort(cuts);
  cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());

  Lookahead ahead;
  const auto look_ahead = [&](int64_t line) {
    const int64_t n = line / y.targets, r = line % y.targets;
    const auto add = [&](const T *tensor, const Image &image, Range rows) {
      rows = {std::max<int64_t>(rows.begin, 0), std::min(rows.end, image.size[0])};
      ahead.add(tensor, image, {{n, n + 1}, rows, {0, image.size[1]}}, {0, image.channels});
    };
    const auto &taps = y.phases.front().taps;
    const int64_t end = r * y.source_step + std::max(taps.front().offset, taps.back().offset) + 1;
    add(source, stencil.source, {r ? end - y.source_step : 0, end});
    for (const T *tensor : targets)
      add(tensor, stencil.target, {r * y.target_step, (r + 1) * y.target_step});
  };

  Segment segment{0,  0, x.target_step * stencil.target.stride[1], x.source_step * stencil.source.stride[1],
                  {}, {}};
  const Range lines = part(conv.batch * y.targets, tasks, task);
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    const int64_t n = line / y.targets, r = line % y.targets;
    ahead.clear();
    if (line + 1 < lines.end && Lookahead::pays(conv, sizeof(T)))
      look_ahead(line + 1);
    ahead.pace(y.phases.size() * x.phases.size() * x.targets * ceil_div(conv.groups, kLanes<T>));
    for (const Axis::Phase &rows : y.phases)
      for (const Axis::Phase &columns : x.phases)
        for (size_t cut = 0; r < rows.targets && cuts[cut] < columns.targets; ++cut) {
          const int64_t q = cuts[cut];
          segment.target = stencil.target.offset(n, y.target(rows, r), x.target(columns, q));
          segment.pixels = cuts[cut + 1] - q;
          segment.reads.clear(), segment.padded.clear();
          for (const Axis::Tap &i : rows.taps)
            for (const Axis::Tap &j : columns.taps) {
              const int64_t row = r * y.source_step + i.offset, column = q * x.source_step + j.offset;
              const int64_t weight = (i.weight + j.weight) * tap_stride;
              if (0 <= row && row < y.sources && 0 <= column && column < x.sources)
                segment.reads.push_back({stencil.source.offset(n, row, column), weight});
              else
                segment.padded.push_back(weight);
            }
          body(segment, ahead);
        }
  }
}

// Covers a segment with register tiles: body(pixels and vectors as constants, pixel, channel, lanes in use).
// `lanes` is a constant too, except in the last vector of an odd channel count.
template <class T, class Body>
ADDEROPS_INLINE void each_tile(int64_t pixels, int64_t channels, Lookahead &ahead, const Body &body) {
  constexpr int L = kLanes<T>;
  in_blocks<4, 1>(pixels, [&](auto count, int64_t pixel) {
    in_blocks<count == 1 ? 4 : kRegisters / 16, 1>(channels / L, [&](auto width, int64_t vector) {
      ahead.advance(count * width);
      body(count, width, pixel, vector * L, Int<L>{});
    });
    if (channels % L)
      body(count, Int<1>{}, pixel, channels / L * L, channels % L);
  });
}

template <class T, class Lanes> ADDEROPS_INLINE Vec<T> load_lanes(const T *from, Lanes lanes) {
  return std::is_integral_v<Lanes> ? load_first(from, lanes) : load(from);
}

template <class T, class Lanes> ADDEROPS_INLINE void store_lanes(T *to, Vec<T> value, Lanes lanes) {
  std::is_integral_v<Lanes> ? store_first(to, value, lanes) : store(to, value);
}

template <class T> int64_t count_tasks(const Call<T> &call, const Stencil &stencil) {
  const int64_t threads = call.threads(kTermCost);
  return std::min(call.conv.batch * stencil.rows.targets, threads == 1 ? 1 : 4 * threads);
}

} // namespace

template <class T> bool ChannelLanes<T>::suits(const Conv &conv) {
  return conv.in_channels == 1 && conv.out_channels == 1 && 2 * conv.groups >= kLanes<T> &&
         conv.input.channels_last() && conv.output.channels_last() && conv.window <= 256;
}

template <class T> void ChannelLanes<T>::forward(const Call<T> &call) {
  constexpr int L = kLanes<T>;
  const Conv &conv = call.conv;
  const Taps<T> taps(conv, call.weight);
  const Stencil stencil = Stencil::of_output(conv);
  const int64_t tasks = count_tasks(call, stencil);
  parallel_tasks(call.runtime, call.threads(kTermCost), tasks, [&](int64_t task) {
    each_segment<T>(
        conv, stencil, call.input, {call.result}, taps.stride, tasks, task,
        [&](const Segment &s, Lookahead &ahead) {
          each_tile<T>(s.pixels, conv.groups, ahead,
                       [&]<int P, int V>(Int<P>, Int<V>, int64_t pixel, int64_t c, auto lanes) {
                         const T *input = call.input + pixel * s.source_step + c,
                                 *weight = taps.values.data() + c;
                         Vec<T> sums[P][V];
                         ADDEROPS_UNROLL
                         for (int v = 0; v < V; ++v) {
                           Vec<T> initial =
                               call.operand ? load_lanes(call.operand + c + v * L, lanes) : Vec<T>{};
                           for (const int64_t tap : s.padded)
                             initial -= abs(load(weight + tap + v * L));
                           ADDEROPS_UNROLL
                           for (int p = 0; p < P; ++p)
                             sums[p][v] = initial;
                         }
                         for (const Read &read : s.reads) {
                           const T *x = opaque(input + read.source);
                           ADDEROPS_UNROLL for (int v = 0; v < V; ++v) {
                             const Vec<T> w = load(weight + read.weight + v * L);
                             ADDEROPS_UNROLL
                             for (int p = 0; p < P; ++p)
                               sums[p][v] -= abs(w - load_lanes(x + p * s.source_step + v * L, lanes));
                           }
                         }
                         T *out = call.result + s.target + pixel * s.target_step + c;
                         ADDEROPS_UNROLL
                         for (int i = 0; i < P * V; ++i)
                           store_lanes(out + i / V * s.target_step + i % V * L, sums[i / V][i % V], lanes);
                       });
          if (call.epilogue)
            call.epilogue->apply(call.result, conv.output, {s.target, s.target + s.pixels * conv.groups});
        });
  });
}

template <class T> void ChannelLanes<T>::input_grad(const Call<T> &call) {
  constexpr int L = kLanes<T>;
  const Conv &conv = call.conv;
  const Taps<T> taps(conv, call.weight);
  const Stencil stencil = Stencil::of_input(conv);
  clear_if_uncovered(call, stencil);
  if (stencil.empty())
    return;
  const auto run = [&](auto slope, const Segment &s, Lookahead &ahead) {
    each_tile<T>(s.pixels, conv.groups, ahead,
                 [&]<int P, int V>(Int<P>, Int<V>, int64_t pixel, int64_t c, auto lanes) {
                   const T *g = call.operand + pixel * s.source_step + c, *weight = taps.values.data() + c;
                   const auto at = [&](int i) {
                     return s.target + (pixel + i / V) * s.target_step + c + i % V * L;
                   };
                   Vec<T> x[P * V], sums[P * V] = {};
                   ADDEROPS_UNROLL
                   for (int i = 0; i < P * V; ++i)
                     x[i] = load_lanes(call.input + at(i), lanes);
                   for (const Read &read : s.reads) {
                     ADDEROPS_UNROLL
                     for (int i = 0; i < P * V; ++i)
                       sums[i] += load_lanes(g + read.source + i / V * s.source_step + i % V * L, lanes) *
                                  slope(load(weight + read.weight + i % V * L) - x[i]);
                   }
                   ADDEROPS_UNROLL
                   for (int i = 0; i < P * V; ++i)
                     store_lanes(call.result + at(i), sums[i], lanes);
                 });
  };
  const int64_t tasks = count_tasks(call, stencil);
  parallel_tasks(call.runtime, call.threads(kTermCost), tasks, [&](int64_t task) {
    with_slope<HardTanh, T>(call.sign, [&](auto slope) {
      each_segment<T>(conv, stencil, call.operand, {call.input, call.result}, taps.stride, tasks, task,
                      [&](const Segment &s, Lookahead &ahead) { run(slope, s, ahead); });
    });
  });
}

template <class T> void ChannelLanes<T>::weight_grad(const Call<T> &call) {
  constexpr int L = kLanes<T>;
  // Pixels that one copy of the sums takes before they move to double.
  constexpr int64_t kPixelsPerRound = 2048;
  const Conv &conv = call.conv;
  const Taps<T> taps(conv, call.weight);
  const Stencil stencil = Stencil::of_output(conv);
  const int64_t tasks = count_tasks(call, stencil), size = taps.values.size();
  std::vector<double> totals(tasks * size);
  parallel_tasks(call.runtime, call.threads(kTermCost), tasks, [&](int64_t task) {
    std::vector<T> sums(size);
    int64_t pending = 0;
    const auto flush = [&] {
      for (int64_t i = 0; i < size; ++i)
        totals[task * size + i] += std::exchange(sums[i], 0);
      pending = 0;
    };
    const auto run = [&](auto slope, const Segment &s, Lookahead &ahead, int64_t first, int64_t pixels) {
      each_tile<T>(pixels, conv.groups, ahead,
                   [&]<int P, int V>(Int<P>, Int<V>, int64_t pixel, int64_t c, auto lanes) {
                     const T *input = call.input + (first + pixel) * s.source_step + c,
                             *weight = taps.values.data() + c;
                     const T *upstream = call.operand + s.target + (first + pixel) * s.target_step + c;
                     T *out = sums.data() + c;
                     Vec<T> g[P][V];
                     ADDEROPS_UNROLL
                     for (int i = 0; i < P * V; ++i)
                       g[i / V][i % V] = load_lanes(upstream + i / V * s.target_step + i % V * L, lanes);
                     const auto add = [&](int64_t tap, auto x_at) {
                       ADDEROPS_UNROLL
                       for (int v = 0; v < V; ++v) {
                         const Vec<T> w = load(weight + tap + v * L);
                         Vec<T> total{};
                         ADDEROPS_UNROLL
                         for (int p = 0; p < P; ++p)
                           total += g[p][v] * slope(x_at(p * s.source_step + v * L) - w);
                         store(out + tap + v * L, load(out + tap + v * L) + total);
                       }
                     };
                     for (const Read &read : s.reads)
                       add(read.weight,
                           [&](int64_t at) { return load_lanes(input + read.source + at, lanes); });
                     for (const int64_t tap : s.padded)
                       add(tap, [](int64_t) { return Vec<T>{}; });
                   });
    };
    with_slope<Identity, T>(call.sign, [&](auto slope) {
      each_segment<T>(conv, stencil, call.input, {call.operand}, taps.stride, tasks, task,
                      [&](const Segment &s, Lookahead &ahead) {
                        for (int64_t first = 0; first < s.pixels; first += kPixelsPerRound) {
                          const int64_t pixels = std::min(kPixelsPerRound, s.pixels - first);
                          run(slope, s, ahead, first, pixels);
                          if ((pending += pixels) >= kPixelsPerRound)
                            flush();
                        }
                      });
    });
    flush();
  });
  for (int64_t task = 1; task < tasks; ++task)
    for (int64_t i = 0; i < size; ++i)
      totals[i] += totals[task * size + i];
  for (int64_t c = 0; c < conv.groups; ++c)
    for (int64_t t = 0; t < conv.window; ++t)
      call.result[c * conv.window + t] = T(totals[t * taps.stride + c]);
}

template struct ChannelLanes<float>;
template struct ChannelLanes<double>;

} // namespace adderops
