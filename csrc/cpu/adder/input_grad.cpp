// dx = sum g * slope(w - x), gathered: each input pixel sums over the output channels and taps that read it.
//
// A register tile holds x and dx for a few input channels by a few vectors of pixels. Each step loads the
// vectors of g once and broadcasts one weight a channel. A task does all stride phases of its pixels, since
// they share cache lines.
#include "terms.h"
#include "tile.h"
#include <cstdlib>
namespace adderops {
static int64_t K(const char *n, int64_t d) {
  const char *v = getenv(n);
  return v ? atol(v) : d;
}
namespace {

// With 16 registers x does not fit beside the sums, and is read from the stack.
constexpr int kTileRows = kRegisters == 32 ? 6 : 4;
constexpr int tile_vectors(int rows) { return rows == 1 ? 4 : 2; }
const int64_t kPanel = K("BP", 16);

template <class T> struct Product {
  const T *cells, *weight;
  int64_t channel_stride; // in the weight
  std::span<const Step> steps;
  bool first; // overwrite `out` rather than add to it
  const T *x;
  T *out;
  int64_t stride; // of x and out
};

template <class Slope, bool OnFma, int R, int V, class T>
__attribute__((noinline)) void register_tiles(const Product<T> &p, int64_t row, int64_t cell, int64_t count) {
  constexpr int L = kLanes<T>;
  const Slope slope;
  const T *weights[R];
  ADDEROPS_UNROLL
  for (int r = 0; r < R; ++r)
    weights[r] = p.weight + (row + r) * p.channel_stride;
  for (; count > 0; --count, cell += V * L) {
    const T *cells = p.cells + cell;
    Vec<T> sums[R][V] = {}, x[R][V];
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r) {
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        x[r][v] = load(p.x + (row + r) * p.stride + cell + v * L);
    }
    const Step *step = p.steps.data(), *end = step + p.steps.size();
    do {
      Vec<T> g[V];
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        g[v] = opaque(load(cells + step->cell + v * L));
      ADDEROPS_UNROLL
      for (int r = 0; r < R; ++r) {
        const Vec<T> w = splat(weights[r][step->weight]);
        ADDEROPS_UNROLL
        for (int v = 0; v < V; ++v) // every other subtraction on the multiply-add ports evens out the load
          sums[r][v] += g[v] * slope(OnFma && v % 2 ? w - slope.one * x[r][v] : w - x[r][v]);
      }
    } while (++step != end);
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r) {
      T *out = p.out + (row + r) * p.stride + cell;
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        store(out + v * L, p.first ? sums[r][v] : load(out + v * L) + sums[r][v]);
    }
  }
}

template <class Slope, bool OnFma, class T>
void multiply(const Product<T> &p, int64_t rows, int64_t vectors) {
  const int64_t panel = rows <= kTileRows ? vectors : kPanel;
  for (int64_t first = 0; first < vectors; first += panel)
    in_blocks<kTileRows, 4, 2, 1>(rows, [&](auto height, int64_t row) {
      constexpr int V = tile_vectors(height);
      const int64_t count = std::min(panel, vectors - first), rest = count % V;
      register_tiles<Slope, OnFma, height, V>(p, row, first * kLanes<T>, count / V);
      if (rest)
        register_tiles<Slope, OnFma, height, 1>(p, row, (first + count - rest) * kLanes<T>, rest);
    });
}

// The phase with the most taps, lengthened to the one with the most pixels.
Axis widest(const std::vector<Axis> &phases) {
  Axis axis = std::ranges::max(phases, {}, [](const Axis &phase) { return phase.taps.size(); });
  for (const Axis &phase : phases)
    axis.targets = std::max(axis.targets, phase.targets);
  return axis;
}

std::vector<Planes> planes_of(const std::vector<Axis> &phases, bool share) {
  std::vector<Planes> planes;
  for (const Axis &phase : phases)
    planes.emplace_back(phase, share);
  return planes;
}

template <class Slope, bool OnFma, class T>
void run_phase(const Call<T> &call, const Plan &plan, const Block &block, Tile<T> &tile) {
  const Conv &conv = call.conv;
  const int64_t stride = tile.target_map.stride();
  T *x = nullptr, *out = nullptr;
  tile.sweep(
      plan, block, call.operand, conv.out_channels, conv.in_channels,
      [&](Range targets) {
        x = tile.scratch[0].template get<T>(2 * targets.size() * stride), out = x + targets.size() * stride;
        tile.target_map.pack(call.input + targets.begin * conv.input.channel_stride, targets.size(), x);
      },
      [&](const Chunk<T> &chunk) {
        const int64_t k = chunk.group * conv.out_channels + chunk.sources.begin;
        Product<T> p{chunk.cells,
                     call.weight + k * conv.window + block.channels.begin * conv.weight.channel_stride,
                     conv.weight.channel_stride,
                     {},
                     chunk.sources.begin == 0,
                     x + chunk.target * stride,
                     out + chunk.target * stride,
                     stride};
        in_pieces(chunk.steps, [&](std::span<const Step> steps) {
          p.steps = steps;
          multiply<Slope, OnFma>(p, block.channels.size(), tile.vectors);
          p.first = false;
        });
      },
      [&](Range targets) {
        tile.target_map.unpack(out, targets.size(), call.result + targets.begin * conv.input.channel_stride);
      });
}

} // namespace

template <class T> void PixelLanes<T>::input_grad(const Call<T> &call) {
  const Conv &conv = call.conv;
  const std::vector<Axis> y = input_phases(conv, 0), x = input_phases(conv, 1);
  clear_if_uncovered(call, y, x);
  if (y.empty() || x.empty())
    return;
  const Plan plan({widest(y), widest(x), conv.batch, conv.groups, conv.out_channels, conv.in_channels,
                   sizeof(T), call.threads(1.5 + 4.0 / conv.in_channels), 0.75});
  const std::vector<Planes> row_phases = planes_of(y, plan.share_rows);
  const std::vector<Planes> column_phases = planes_of(x, plan.share_columns);
  parallel_tasks(call.runtime, plan.threads, plan.tiles() * plan.blocks(), [&](int64_t task) {
    const Block block = plan.block(task / plan.tiles());
    const Box box = plan.box(task % plan.tiles());
    Tile<T> &tile = Tile<T>::of_this_thread();
    for (const Planes &rows : row_phases)
      for (const Planes &columns : column_phases)
        if (tile.lay_out(plan, box, rows, columns, conv.output, conv.input, conv.window))
          with_slope<HardTanh, T>(call.sign, [&]<class Slope>(Slope) {
            with_ports<T>(
                [&](auto on_fma) { run_phase<Slope, on_fma && kRegisters == 32>(call, plan, block, tile); });
          });
  });
}

template void PixelLanes<float>::input_grad(const Call<float> &);
template void PixelLanes<double>::input_grad(const Call<double> &);

} // namespace adderops
