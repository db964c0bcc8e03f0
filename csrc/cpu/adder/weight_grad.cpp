// dw = sum g * slope(x - w), or for the full gradient where that is accurate, sum g x - w sum g.
//
// Here the pixels are the reduction. Each slice of the tiles has its own copy of dw, and the copies are added
// in a fixed order. This file finds the operands, and chooses what the lanes hold.
#include "weight_grad.h"

#include "filters.h"
#include "shifted_rows.h"
#include "sweep.h"

namespace adderops {
namespace {

// Elements in all copies of dw together. A larger weight is split by channels alone.
constexpr int64_t kCopyElements = 1 << 20;

template <class T> class Copies {
public:
  static int64_t most(const Conv &conv) { return 1 + kCopyElements / (conv.output.channels * conv.window); }

  Copies(const Call<T> &call, int64_t count) : call_(call), spare_((count - 1) * size_) {
    thread_local Scratch memory;
    copies_ = memory.get<T>(spare_);
  }

  T *of(int64_t slice) const { return slice ? copies_ + (slice - 1) * size_ : call_.result; }

  void add_up() const {
    const int64_t tasks = ceil_div(spare_, kCopyElements / 16);
    parallel_tasks(call_.runtime, tasks, tasks, [&](int64_t task) {
      const Range range = part(size_, tasks, task, kLanes<T>);
      for (int64_t copy = 0; copy < spare_; copy += size_)
        for (int64_t i = range.begin; i < range.end; ++i)
          call_.result[i] += copies_[copy + i];
    });
  }

private:
  const Call<T> &call_;
  const int64_t size_ = call_.conv.output.channels * call_.conv.window, spare_;
  T *copies_;
};

template <class T> struct Workspace {
  typename WindowWalk<T>::Workspace walk;
  std::vector<Run> runs;
  std::vector<Pixel> pixels;
  Scratch g_sums, sums;
};

template <class T> Workspace<T> &workspace() {
  thread_local Workspace<T> work;
  return work;
}

// Appends `count` elements to the runs, filling the last one if they follow it.
template <class T> void append(std::vector<Run> &runs, int64_t source, int64_t weight, int64_t count) {
  while (count > 0) {
    const Run *last = runs.empty() ? nullptr : &runs.back();
    if (!last || last->lanes == kLanes<T> || last->source + last->lanes != source ||
        last->weight + last->lanes != weight)
      runs.push_back({source, weight, 0});
    const int64_t taken = std::min(count, kLanes<T> - runs.back().lanes);
    runs.back().lanes += taken, source += taken, weight += taken, count -= taken;
  }
}

// From packed tiles.

template <class T> const T *sum_gradients(const Chunk<T> &chunk) {
  T *sums = chunk.scratch.template get<T>(chunk.rows);
  for (int64_t first = 0; chunk.sources.begin == 0 && first < chunk.rows; first += kLanes<T>) {
    const int64_t count = std::min<int64_t>(kLanes<T>, chunk.rows - first);
    Vec<T> totals[kLanes<T>] = {};
    for (int64_t v = 0; v < chunk.vectors; ++v) {
      ADDEROPS_UNROLL
      for (int r = 0; r < kLanes<T>; ++r)
        if (r < count)
          totals[r] += load(chunk.operand + (first + r) * chunk.stride + v * kLanes<T>);
    }
    store_first(sums + first, sum_each(totals), count);
  }
  return sums;
}

template <class T> void transpose_run(const Chunk<T> &chunk, const Run &run, T *to, int64_t stride) {
  constexpr int L = kLanes<T>;
  int64_t offsets[L];
  for (int i = 0; i < L; ++i) // spare lanes repeat a step, and are never stored
    offsets[i] = chunk.steps[run.source + std::min<int64_t>(i, run.lanes - 1)].cell;
  for (int64_t cell = 0; cell < chunk.vectors * L; cell += L) {
    Vec<T> square[L];
    ADDEROPS_UNROLL
    for (int i = 0; i < L; ++i)
      square[i] = load(chunk.cells + offsets[i] + cell);
    transpose(square);
    ADDEROPS_UNROLL
    for (int i = 0; i < L; ++i, to += stride)
      store(to, square[i]);
  }
}

// With few pixels, transposing the steps into the lanes costs less than summing lanes. Returns whether it
// did.
template <class T> bool add_transposed(const Chunk<T> &chunk, const Rows<T> &rows) {
  constexpr int64_t L = kLanes<T>, kMaxCells = 384,
                    kRunsAtOnce = 9; // together a fifth of a second-level cache
  constexpr double kTransposeCycles = 6;
  const Tile<T> &tile = chunk.tile;
  const int64_t cells = chunk.vectors * L, steps = chunk.steps.size(),
                lines = ceil_div(tile.cells, tile.pitch);
  const auto pays = [&](double runs) {
    return runs * (kCycles.by_windows * lines * tile.width + kTransposeCycles * cells / rows.count +
                   kCycles.sum) <
           steps * (kCycles.by_pixels * chunk.vectors + kCycles.sum);
  };
  if (cells > kMaxCells || steps <= L || !pays(ceil_div(steps, L)))
    return false;
  Workspace<T> &work = workspace<T>();
  work.runs.clear(), work.pixels.clear();
  for (int64_t s = 0; s < steps; ++s)
    append<T>(work.runs, s, chunk.steps[s].weight, 1);
  if (!pays(work.runs.size()))
    return false;
  for (int64_t line = 0; line < tile.cells; line += tile.pitch)
    for (int64_t cell = line; cell < line + tile.width; ++cell)
      work.pixels.push_back({cell * kRunsAtOnce * L, cell});
  T *x = chunk.slab.template get<T>(cells * kRunsAtOnce * L);
  const int64_t size = work.runs.size(), pieces = ceil_div(size, kRunsAtOnce);
  for (int64_t index = 0; index < pieces; ++index) {
    const Range piece = part(size, pieces, index);
    const std::span runs = std::span(work.runs).subspan(piece.begin, piece.size());
    for (int64_t i = 0; i < piece.size(); ++i) {
      transpose_run(chunk, runs[i], x + i * L, kRunsAtOnce * L);
      runs[i].source = i * L;
    }
    add_by_windows({runs, work.pixels, x, chunk.operand, chunk.stride}, rows, chunk.ahead, work.sums);
  }
  return true;
}

template <class T> void from_packed_tiles(const Call<T> &call, const Stencil &stencil, Form form) {
  // A register tile's rows of g stay in the first-level cache.
  const TermCost cost{form == Form::kExpanded ? 0.5 : 0.8, kCycles.sum, 1088};
  const Sweep<T> sweep({call, stencil, call.input, call.operand, nullptr, cost, Copies<T>::most(call.conv)});
  const Copies<T> copies(call, sweep.slices());
  const auto rows_of = [&](const Chunk<T> &chunk) {
    return Rows<T>{form,
                   chunk.rows,
                   chunk.weight_stride,
                   call.weight + chunk.weight,
                   form == Form::kExpanded ? sum_gradients(chunk) : nullptr,
                   copies.of(chunk.slice) + chunk.weight,
                   chunk.first_tile};
  };
  sweep.run([&](const Chunk<T> &chunk) {
    // The expanded form keeps its sums of g from chunk to chunk.
    if (form != Form::kExpanded && shifting_pays(chunk))
      with_shifted_rows<T>(chunk, nullptr,
                           [&](const Chunk<T> &split) { add_by_pixels(split, rows_of(split)); });
    else if (const Rows<T> rows = rows_of(chunk); !add_transposed(chunk, rows))
      add_by_pixels(chunk, rows);
  });
  copies.add_up();
}

// From channels-last tensors in place.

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

template <class T, class Offset>
void list_runs(const Conv &conv, const Stencil &stencil, const Offset &offset, std::vector<Run> &runs) {
  runs.clear();
  for (const Axis::Tap &i : stencil.rows.phases[0].taps)
    for (const Axis::Tap &j : stencil.columns.phases[0].taps)
      append<T>(runs, offset(i, j), i.weight + j.weight, conv.in_channels);
}

// Returns false, having done nothing, if packed tiles would be faster.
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
    Workspace<T> &work = workspace<T>();
    const Range tiles = part(walk.tiles(), slices, task % slices);
    const Range channels = part(conv.output.channels, blocks, task / slices, kRowUnit);
    for (int64_t t = tiles.begin; t < tiles.end; ++t) {
      const typename WindowWalk<T>::Tile tile(walk, t, work.walk);
      list_runs<T>(conv, stencil, [&](auto &i, auto &j) { return tile.offset(i, j); }, work.runs);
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

} // namespace

template <class T> void PixelLanes<T>::weight_grad(const Call<T> &call) {
  const Form form = call.sign                          ? Form::kSign
                    : measure_filters(call).expandable ? Form::kExpanded
                                                       : Form::kFull;
  const Stencil stencil = Stencil::of_output(call.conv);
  if (!try_in_place(call, stencil, form))
    from_packed_tiles(call, stencil, form);
}

template void PixelLanes<float>::weight_grad(const Call<float> &);
template void PixelLanes<double>::weight_grad(const Call<double> &);

} // namespace adderops
