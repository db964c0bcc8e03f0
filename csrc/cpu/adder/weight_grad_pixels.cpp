// The weight gradient with pixels in the lanes. A register tile holds a few output channels by a few steps,
// runs over a tile's vectors, and then sums its lanes.
#include "weight_grad.h"

namespace adderops {
namespace {

constexpr int tile_steps(int rows) { return rows == 1 && kRegisters == 32 ? 8 : 4; }
template <class Slope> constexpr int kTileRows = (kIsExpanded<Slope> ? 6 : 3) * kRegisters / 32;

template <class Slope, int R, int S, class T>
__attribute__((noinline)) void register_tile(const Chunk<T> &chunk, const Rows<T> &in, int64_t row,
                                             const Step *steps) {
  constexpr int L = kLanes<T>;
  const int64_t cells = chunk.vectors * L, filter_stride = in.stride;
  chunk.ahead.advance(R * S * chunk.vectors);
  const Slope slope{};
  Vec<T> w[R][S];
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
        sum = add_term(slope, sum, g, x, w[r][s]);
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
      store(out, in.overwrite ? total : load<T, N>(out) + total);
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

} // namespace

template <class T> void add_by_pixels(const Chunk<T> &chunk, const Rows<T> &rows) {
  with_form<T>(rows.form, [&]<class Slope>(Slope) {
    constexpr int kRows = kTileRows<Slope>;
    in_even_blocks<kRows, std::min(kRows, 4), std::min(kRows, 3), std::min(kRows, 2), 1>(
        rows.count, [&](auto height, int64_t row) {
          in_blocks<tile_steps(height), 4, 2, 1>(chunk.steps.size(), [&](auto width, int64_t step) {
            register_tile<Slope, height, width>(chunk, rows, row, &chunk.steps[step]);
          });
        });
  });
}

template void add_by_pixels(const Chunk<float> &, const Rows<float> &);
template void add_by_pixels(const Chunk<double> &, const Rows<double> &);

} // namespace adderops
