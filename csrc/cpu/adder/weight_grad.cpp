// dw = sum g * slope(x - w), or for the full gradient where that is accurate, sum g x - w sum g.
//
// Here the pixels are the reduction. A register tile holds a few output channels by a few steps, runs over a
// tile's vectors, and then sums its lanes. Each slice of the tiles has its own copy of dw, and the copies are
// added in a fixed order.
#include "filters.h"
#include "terms.h"
#include "tile.h"

namespace adderops {
namespace {

// Elements in all copies of dw together. A larger weight is split by channels alone.
constexpr int64_t kCopyElements = 1 << 20;

// Stands in for a slope in the expanded form, whose tile keeps no weights and so has room for more sums.
struct Expanded {};

template <class Slope> constexpr bool kIsExpanded = std::is_same_v<Slope, Expanded>;
template <class Slope> constexpr int kTileRows = kRegisters == 32 ? (kIsExpanded<Slope> ? 6 : 4) : 4;
template <class Slope>
constexpr int kTileSteps = kRegisters == 32 ? (kIsExpanded<Slope> ? 4 : 3) : (kIsExpanded<Slope> ? 3 : 2);

template <class T> struct Product {
  const T *cells, *g, *g_sums;
  int64_t g_stride, vectors;
  const T *weight;
  T *out; // laid out as `weight` is
  int64_t filter_stride;
  bool first; // overwrite `out` rather than add to it
};

template <class Slope, int R, int S, class T>
__attribute__((noinline)) void register_tile(const Product<T> &p, int64_t row, const Step *steps) {
  constexpr int L = kLanes<T>;
  [[maybe_unused]] const Slope slope{};
  const T *weight = p.weight + row * p.filter_stride, *g_rows[R], *x_rows[S];
  [[maybe_unused]] Vec<T> w[R][S];
  ADDEROPS_UNROLL
  for (int r = 0; r < R; ++r) {
    g_rows[r] = p.g + (row + r) * p.g_stride;
    ADDEROPS_UNROLL
    for (int s = 0; s < S; ++s) {
      x_rows[s] = p.cells + steps[s].cell;
      w[r][s] = splat(weight[r * p.filter_stride + steps[s].weight]);
    }
  }
  Vec<T> sums[ceil_div(R * S, L)][L] = {};
  int64_t cell = 0;
  do {
    Vec<T> x[S];
    ADDEROPS_UNROLL
    for (int s = 0; s < S; ++s)
      x[s] = opaque(load(x_rows[s] + cell));
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vec<T> g = opaque(load(g_rows[r] + cell));
      ADDEROPS_UNROLL
      for (int s = 0; s < S; ++s) {
        Vec<T> &sum = sums[(r * S + s) / L][(r * S + s) % L];
        if constexpr (kIsExpanded<Slope>)
          sum += g * x[s];
        else
          sum += g * slope(x[s] - w[r][s]);
      }
    }
  } while ((cell += L) < p.vectors * L);
  T totals[round_up(R * S, L)];
  ADDEROPS_UNROLL
  for (int i = 0; i < R * S; i += L)
    store(totals + i, sum_each(sums[i / L]));
  T *out = p.out + row * p.filter_stride;
  ADDEROPS_UNROLL
  for (int r = 0; r < R; ++r) {
    ADDEROPS_UNROLL
    for (int s = 0; s < S; ++s) {
      const int64_t at = r * p.filter_stride + steps[s].weight;
      const T total = totals[r * S + s] - (kIsExpanded<Slope> ? weight[at] * p.g_sums[row + r] : 0);
      out[at] = p.first ? total : out[at] + total;
    }
  }
}

template <class Slope, class T>
void run_tile(const Call<T> &call, const Plan &plan, const Block &block, Tile<T> &tile, T *out, bool first) {
  const Conv &conv = call.conv;
  const int64_t stride = tile.target_map.stride();
  T *g = nullptr, *g_sums = nullptr;
  tile.sweep(
      plan, block, call.input, conv.in_channels, conv.out_channels,
      [&](Range targets) {
        g = tile.scratch[0].template get<T>(targets.size() * (stride + 1)),
        g_sums = g + targets.size() * stride;
        tile.target_map.pack(call.operand + targets.begin * conv.output.channel_stride, targets.size(), g);
        for (int64_t k = 0; kIsExpanded<Slope> && k < targets.size(); ++k) {
          Vec<T> total{};
          for (int64_t v = 0; v < tile.vectors; ++v)
            total += load(g + k * stride + v * kLanes<T>);
          g_sums[k] = sum(total);
        }
      },
      [&](const Chunk<T> &chunk) {
        const int64_t at = (chunk.group * conv.out_channels + block.channels.begin) * conv.window +
                           chunk.sources.begin * conv.weight.channel_stride;
        const Product<T> p{chunk.cells,
                           g + chunk.target * stride,
                           g_sums + chunk.target,
                           stride,
                           tile.vectors,
                           call.weight + at,
                           out + at,
                           conv.window,
                           first};
        in_blocks<kTileRows<Slope>, 4, 2, 1>(block.channels.size(), [&](auto height, int64_t row) {
          in_blocks<kTileSteps<Slope>, 1>(chunk.steps.size(), [&](auto width, int64_t step) {
            register_tile<Slope, height, width>(p, row, &chunk.steps[step]);
          });
        });
      },
      [](Range) {});
}

} // namespace

template <class T> void PixelLanes<T>::weight_grad(const Call<T> &call) {
  const Conv &conv = call.conv;
  const bool expanded = !call.sign && !filter_sums_if_expandable(call).empty();
  const int64_t size = conv.output.channels * conv.window,
                threads = call.threads(1 + 4.0 / conv.out_channels);
  const int64_t max_slices = std::clamp(kCopyElements / size / threads, int64_t(0), int64_t(8)) * threads;
  const Axis y = output_axis(conv, 0), x = output_axis(conv, 1);
  const Plan plan({y, x, conv.batch, conv.groups, conv.in_channels, conv.out_channels, sizeof(T), threads,
                   expanded ? 0.5 : 0.8, std::max<int64_t>(max_slices, 1)});
  const Planes rows(y, plan.share_rows), columns(x, plan.share_columns);
  const int64_t slices = std::clamp(max_slices, int64_t(1), plan.tiles());
  thread_local Scratch memory;
  T *copies = memory.get<T>((slices - 1) * size);
  parallel_tasks(call.runtime, threads, slices * plan.blocks(), [&](int64_t task) {
    const Block block = plan.block(task / slices);
    const int64_t slice = task % slices;
    const Range tiles = part(plan.tiles(), slices, slice);
    T *out = slice ? copies + (slice - 1) * size : call.result;
    Tile<T> &tile = Tile<T>::of_this_thread();
    for (int64_t t = tiles.begin; t < tiles.end; ++t) {
      tile.lay_out(plan, plan.box(t), rows, columns, conv.input, conv.output, conv.weight.channel_stride);
      const auto run = [&]<class Slope>(Slope) {
        run_tile<Slope>(call, plan, block, tile, out, t == tiles.begin);
      };
      expanded ? run(Expanded{}) : with_slope<Identity, T>(call.sign, run);
    }
  });
  const int64_t tasks = ceil_div((slices - 1) * size, kCopyElements / 16);
  parallel_tasks(call.runtime, threads, tasks, [&](int64_t task) {
    const Range range = part(size, tasks, task, kLanes<T>);
    for (const T *copy = copies; copy < copies + (slices - 1) * size; copy += size)
      for (int64_t i = range.begin; i < range.end; ++i)
        call.result[i] += copy[i];
  });
}

template void PixelLanes<float>::weight_grad(const Call<float> &);
template void PixelLanes<double>::weight_grad(const Call<double> &);

} // namespace adderops
