// The weight gradient with neighbouring weights in the lanes, so that no lanes are left to sum at the end.
//
// A register tile holds a few output channels by a few vectors of the window, and broadcasts one g for each
// channel and pixel. All rows pass over the same slab of x, which stays in the first-level cache.
#include "weight_grad.h"

namespace adderops {
namespace {

// A single row needs more vectors to hide the latency of its additions.
constexpr int kSlabVectors = 3, kLoneRowVectors = kRegisters / 4;
constexpr int64_t kSlabBytes = 24 << 10;
template <class Slope> constexpr int kTileRows = (kIsExpanded<Slope> ? 8 : 4) * kRegisters / 32;

template <class T> struct Slab {
  Windows<T> windows;
  T *sums;          // as [row][run]
  bool first, last; // among the slabs of these runs
};

template <class Slope, int R, int V, class T>
__attribute__((noinline)) void register_tile(const Slab<T> &slab, const Rows<T> &rows, int64_t row) {
  constexpr int L = kLanes<T>;
  const Slope slope{};
  const auto &[runs, pixels, x_origin, g_origin, g_stride] = slab.windows;
  const T *x_runs[V], *g_rows[R];
  Vec<T> sums[R][V] = {}, w[R][V] = {};
  ADDEROPS_UNROLL
  for (int v = 0; v < V; ++v) {
    x_runs[v] = opaque(x_origin + runs[v].source);
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r) {
      const int64_t at = (row + r) * rows.stride + runs[v].weight;
      if constexpr (!kIsExpanded<Slope>)
        w[r][v] = load_first(rows.weight + at, runs[v].lanes);
      if (slab.last) { // filters lie too far apart for the processor's own prefetcher
        prefetch(uintptr_t(rows.weight + at) + (R * rows.stride + L - 1) * sizeof(T));
        prefetch(uintptr_t(rows.out + at) + (L - 1) * sizeof(T));
      }
    }
  }
  ADDEROPS_UNROLL
  for (int r = 0; r < R; ++r)
    g_rows[r] = opaque(g_origin + (row + r) * g_stride);
  for (const auto [source, target] : pixels) {
    Vec<T> x[V];
    ADDEROPS_UNROLL
    for (int v = 0; v < V; ++v)
      x[v] = opaque(load(x_runs[v] + source));
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vec<T> g = splat(g_rows[r][target]);
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        sums[r][v] = add_term(slope, sums[r][v], g, x[v], w[r][v]);
    }
  }
  T *kept = slab.sums + row * V * L;
  ADDEROPS_UNROLL
  for (int i = 0; i < R * V; ++i)
    store(kept + i * L, slab.first ? sums[i / V][i % V] : load(kept + i * L) + sums[i / V][i % V]);
}

// Adds the finished sums of some rows to the gradient.
template <class T> void finish(const Slab<T> &slab, const Rows<T> rows, Range range) {
  const int64_t vectors = slab.windows.runs.size();
  for (int64_t v = 0; v < vectors; ++v) {
    const Run run = slab.windows.runs[v];
    for (int64_t row = range.begin; row < range.end; ++row) {
      const int64_t at = row * rows.stride + run.weight;
      Vec<T> total = load(slab.sums + (row * vectors + v) * kLanes<T>);
      if (rows.form == Form::kExpanded)
        total -= load_first(rows.weight + at, run.lanes) * rows.g_sums[row];
      store_first(rows.out + at, rows.overwrite ? total : load_first(rows.out + at, run.lanes) + total,
                  run.lanes);
    }
  }
}

template <class Slope, int V, class T>
void add_slab(const Slab<T> &slab, const Rows<T> &rows, Lookahead &ahead) {
  constexpr int kRows = V > kSlabVectors ? 1 : kTileRows<Slope>;
  const auto tile = [&]<int R>(Int<R>, int64_t row) {
    ahead.advance(R * V * slab.windows.pixels.size());
    register_tile<Slope, R, V>(slab, rows, row);
    if (slab.last)
      finish(slab, rows, {row, row + R});
  };
  in_even_blocks<kRows, std::min(kRows, 4), std::min(kRows, 3), std::min(kRows, 2), 1>(rows.count, tile);
}

} // namespace

template <class T>
void add_by_windows(const Windows<T> &windows, const Rows<T> &rows, Lookahead &ahead, Scratch &scratch) {
  const int64_t runs = windows.runs.size(), pixels = windows.pixels.size();
  T *sums = scratch.get<T>(std::max<int64_t>(rows.count * kSlabVectors, kLoneRowVectors) * kLanes<T>);
  const auto add = [&]<int V>(Int<V>, int64_t run) {
    const int64_t pieces = ceil_div(pixels, kSlabBytes / (kSlabVectors * kVectorBytes));
    for (int64_t index = 0; index < pieces; ++index) {
      const Range piece = part(pixels, pieces, index);
      Slab<T> slab{windows, sums, index == 0, index + 1 == pieces};
      slab.windows.runs = windows.runs.subspan(run, V);
      slab.windows.pixels = windows.pixels.subspan(piece.begin, piece.size());
      with_form<T>(rows.form, [&]<class Slope>(Slope) { add_slab<Slope, V>(slab, rows, ahead); });
    }
  };
  int64_t run = 0;
  for (; rows.count == 1 && run + kLoneRowVectors <= runs; run += kLoneRowVectors)
    add(Int<kLoneRowVectors>{}, run);
  in_even_blocks<kSlabVectors, 2, 1>(runs, add, run);
}

template void add_by_windows(const Windows<float> &, const Rows<float> &, Lookahead &, Scratch &);
template void add_by_windows(const Windows<double> &, const Rows<double> &, Lookahead &, Scratch &);

} // namespace adderops
