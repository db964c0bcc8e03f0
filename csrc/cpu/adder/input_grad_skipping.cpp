// dx = sum g * clamp(w + 1 - x, 0, 2) - sum g. If a channel's inputs lie in [lo, hi], the clamp is 0 for
// every w <= lo - 1, which costs nothing, and 2 for every w >= hi + 1, which costs one operation in place of
// four. The range is measured on each tile.
#include "skipping.h"
#include "terms.h"
#include "window_sums.h"

namespace adderops {
namespace {

// The sums fill 16 registers; x is read from the packed tile.
constexpr int kVectors = 10;

template <class T> struct Entry {
  int32_t cell;
  T weight; // plus 1
};

// One row has a slot for every step: those inside the range from the front, those above it from the back.
template <class T> struct Lists {
  T low, high; // of the row's inputs
  int32_t inside, above;
};

// Sums of one sign round with a bias, which cancelling against sum g would magnify.
template <class T> bool signs_are_mixed(const Chunk<T> &chunk) {
  Vec<T> net{}, gross{};
  for (int64_t v = 0; v < chunk.tile.source_vectors; v += 8) {
    Vec<T> total{};
    for (int64_t c = 0; c < chunk.sources.size(); ++c) {
      const Vec<T> g = load(chunk.cells + c * chunk.tile.source_map.stride() + v * kLanes<T>);
      total += g, gross += abs(g);
    }
    net += abs(total);
  }
  return 4 * sum(net) < 3 * sum(gross);
}

// Returns false if an input is NaN, or so large that w + 1 would round too coarsely for the weights near it.
template <class T> bool measure_range(const T *x, int64_t vectors, Lists<T> &lists) {
  constexpr T kLargest = 30;
  Vec<T> lows = load(x), highs = lows;
  Bits<Vec<T>> small = ~Bits<Vec<T>>{};
  for (int64_t v = 0; v < vectors; ++v) {
    const Vec<T> values = load(x + v * kLanes<T>);
    lows = min(values, lows), highs = max(values, highs), small &= abs(values) <= kLargest;
  }
  lists.low = lows[0], lists.high = highs[0];
  for (int i = 1; i < kLanes<T>; ++i)
    lists.low = std::min<T>(lists.low, lows[i]), lists.high = std::max<T>(lists.high, highs[i]);
  return sum(small) == -kLanes<T>;
}

template <class T>
void sort_steps(std::span<const Step> steps, const T *weight, Lists<T> &lists, Entry<T> *entries) {
  const T low = lists.low - 1, high = lists.high + 1;
  Entry<T> *front = entries, *back = entries + steps.size() - 1;
  for (const Step &step :
       steps) { // writes to both ends and keeps at most one, since branches would mispredict
    const T w = weight[step.weight];
    const int64_t above = w >= high, not_below = w > low;
    *front = *back = Entry<T>{int32_t(step.cell), w + 1};
    front += not_below - above, back -= above;
  }
  lists.inside = front - entries, lists.above = entries + steps.size() - 1 - back;
}

template <int V, class T>
__attribute__((noinline)) void register_tiles(const Chunk<T> &chunk, const Entry<T> *entries,
                                              const Lists<T> *lists, int64_t steps, const T *window_sums,
                                              int64_t cell) {
  constexpr int L = kLanes<T>;
  const T *cells = chunk.cells + cell;
  const bool first = window_sums && chunk.sources.begin == 0;
  for (int64_t row = 0; row < chunk.rows; ++row, entries += steps) {
    chunk.ahead.advance(V * steps);
    const T *x = chunk.operand + row * chunk.stride + cell;
    Vec<T> sums[V] = {};
    for (const Entry<T> &entry : std::span(entries, steps).last(lists[row].above)) {
      const T *g = opaque(cells + entry.cell);
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        sums[v] += load(g + v * L) * 2;
    }
    for (const Entry<T> &entry : std::span(entries, lists[row].inside)) {
      const T *g = opaque(cells + entry.cell);
      const Vec<T> w = splat(entry.weight);
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        sums[v] += load(g + v * L) * clamp_from_zero(w - load(x + v * L), splat(T(2)));
    }
    T *out = chunk.out + row * chunk.stride + cell;
    ADDEROPS_UNROLL
    for (int v = 0; v < V; ++v) {
      const Vec<T> total = window_sums ? sums[v] - load(window_sums + cell + v * L) : sums[v];
      store(out + v * L, first ? total : load(out + v * L) + total);
    }
  }
}

} // namespace

template <class T> bool add_input_grad_skipping(const Chunk<T> &chunk, const T *weight) {
  thread_local Scratch entry_memory, list_memory;
  if (!signs_are_mixed(chunk))
    return false;
  Lists<T> *lists = list_memory.get<Lists<T>>(chunk.rows);
  for (int64_t row = 0; row < chunk.rows; ++row)
    if (!measure_range(chunk.operand + row * chunk.stride, chunk.vectors, lists[row]))
      return false;
  const T *window_sums = sum_windows(chunk).sums;
  in_near_pieces(chunk, kVectors, [&](std::span<const Step> steps, bool first) {
    Entry<T> *entries = entry_memory.get<Entry<T>>(chunk.rows * steps.size());
    for (int64_t row = 0; row < chunk.rows; ++row)
      sort_steps(steps, weight + chunk.weight + row * chunk.weight_stride, lists[row],
                 entries + row * steps.size());
    in_blocks<kVectors, 4, 1>(chunk.vectors, [&]<int V>(Int<V>, int64_t vector) {
      register_tiles<V>(chunk, entries, lists, steps.size(), first ? window_sums : nullptr,
                        vector * kLanes<T>);
    });
  });
  return true;
}

template bool add_input_grad_skipping(const Chunk<float> &, const float *);
template bool add_input_grad_skipping(const Chunk<double> &, const double *);

} // namespace adderops
