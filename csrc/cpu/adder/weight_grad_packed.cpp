// Feeds the weight gradient from packed tiles, which serve any layer in either layout.
#include "copies.h"
#include "shifted_rows.h"
#include "sweep.h"
#include "weight_grad.h"

namespace adderops {
namespace {

struct Workspace {
  std::vector<Run> runs;
  std::vector<Pixel> pixels;
  Scratch sums;
};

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
  // Together a fifth of a second-level cache.
  constexpr int64_t L = kLanes<T>, kMaxCells = 384, kRunsAtOnce = 9;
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
  thread_local Workspace work;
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

} // namespace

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

template void from_packed_tiles(const Call<float> &, const Stencil &, Form);
template void from_packed_tiles(const Call<double> &, const Stencil &, Form);

} // namespace adderops
