// dw = sum g * slope(x - w), or for the full gradient where that is accurate, sum g x - w sum g.
//
// Here the pixels are the reduction. A register tile holds a few output channels by a few steps, runs over a
// tile's vectors, and then sums its lanes. Each slice of the tiles has its own copy of dw, and the copies are
// added in a fixed order.
#include "filters.h"
#include "sweep.h"
#include "terms.h"

namespace adderops {
namespace {

// Elements in all copies of dw together. A larger weight is split by channels alone.
constexpr int64_t kCopyElements = 1 << 20;

// Stands in for a slope in the expanded form, whose tile keeps no weights and so has room for more sums.
struct Expanded {};

template <class Slope> constexpr bool kIsExpanded = std::is_same_v<Slope, Expanded>;
constexpr int kTileSteps = 4;
template <class Slope> constexpr int kTileRows = (kIsExpanded<Slope> ? 6 : 3) * kRegisters / 32;

template <class T> struct Operands {
  const T *weight, *g_sums;
  T *out; // laid out as `weight` is
};

template <class Slope, int R, int S, class T>
__attribute__((noinline)) void register_tile(const Chunk<T> &chunk, const Operands<T> &in, int64_t row,
                                             const Step *steps) {
  constexpr int L = kLanes<T>;
  const int64_t cells = chunk.tile.vectors * L, filter_stride = chunk.weight_stride;
  chunk.ahead.advance(R * S * chunk.tile.vectors);
  [[maybe_unused]] const Slope slope{};
  [[maybe_unused]] Vec<T> w[R][S];
  const T *weight = in.weight + row * filter_stride, *g_rows[R], *x_rows[S];
  ADDEROPS_UNROLL
  for (int r = 0; r < R; ++r) {
    g_rows[r] = chunk.operand + (row + r) * chunk.stride;
    ADDEROPS_UNROLL
    for (int s = 0; s < S; ++s) {
      x_rows[s] = chunk.cells + steps[s].cell;
      w[r][s] = splat(weight[r * filter_stride + steps[s].weight]);
    }
  }
  Vec<T> sums[ceil_div(R * S, L)][L] = {};
  int64_t cell = 0;
  do {
    // The shorter side stays in registers while the longer one passes.
    constexpr bool kHoldX = S <= R;
    Vec<T> held[kHoldX ? S : R];
    ADDEROPS_UNROLL
    for (int i = 0; i < (kHoldX ? S : R); ++i)
      held[i] = opaque(load((kHoldX ? x_rows : g_rows)[i] + cell));
    ADDEROPS_UNROLL
    for (int j = 0; j < (kHoldX ? R : S); ++j) {
      const Vec<T> passing = opaque(load((kHoldX ? g_rows : x_rows)[j] + cell));
      ADDEROPS_UNROLL
      for (int i = 0; i < (kHoldX ? S : R); ++i) {
        const int r = kHoldX ? j : i, s = kHoldX ? i : j;
        const Vec<T> x = kHoldX ? held[i] : passing, g = kHoldX ? passing : held[i];
        Vec<T> &sum = sums[(r * S + s) / L][(r * S + s) % L];
        if constexpr (kIsExpanded<Slope>)
          sum += g * x;
        else
          sum += g * slope(x - w[r][s]);
      }
    }
  } while ((cell += L) < cells);
  T totals[round_up(R * S, L)];
  ADDEROPS_UNROLL
  for (int i = 0; i < R * S; i += L)
    store(totals + i, sum_each(sums[i / L]));

  // Adds `N` totals from step `s` on, which are neighbours in the weight.
  const auto add = [&]<int N>(Int<N>, int s) {
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r) {
      T *out = in.out + (row + r) * filter_stride + steps[s].weight;
      Vec<T, N> total = load<T, N>(totals + r * S + s);
      if constexpr (kIsExpanded<Slope>)
        total -= load<T, N>(weight + r * filter_stride + steps[s].weight) * in.g_sums[row + r];
      store(out, chunk.first_tile ? total : load<T, N>(out) + total);
    }
  };
  bool neighbours = true;
  ADDEROPS_UNROLL
  for (int s = 1; s < S; ++s)
    neighbours &= steps[s].weight == steps[0].weight + s;
  if (neighbours)
    add(Int<S>{}, 0);
  else
    for (int s = 0; s < S; ++s)
      add(Int<1>{}, s);
}

template <class T> const T *sum_gradients(const Chunk<T> &chunk) {
  T *sums = chunk.scratch.template get<T>(chunk.rows);
  for (int64_t first = 0; chunk.sources.begin == 0 && first < chunk.rows; first += kLanes<T>) {
    const int64_t count = std::min<int64_t>(kLanes<T>, chunk.rows - first);
    Vec<T> totals[kLanes<T>] = {};
    for (int64_t v = 0; v < chunk.tile.vectors; ++v) {
      ADDEROPS_UNROLL
      for (int r = 0; r < kLanes<T>; ++r)
        if (r < count)
          totals[r] += load(chunk.operand + (first + r) * chunk.stride + v * kLanes<T>);
    }
    store_first(sums + first, sum_each(totals), count);
  }
  return sums;
}

template <class Slope, class T> void add_chunk(const Chunk<T> &chunk, const T *weight, T *out) {
  const Operands<T> in{weight + chunk.weight, kIsExpanded<Slope> ? sum_gradients(chunk) : nullptr,
                       out + chunk.weight};
  constexpr int kRows = kTileRows<Slope>;
  in_blocks<kRows, std::min(kRows, 4), std::min(kRows, 2), 1>(chunk.rows, [&](auto height, int64_t row) {
    in_blocks<kTileSteps, 1>(chunk.steps.size(), [&](auto width, int64_t step) {
      register_tile<Slope, height, width>(chunk, in, row, &chunk.steps[step]);
    });
  });
}

} // namespace

template <class T> void PixelLanes<T>::weight_grad(const Call<T> &call) {
  const Conv &conv = call.conv;
  const bool expanded = !call.sign && measure_filters(call).expandable;
  const int64_t size = conv.output.channels * conv.window;
  const Stencil stencil = Stencil::of_output(conv);
  const Sweep<T> sweep(
      {call, stencil, call.input, call.operand, nullptr, {expanded ? 0.5 : 0.8}, 1 + kCopyElements / size});
  thread_local Scratch memory;
  const int64_t spare = (sweep.slices() - 1) * size;
  T *copies = memory.get<T>(spare);
  const auto run = [&]<class Slope>(Slope) {
    sweep.run([&](const Chunk<T> &chunk) {
      add_chunk<Slope>(chunk, call.weight, chunk.slice ? copies + (chunk.slice - 1) * size : call.result);
    });
  };
  expanded ? run(Expanded{}) : with_slope<Identity, T>(call.sign, run);
  const int64_t tasks = ceil_div(spare, kCopyElements / 16);
  parallel_tasks(call.runtime, tasks, tasks, [&](int64_t task) {
    const Range range = part(size, tasks, task, kLanes<T>);
    for (int64_t copy = 0; copy < spare; copy += size)
      for (int64_t i = range.begin; i < range.end; ++i)
        call.result[i] += copies[copy + i];
  });
}

template void PixelLanes<float>::weight_grad(const Call<float> &);
template void PixelLanes<double>::weight_grad(const Call<double> &);

} // namespace adderops
