// Feeds the weight gradient from channels-last tensors as they lie.
#include "copies.h"
#include "weight_grad.h"

namespace adderops {
namespace {

template <class T> struct Workspace {
  typename WindowWalk<T>::Workspace walk;
  std::vector<Run> runs;
  Scratch g_sums, sums;
};

template <class T>
const T *sum_gradients(const T *g, std::span<const Pixel> pixels, int64_t rows, Scratch &memory) {
  constexpr int64_t L = kLanes<T>;
  T *sums = memory.get<T>(round_up(rows, L));
  for (int64_t row = 0; row < rows; row += L) {
    const int64_t lanes = std::min(L, rows - row);
    Vec<T> totals[4] = {};
    in_blocks<4, 1>(pixels.size(), [&]<int P>(Int<P>, int64_t first) {
      ADDEROPS_UNROLL
      for (int p = 0; p < P; ++p)
        totals[p] += load_first(g + pixels[first + p].target + row, lanes);
    });
    store(sums + row, (totals[0] + totals[1]) + (totals[2] + totals[3]));
  }
  return sums;
}

} // namespace

template <class T> bool try_in_place(const Call<T> &call, const Stencil &stencil, Form form) {
  constexpr int64_t L = kLanes<T>, kSlicesPerThread = 4, kRowUnit = 8;
  const Conv &conv = call.conv;
  const auto by_pixel = [](const Image &image) { return image.channels == 1 || image.channel_stride == 1; };
  if (!by_pixel(conv.input) || !by_pixel(conv.weight) || !by_pixel(conv.output))
    return false;
  const int64_t threads = call.threads(1 + 4.0 / conv.out_channels), most = Copies<T>::most(conv);
  const WindowWalk<T> walk(conv, stencil, call.input, std::min(most, threads));
  // Rough cycles for one group of one pixel.
  const int64_t run =
      conv.in_channels * (conv.groups == 1 && conv.dilation[1] == 1 ? conv.weight.size[1] : 1);
  const int64_t rows = conv.out_channels, vectors = conv.window / run * ceil_div(run, L);
  const double transposed = 1.0 * conv.input.elements(1) / conv.output.pixels() / conv.groups + rows;
  // A small tile waits for its additions.
  const double tiles = rows == 1 ? vectors / 8 + ceil_div(vectors % 8, 3) : ceil_div(vectors, 3);
  if (!(std::max(kCycles.by_windows * (vectors + 0.5) * (rows + 0.5), 5 * tiles) +
            walk.copy_cycles() / conv.groups <
        (kCycles.by_pixels * conv.window * (rows + 3) + kCycles.pack * transposed) / L))
    return false;

  int64_t slices =
      std::min({walk.tiles(), most, std::max(kSlicesPerThread * threads, walk.tiles() / kMaxSliceTiles)});
  if (slices > threads)
    slices -= slices % threads;
  const bool even = slices % threads == 0 && (walk.tiles() % slices == 0 || walk.tiles() >= 8 * threads);
  const int64_t blocks = std::min(even ? 1 : threads, ceil_div(conv.output.channels, kRowUnit));
  const Copies<T> copies(call, slices);
  parallel_tasks(call.runtime, threads, slices * blocks, [&](int64_t task) {
    thread_local Workspace<T> work;
    const Range tiles = part(walk.tiles(), slices, task % slices);
    const Range channels = part(conv.output.channels, blocks, task / slices, kRowUnit);
    for (int64_t t = tiles.begin; t < tiles.end; ++t) {
      const typename WindowWalk<T>::Tile tile(walk, t, work.walk);
      work.runs.clear();
      for (const Axis::Tap &i : stencil.rows.phases[0].taps)
        for (const Axis::Tap &j : stencil.columns.phases[0].taps)
          append<T>(work.runs, tile.offset(i, j), i.weight + j.weight, conv.in_channels);
      tile.look_ahead({call.operand}, channels.size() * work.runs.size());
      const auto pixels = tile.pixels(stencil.rows.phases[0], stencil.columns.phases[0]);
      const T *g_sums = form == Form::kExpanded ? sum_gradients(call.operand + channels.begin, pixels,
                                                                channels.size(), work.g_sums)
                                                : nullptr;
      for (int64_t k = channels.begin, count; k < channels.end; k += count) {
        const int64_t group = k / rows, at = k * conv.window;
        count = std::min(channels.end, (group + 1) * rows) - k;
        add_by_windows<T>({work.runs, pixels, tile.source() + group * conv.in_channels, call.operand + k, 1},
                          {form, count, conv.window, call.weight + at,
                           g_sums ? g_sums + k - channels.begin : nullptr, copies.of(task % slices) + at,
                           t == tiles.begin},
                          work.walk.ahead, work.sums);
      }
    }
  });
  copies.add_up();
  return true;
}

template bool try_in_place(const Call<float> &, const Stencil &, Form);
template bool try_in_place(const Call<double> &, const Stencil &, Form);

} // namespace adderops
