// y = bias - sum |x - w|, or where that is accurate, bias - sum w - sum x + 2 sum min(x, w).
//
// A register tile holds a few output channels by a few vectors of pixels. Each step loads the vectors once
// and broadcasts one weight a channel, straight from the caller's tensor.
#include "filters.h"
#include "terms.h"
#include "tile.h"
#include <cstdlib>
namespace adderops {
static int64_t K(const char *n, int64_t d) {
  const char *v = getenv(n);
  return v ? atol(v) : d;
}
namespace {

constexpr int kTileVectors = kRegisters / 8;
// Beside the sums: the pixels, one weight, one temporary and the term's constants.
template <class Term>
constexpr int kTileRows = (kRegisters - kTileVectors - 2 - Term::kConstants) / kTileVectors;
const int64_t kPanel = K("FP", 4);

template <class T> struct Product {
  const T *cells, *weight;
  int64_t filter_stride;
  std::span<const Step> steps;
  const T *window_sums; // of x, to subtract in the expanded form; or null
  const T *initial;     // each channel's starting value, or null to add to `out`
  T *out;
  int64_t out_stride;
};

template <class Term, int R, int V, class T>
__attribute__((noinline)) void register_tiles(const Product<T> &p, int64_t row, int64_t cell, int64_t count) {
  constexpr int L = kLanes<T>;
  const Term term;
  const T *filters[R];
  ADDEROPS_UNROLL
  for (int r = 0; r < R; ++r)
    filters[r] = p.weight + (row + r) * p.filter_stride;
  for (; count > 0; --count, cell += V * L) {
    const T *cells = p.cells + cell;
    Vec<T> sums[R][V] = {};
    const Step *step = p.steps.data(), *end = step + p.steps.size();
    do {
      Vec<T> x[V];
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        x[v] = opaque(load(cells + step->cell + v * L));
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
      window[v] = Term::kExpanded && p.window_sums ? load(p.window_sums + cell + v * L) : Vec<T>{};
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r) {
      T *out = p.out + (row + r) * p.out_stride + cell;
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v) {
        const Vec<T> before = p.initial ? splat(p.initial[row + r]) : load(out + v * L);
        store(out + v * L, Term::kExpanded ? before + (2 * sums[r][v] - window[v]) : before - sums[r][v]);
      }
    }
  }
}

template <class Term, class T> void multiply(const Product<T> &p, int64_t rows, int64_t vectors) {
  const auto panel = [&](auto width, int64_t vector, int64_t count) {
    in_blocks<kTileRows<Term>, 4, 2, 1>(rows, [&](auto height, int64_t row) {
      register_tiles<Term, height, width>(p, row, vector * kLanes<T>, count);
    });
  };
  const int64_t strips = vectors / kTileVectors, together = rows <= kTileRows<Term> ? strips : kPanel;
  for (int64_t strip = 0; strip < strips; strip += together)
    panel(Int<kTileVectors>{}, strip * kTileVectors, std::min(together, strips - strip));
  in_blocks<2, 1>(
      vectors, [&](auto width, int64_t vector) { panel(width, vector, 1); }, strips * kTileVectors);
}

// The sum of each target's window over a chunk: channels first, so that the taps see a single plane.
template <class T> const T *sum_windows(Tile<T> &tile, const Chunk<T> &chunk) {
  constexpr int L = kLanes<T>;
  const int64_t stride = tile.source_map.stride();
  T *planes = tile.scratch[1].template get<T>(stride + tile.vectors * L), *sums = planes + stride;
  const auto add_up = [](int64_t vectors, int64_t count, const auto &addend, T *to) {
    in_blocks<4, 1>(vectors, [&]<int V>(Int<V>, int64_t vector) {
      Vec<T> totals[V] = {};
      for (int64_t i = 0; i < count; ++i) {
        ADDEROPS_UNROLL
        for (int v = 0; v < V; ++v)
          totals[v] += load(addend(i) + (vector + v) * L);
      }
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        store(to + (vector + v) * L, totals[v]);
    });
  };
  add_up(
      tile.source_vectors + 1, chunk.sources.size(), [&](int64_t c) { return chunk.cells + c * stride; },
      planes);
  add_up(tile.vectors, tile.taps, [&](int64_t t) { return planes + chunk.steps[t].cell; }, sums);
  return sums;
}

template <class Term, class T> void run(const Call<T> &call, const T *initial) {
  const Conv &conv = call.conv;
  const Axis y = output_axis(conv, 0), x = output_axis(conv, 1);
  const Plan plan({y, x, conv.batch, conv.groups, conv.in_channels, conv.out_channels, sizeof(T),
                   call.threads(1 + 4.0 / conv.out_channels), Term::kExpanded ? 0.5 : 0.8});
  const Planes rows(y, plan.share_rows), columns(x, plan.share_columns);
  parallel_tasks(call.runtime, plan.threads, plan.tiles() * plan.blocks(), [&](int64_t task) {
    const Block block = plan.block(task / plan.tiles());
    Tile<T> &tile = Tile<T>::of_this_thread();
    tile.lay_out(plan, plan.box(task % plan.tiles()), rows, columns, conv.input, conv.output,
                 conv.weight.channel_stride);
    const int64_t stride = tile.target_map.stride();
    T *out = nullptr;
    tile.sweep(
        plan, block, call.input, conv.in_channels, conv.out_channels,
        [&](Range targets) { out = tile.scratch[0].template get<T>(targets.size() * stride); },
        [&](const Chunk<T> &chunk) {
          const int64_t k = chunk.group * conv.out_channels + block.channels.begin;
          Product<T> p{chunk.cells,
                       call.weight + k * conv.window + chunk.sources.begin * conv.weight.channel_stride,
                       conv.window,
                       {},
                       Term::kExpanded ? sum_windows(tile, chunk) : nullptr,
                       chunk.sources.begin == 0 ? initial + k : nullptr,
                       out + chunk.target * stride,
                       stride};
          in_pieces(chunk.steps, [&](std::span<const Step> steps) {
            p.steps = steps;
            multiply<Term>(p, block.channels.size(), tile.vectors);
            p.window_sums = p.initial = nullptr;
          });
        },
        [&](Range targets) {
          tile.target_map.unpack(out, targets.size(),
                                 call.result + targets.begin * conv.output.channel_stride);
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
