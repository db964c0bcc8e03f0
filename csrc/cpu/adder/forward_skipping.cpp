// Where no input is negative, as after a ReLU, min(x, w) = w for every w <= 0. Only positive weights need
// their terms, and those are about half. Filters go in pairs, with one list for each subset that is positive
// at a step.
#include "skipping.h"
#include "terms.h"

namespace adderops {
namespace {

// Sized to 16 registers.
constexpr int kRows = 2, kVectors = 6, kSubsets = 1 << kRows;

template <class T> struct Entry {
  int32_t cell;
  T weights[kRows];
};

template <class T> struct Lists { // of `kRows` rows
  const Entry<T> *entries;
  int32_t sizes[kSubsets]; // the empty subset's steps are dropped
  T skipped[kRows];        // the sum of their terms
};

// Rows past the last get zero weights, and so no terms.
template <class T>
Entry<T> *sort_steps(std::span<const Step> steps, bool adjacent, const T *weight, int64_t stride,
                     int64_t rows, Lists<T> &lists, Entry<T> *to) {
  constexpr int L = kLanes<T>;
  const int64_t size = steps.size();
  alignas(kCacheLine) T weights[kRows][kMaxSteps + L];
  alignas(kCacheLine) Scalar<Bits<Vec<T>>> subsets[kMaxSteps + L];
  for (int r = 0; r < kRows; ++r) {
    if (r >= rows)
      std::fill_n(weights[r], size, T(0));
    else if (adjacent)
      std::copy_n(weight + r * stride + steps[0].weight, size, weights[r]);
    else
      for (int64_t s = 0; s < size; ++s)
        weights[r][s] = weight[r * stride + steps[s].weight];
    store(weights[r] + size, Vec<T>{});
  }
  Vec<T> skipped[kRows] = {};
  Bits<Vec<T>> counts[kSubsets] = {};
  for (int64_t s = 0; s < size; s += L) {
    Bits<Vec<T>> subset{};
    ADDEROPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec<T> w = load(weights[r] + s);
      skipped[r] += min(w, Vec<T>{});
      subset |= (w > 0) & (1 << r);
    }
    store(subsets + s, subset);
    ADDEROPS_UNROLL
    for (int i = 1; i < kSubsets; ++i)
      counts[i] -= subset == i;
  }
  Entry<T> *tails[kSubsets];
  lists.entries = to;
  for (int i = 1; i < kSubsets; ++i)
    tails[i] = to, to += lists.sizes[i] = sum(counts[i]);
  tails[0] = to; // the next lists overwrite them
  for (int r = 0; r < kRows; ++r)
    lists.skipped[r] = sum(skipped[r]);
  for (int64_t s = 0; s < size; ++s) {
    Entry<T> &entry = *tails[subsets[s]]++;
    entry.cell = steps[s].cell;
    ADDEROPS_UNROLL
    for (int r = 0; r < kRows; ++r)
      entry.weights[r] = weights[r][s];
  }
  return to;
}

template <int V, class T>
__attribute__((noinline)) void register_tiles(const Chunk<T> &chunk, const Totals<T> &totals,
                                              const Lists<T> *lists, int64_t steps, int64_t cell) {
  constexpr int L = kLanes<T>;

  const T *cells = chunk.cells + cell;
  for (int64_t row = 0; row < chunk.rows; row += kRows, ++lists) {
    chunk.ahead.advance(kRows * V * steps);
    Vec<T> sums[kRows][V] = {};
    const Entry<T> *entry = lists->entries;
    const auto add_list = [&]<int Subset>(Int<Subset>) {
      for (const Entry<T> *end = entry + lists->sizes[Subset]; entry != end; ++entry) {
        const T *pixels = opaque(cells + entry->cell);
        Vec<T> w[kRows];
        ADDEROPS_UNROLL
        for (int r = 0; r < kRows; ++r)
          w[r] = splat(entry->weights[r]);
        ADDEROPS_UNROLL
        for (int v = 0; v < V; ++v) {
          const Vec<T> x =
              std::has_single_bit(unsigned(Subset)) ? load(pixels + v * L) : opaque(load(pixels + v * L));
          ADDEROPS_UNROLL
          for (int r = 0; r < kRows; ++r)
            if (Subset >> r & 1)
              sums[r][v] += min_of_non_negative(w[r], x);
        }
      }
    };
    [&]<int... I>(std::integer_sequence<int, I...>) {
      (add_list(Int<I + 1>{}), ...);
    }(std::make_integer_sequence<int, kSubsets - 1>{});
    T *out = opaque(chunk.out + row * chunk.stride + cell);
    ADDEROPS_UNROLL
    for (int r = 0; r < kRows; ++r, out += chunk.stride)
      if (r == 0 || row + r < chunk.rows) {
        ADDEROPS_UNROLL
        for (int v = 0; v < V; ++v) {
          const Vec<T> before = totals.initial ? splat(totals.initial[row + r]) : load(out + v * L);
          const Vec<T> window = totals.window_sums ? load(totals.window_sums + cell + v * L) : Vec<T>{};
          store(out + v * L, before + (2 * (sums[r][v] + lists->skipped[r]) - window));
        }
      }
  }
}

} // namespace

template <class T> void add_minima_skipping(const Chunk<T> &chunk, const T *weight, const Totals<T> &totals) {
  thread_local Scratch list_memory, entry_memory;
  const int64_t pairs = ceil_div(chunk.rows, kRows);
  in_near_pieces(chunk, kVectors, [&](std::span<const Step> steps, bool first) {
    Lists<T> *lists = list_memory.get<Lists<T>>(pairs);
    Entry<T> *next = entry_memory.get<Entry<T>>(pairs * steps.size());
    const bool adjacent = std::ranges::adjacent_find(
                              steps, [](Step a, Step b) { return b.weight != a.weight + 1; }) == steps.end();
    for (int64_t row = 0; row < chunk.rows; row += kRows)
      next = sort_steps(steps, adjacent, weight + chunk.weight + row * chunk.weight_stride,
                        chunk.weight_stride, chunk.rows - row, lists[row / kRows], next);
    in_blocks<kVectors, 4, 2, 1>(chunk.vectors, [&]<int V>(Int<V>, int64_t vector) {
      register_tiles<V>(chunk, first ? totals : Totals<T>{}, lists, steps.size(), vector * kLanes<T>);
    });
  });
}

template void add_minima_skipping(const Chunk<float> &, const float *, const Totals<float> &);
template void add_minima_skipping(const Chunk<double> &, const double *, const Totals<double> &);

} // namespace adderops
