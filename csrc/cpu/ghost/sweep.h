// The usual Ghost module (ratio 2, 3x3, at most a clamp) without the window: a few rows are swept from left
// to right with all their sums in registers. Recomputing the two rows of y beside them costs less than
// storing any, and the loads and stores lie evenly between the multiply-adds, which hides their misses.
#pragma once

#include "cpu/ghost/cheap.h"

namespace adderops::ghost {

// Three sums for each row, beside nine taps and two norms. With 16 registers those come from L1.
inline constexpr int kSweepRows = kRegisters == 32 ? 4 : 3;

inline constexpr auto kIgnore = [](auto...) {};

// Calls body(Int<count>, first row) for groups of rows, with as few single ones as possible.
template <class Body> ADDEROPS_INLINE void each_group(Range rows, const Body &body) {
  constexpr int kFewer = kSweepRows - 1;
  for (int64_t h = rows.begin; h < rows.end;) {
    const int64_t left = rows.end - h;
    if (left >= kSweepRows && (left % kFewer || left > kFewer * kFewer))
      body(Int<kSweepRows>{}, h), h += kSweepRows;
    else if (left >= kFewer)
      body(Int<kFewer>{}, h), h += kFewer;
    else
      body(Int<1>{}, h), h += 1;
  }
}

// For rows h + r, with r below Rows, calls primary(r, w, y) and raw(r, w, depthwise(y)).
template <int Rows, class T, class Primary, class Raw>
ADDEROPS_INLINE void sweep(const Cheap<T> &cheap, int64_t block, const Strip<T> &input, int64_t h,
                           const Clamp<T> act, Traffic &traffic, const Primary &primary, const Raw &raw) {
  using V = Vec<T>;
  const Plane<T> x = input.plane(h);
  const Affine<T> first = cheap.first(block);
  const T *taps = cheap.weights(block, 0);
  const int64_t width = cheap.input[3];
  const bool above = h > 0, below = h + Rows < cheap.input[2];
  V weights[9], left[Rows], centre[Rows]; // the sums of columns w - 1 and w
  ADDEROPS_UNROLL
  for (int tap = 0; tap < 9; ++tap)
    weights[tap] = load(taps + tap * kLanes<T>);
  ADDEROPS_UNROLL
  for (int r = 0; r < Rows; ++r)
    left[r] = centre[r] = V{};
  for (int64_t w = 0; w < width; ++w) {
    if (w % (Traffic::kStepPixels / 4) == 0)
      traffic.step();
    V right[Rows];
    ADDEROPS_UNROLL
    for (int i = -1; i <= Rows; ++i) {
      const bool inside = i < 0 ? above : i < Rows || below;
      const V y = inside ? act(first(x(i, w))) : V{};
      if (i >= 0 && i < Rows)
        primary(i, w, y);
      ADDEROPS_UNROLL
      for (int k = 0; k < 3; ++k)
        if (const int r = i + 1 - k; r >= 0 && r < Rows) {
          left[r] += y * weights[3 * k + 2];
          centre[r] += y * weights[3 * k + 1];
          right[r] = k ? right[r] + y * weights[3 * k] : y * weights[0];
        }
      if (const int r = i - 1; r >= 0) {
        if (w > 0)
          raw(r, w - 1, left[r]);
        left[r] = centre[r], centre[r] = right[r];
      }
    }
  }
  ADDEROPS_UNROLL
  for (int r = 0; r < Rows; ++r)
    raw(r, width - 1, left[r]);
}

// Sweeps some rows, and calls term(sums, row, column, raw) with NormSums whose total it returns.
template <class T, class Term>
ADDEROPS_INLINE NormSums<T> sum_sweep(const Cheap<T> &cheap, int64_t block, const Strip<T> &input, Range rows,
                                      Traffic &traffic, const Term &term) {
  NormSums<T> total;
  each_group(rows, [&](auto count, int64_t h) ADDEROPS_INLINED {
    NormSums<T> sums;
    sweep<count>(cheap, block, input, h, Clamp<T>(cheap.activation), traffic, kIgnore,
                 [&](int r, int64_t w, Vec<T> raw) ADDEROPS_INLINED {
                   if (r == 0 && __builtin_expect(~w % uint64_t(kStretch / 4) == 0, false))
                     total.add(std::exchange(sums, {}));
                   term(sums, h + r, w, raw);
                 });
    total.add(sums);
  });
  return total;
}

} // namespace adderops::ghost
