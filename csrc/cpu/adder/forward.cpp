// y = bias - sum |x - w|, or where that is accurate, bias - sum w - sum x + 2 sum min(x, w).
//
// A register tile holds a few output channels by a few vectors of pixels. Each step loads the vectors once
// and broadcasts one weight a channel, straight from the caller's tensor.
#include "filters.h"
#include "sweep.h"
#include "terms.h"

namespace adderops {
namespace {

// The sums, the pixels, one weight, one temporary and the term's constants fill the registers.
constexpr int tile_vectors(int rows) { return kRegisters == 32 ? (rows > 6 ? 3 : 4) : (rows > 2 ? 2 : 4); }
template <class Term> constexpr int kTileRows = kRegisters == 32 ? 8 : Term::kConstants ? 5 : 6;

template <class T> struct Operands {
  const T *window_sums; // of x, to subtract in the expanded form
  const T *initial;     // each row's starting value, or null to add to what is there
};

template <class Term, int R, int V, class T>
__attribute__((noinline)) void register_tiles(const Chunk<T> &chunk, const Operands<T> &in,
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

// The sum of each target's window over a chunk: channels first, so that the taps see a single plane.
template <class T> const T *sum_windows(const Chunk<T> &chunk) {
  constexpr int L = kLanes<T>;
  const Tile<T> &tile = chunk.tile;
  const int64_t stride = tile.source_map.stride();
  T *planes = chunk.scratch.template get<T>(stride + tile.vectors * L), *sums = planes + stride;
  const auto add_up = [](int64_t vectors, int64_t count, const auto &addend, T *to) {
    in_blocks<8, 2, 1>(vectors, [&]<int V>(Int<V>, int64_t vector) {
      Vec<T> totals[V] = {};
      for (int64_t i = 0; i < count; ++i) {
        const T *from = opaque(addend(i) + vector * L);
        ADDEROPS_UNROLL
        for (int v = 0; v < V; ++v)
          totals[v] += load(from + v * L);
      }
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        store(to + (vector + v) * L, totals[v]);
    });
  };
  add_up(
      tile.source_vectors + 1, chunk.sources.size(), [&](int64_t c) { return chunk.cells + c * stride; },
      planes);
  add_up(tile.vectors, tile.taps.size(), [&](int64_t t) { return planes + tile.taps[t].cell; }, sums);
  return sums;
}

template <class Term, class T> void run(const Call<T> &call, const T *initial) {
  const Stencil stencil = Stencil::of_output(call.conv);
  Sweep<T>({call, stencil, call.input, nullptr, call.result, Term::kExpanded ? 0.5 : 0.8})
      .run([&](const Chunk<T> &chunk) {
        const Operands<T> in{Term::kExpanded ? sum_windows(chunk) : nullptr,
                             chunk.sources.begin == 0 ? initial + chunk.first_row : nullptr};
        cover<kTileRows<Term>, tile_vectors>(chunk, call.weight,
                                             [&](auto rows, auto vectors, const auto &...where) {
                                               register_tiles<Term, rows, vectors>(chunk, in, where...);
                                             });
      });
}

} // namespace

template <class T> void PixelLanes<T>::forward(const Call<T> &call) {
  const bool direct = call.direct || call.conv.weight.pixels() > kMaxSteps;
  std::vector<T> initial = direct ? std::vector<T>() : filter_sums_if_expandable(call);
  const bool expanded = !initial.empty();
  initial.resize(call.conv.output.channels);
  for (size_t k = 0; k < initial.size(); ++k)
    initial[k] = (call.operand ? call.operand[k] : 0) - initial[k];
  with_ports<T>([&](auto on_fma) {
    expanded ? run<Minimum<T, on_fma>>(call, initial.data())
             : run<AbsDifference<T, on_fma>>(call, initial.data());
  });
}

template void PixelLanes<float>::forward(const Call<float> &);
template void PixelLanes<double>::forward(const Call<double> &);

} // namespace adderops
