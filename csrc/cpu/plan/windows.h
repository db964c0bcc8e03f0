// Windows over each channel alone, with channels in the lanes: pools, and depthwise convolutions of any
// shape.
#pragma once

#include "cpu/adder/blocks.h"
#include "cpu/plan/steps.h"

namespace adderops::plan {

// The taps of one output that lie inside the source, along one axis.
struct Taps : Range {
  int64_t origin; // the row or column of tap 0, which may be padding

  Taps(const adderops_plan_step &step, int axis, int64_t size, int64_t output)
      : Range{0, step.kernel[axis]}, origin(output * step.stride[axis] - step.padding[axis]) {
    const int64_t dilation = step.dilation[axis];
    if (origin < 0)
      begin = ceil_div(-origin, dilation);
    if (origin + (end - 1) * dilation >= size)
      end = ceil_div(size - origin, dilation);
  }
};

// Writes one row of outputs, `pitch` apart. Each starts as `initial`, takes in its window by
// total = term(total, x, tap, channel), and is stored as finish(total, rows, columns).
template <class T, class Term, class Finish>
void reduce_windows(const adderops_plan_step &step, const Value<T> &source, int64_t n, int64_t h,
                    int64_t width, T *to, int64_t pitch, T initial, const Term term, const Finish finish) {
  constexpr int L = kLanes<T>;
  const Taps rows(step, 0, source.height, h);
  const T *const image = source.at(n, 0, 0);
  const int64_t whole = source.channels / L, rest = source.channels % L, pixel = source.pixel,
                line = source.width * pixel;
  const int64_t down = step.dilation[0] * line, across = step.dilation[1] * pixel,
                kernel_width = step.kernel[1];
  for (int64_t w = 0; w < width; ++w, to += pitch) {
    const Taps columns(step, 1, source.width, w);
    const int64_t origin = rows.origin * line + columns.origin * pixel;
    const auto reduce = [&]<int V>(Int<V>, int64_t vector, int64_t lanes = kLanes<T>) ADDEROPS_INLINED {
      Vec<T> totals[V];
      std::fill_n(totals, V, splat(initial));
      for (int64_t i = rows.begin; i < rows.end; ++i)
        for (int64_t j = columns.begin; j < columns.end; ++j) {
          const T *x = image + (origin + i * down + j * across + vector * L);
          ADDEROPS_UNROLL
          for (int v = 0; v < V; ++v)
            totals[v] = term(totals[v], lanes == L ? load(x + v * L) : load_first(x, lanes),
                             i * kernel_width + j, (vector + v) * L);
        }
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        store_first(to + (vector + v) * L, finish(totals[v], rows, columns), lanes);
    };
    in_blocks<4, 1>(whole, reduce);
    if (rest)
      reduce(Int<1>{}, whole, rest);
  }
}

} // namespace adderops::plan
