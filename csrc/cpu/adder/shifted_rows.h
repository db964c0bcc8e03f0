// With one or two rows, a register tile loads an unaligned vector for nearly every term. So each row is split
// into one for each column of taps. Those all read the same aligned cells, and their results are shifted.
#pragma once

#include "chunk.h"

namespace adderops {

template <class T> bool shifting_pays(const Chunk<T> &chunk) {
  constexpr int64_t kMinSteps = 8; // of a split row, to repay the copies
  return chunk.rows <= 2 && chunk.columns > 2 && std::ssize(chunk.steps) >= kMinSteps * chunk.columns &&
         4 * std::abs(chunk.taps[chunk.columns - 1].cell - chunk.taps[0].cell) <= chunk.tile.cells;
}

// Calls arithmetic(split chunk) for each row. It must overwrite `out`, which then joins the chunk's own. In
// the first chunk that starts from `initial`, or from zero if that is null.
template <class T, class Arithmetic>
void with_shifted_rows(const Chunk<T> &chunk, const T *initial, const Arithmetic &arithmetic) {
  constexpr int64_t L = kLanes<T>;
  const int64_t columns = chunk.columns;
  const Step *taps = chunk.taps.data();
  const int64_t lowest = std::min(taps[0].cell, taps[columns - 1].cell) - taps[0].cell;
  const auto shift = [&](int64_t column) { return taps[column].cell - taps[0].cell - lowest; };

  thread_local std::vector<Step> steps;
  steps.clear();
  for (int64_t c = 0; c < chunk.sources.size(); ++c)
    for (size_t t = 0; t < chunk.taps.size(); t += columns)
      steps.push_back({taps[t].cell + lowest + c * chunk.tile.source_map.stride(),
                       taps[t].weight + c * chunk.source_weight_stride});
  Chunk<T> split = chunk;
  split.rows = columns, split.columns = 1, split.sources = {0, chunk.sources.size()};
  split.taps = {}, split.steps = steps, split.weight_stride = taps[1].weight - taps[0].weight;
  split.vectors = ceil_div(chunk.tile.cells + std::max(shift(0), shift(columns - 1)), L);
  split.stride = (split.vectors + 1) * L;
  thread_local Scratch memory;
  T *operands = memory.get<T>(2 * columns * split.stride), *outs = operands + columns * split.stride;
  split.operand = operands, split.out = outs;

  for (int64_t row = 0; row < chunk.rows; ++row, split.weight += chunk.weight_stride) {
    for (int64_t j = 0; j < columns; ++j) {
      T *to = operands + j * split.stride;
      if (chunk.operand)
        std::fill(std::copy_n(chunk.operand + row * chunk.stride, chunk.vectors * L,
                              std::fill_n(to, shift(j), T(0))),
                  to + split.stride, T(0));
      store(outs + j * split.stride + split.vectors * L, Vec<T>{});
    }
    arithmetic(split);
    for (int64_t cell = 0; chunk.out && cell < chunk.vectors * L; cell += L) {
      T *out = chunk.out + row * chunk.stride + cell;
      Vec<T> total{};
      for (int64_t j = 0; j < columns; ++j)
        total += load(outs + j * split.stride + shift(j) + cell);
      store(out, total + (chunk.sources.begin > 0 ? load(out) : splat(initial ? initial[row] : T(0))));
    }
  }
}

} // namespace adderops
