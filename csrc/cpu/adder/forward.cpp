// y = bias - sum |x - w|, or where that is accurate, bias - sum w - sum x + 2 sum min(x, w).
//
// A register tile holds a few output channels by a few vectors of pixels. Each step loads the vectors once
// and broadcasts one weight a channel, straight from the caller's tensor.
#include "filters.h"
#include "shifted_rows.h"
#include "skipping.h"
#include "sweep.h"
#include "terms.h"
#include "window_sums.h"

namespace adderops {
namespace {

// The sums, the pixels, one weight, one temporary and the term's constants fill the registers.
constexpr int tile_vectors(int rows) {
  return kRegisters == 32 ? (rows > 6 ? 3 : rows > 2 ? 4 : 8) : (rows > 3 ? 2 : rows > 2 ? 3 : 4);
}
template <class Term> constexpr int kTileRows = kRegisters == 32 ? 8 : Term::kConstants ? 5 : 6;

template <class Term, int R, int V, class T>
__attribute__((noinline)) void register_tiles(const Chunk<T> &chunk, const Totals<T> &in,
                                              const Strip<T> &strip, int64_t cell, int64_t count) {
  const auto [row, first, steps, weight, weight_stride] = strip;
  constexpr int L = kLanes<T>;
  const Term term;
  const T *filters[R];
  ADDEROPS_UNROLL
  for (int r = 0; r < R; ++r)
    filters[r] = weight + r * weight_stride;
  for (; count > 0; --count, cell += V * L) {
    chunk.ahead.advance(R * V * steps.size());
    const T *cells = chunk.cells + cell;
    Vec<T> sums[R][V] = {};
    const Step *step = steps.data(), *end = step + steps.size();
    do {
      const T *pixels = opaque(cells + step->cell);
      Vec<T> x[V];
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        x[v] = opaque(load(pixels + v * L));
      ADDEROPS_UNROLL
      for (int r = 0; r < R; ++r) {
        const Vec<T> w = splat(filters[r][step->weight]);
        ADDEROPS_UNROLL
        for (int v = 0; v < V; ++v)
          sums[r][v] = term(sums[r][v], x[v], w);
      }
    } while (++step != end);
    Vec<T> window[V];
    ADDEROPS_UNROLL
    for (int v = 0; v < V; ++v)
      window[v] = Term::kExpanded && first ? load(in.window_sums + cell + v * L) : Vec<T>{};
    T *out = opaque(chunk.out + row * chunk.stride + cell);
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r, out += chunk.stride) {
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v) {
        const Vec<T> before = first && in.initial ? splat(in.initial[row + r]) : load(out + v * L);
        store(out + v * L, Term::kExpanded ? before + (2 * sums[r][v] - window[v]) : before - sums[r][v]);
      }
    }
  }
}

template <class Term, class T>
void run(const Call<T> &call, const Sweep<T> &sweep, const T *initial, bool skipping) {
  const auto add = [&](const Chunk<T> &chunk, const Totals<T> &totals) {
    cover<kTileRows<Term>, tile_vectors>(chunk, call.weight,
                                         [&](auto rows, auto vectors, const auto &...where) {
                                           register_tiles<Term, rows, vectors>(chunk, totals, where...);
                                         });
  };
  const std::vector<T> zeros(Term::kExpanded ? 0 : call.conv.weight.size[1]);
  sweep.run([&](const Chunk<T> &chunk) {
    const WindowSums<T> windows = Term::kExpanded ? sum_windows(chunk) : WindowSums<T>{};
    const Totals<T> totals{windows.sums, chunk.sources.begin == 0 ? initial + chunk.first_row : nullptr};
    if (skipping && windows.non_negative)
      add_minima_skipping(chunk, call.weight, totals);
    else if (!Term::kExpanded && shifting_pays(chunk))
      with_shifted_rows(chunk, totals.initial,
                        [&](const Chunk<T> &split) { add(split, {nullptr, zeros.data()}); });
    else
      add(chunk, totals);
  });
}

} // namespace

template <class T> void PixelLanes<T>::forward(const Call<T> &call) {
  const Conv &conv = call.conv;
  const Stencil stencil = Stencil::of_output(conv);
  if (SourceLanes<T>::try_forward(call, stencil))
    return;
  Filters<T> filters = call.direct || conv.weight.pixels() > kMaxSteps ? Filters<T>() : measure_filters(call);
  if constexpr (kHasFilterLanes<T>)
    if (filters.expandable && FilterLanes::suits(conv, true))
      return FilterLanes::forward(call);
  std::vector<T> initial = std::move(filters.sums);
  initial.resize(conv.output.channels);
  for (size_t k = 0; k < initial.size(); ++k)
    initial[k] = (call.operand ? call.operand[k] : 0) - initial[k];

  const auto sweep_at = [&](TermCost cost) {
    return Sweep<T>({call, stencil, call.input, nullptr, call.result, cost});
  };
  with_ports<T>([&](auto on_fma) {
    if (!filters.expandable)
      return run<AbsDifference<T, on_fma>>(call, sweep_at({0.8}), initial.data(), false);
    const Sweep<T> dense = sweep_at({0.55});
    if (kSkippingPays && conv.batch * conv.output.pixels() >= kMinSkippingVectors * kLanes<T> &&
        std::ranges::none_of(sample(call.input, conv.input.elements(conv.batch)),
                             [](T x) { return std::signbit(x); })) {
      const auto weights = sample(call.weight, conv.weight.elements(conv.output.channels));
      const double positive =
          double(std::ranges::count_if(weights, [](T w) { return w > 0; })) / weights.size();
      if (const Sweep<T> sparse = sweep_at({0.1 + 0.55 * positive, 2.5}); sparse.cycles() < dense.cycles())
        return run<Minimum<T, on_fma>>(call, sparse, initial.data(), true);
    }
    run<Minimum<T, on_fma>>(call, dense, initial.data(), false);
  });
}

template void PixelLanes<float>::forward(const Call<float> &);
template void PixelLanes<double>::forward(const Call<double> &);

} // namespace adderops
