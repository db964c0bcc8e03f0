// Each input vector is loaded once for all the taps of a row that use it.
#include "cpu/ghost/depthwise.h"

namespace adderops::ghost {
namespace {

// Calls term(pixel, tap, value) for every tap of `Pixels` neighbouring outputs.
template <int Width, int Stride, int Pixels, class V, class Term>
ADDEROPS_INLINE void each_term(const V *input, const Term &term) {
  ADDEROPS_UNROLL
  for (int column = 0; column < (Pixels - 1) * Stride + Width; ++column) {
    if (Width == 1 && column % Stride)
      continue;
    const V value = opaque(input[column]);
    ADDEROPS_UNROLL
    for (int tap = 0; tap < Width; ++tap)
      if (const int start = column - tap; start >= 0 && start % Stride == 0 && start / Stride < Pixels)
        term(start / Stride, tap, value);
  }
}

template <class V, int Width, int Stride>
void convolve(const V *const *window, int64_t height, const Scalar<V> *taps, int64_t width, V *row,
              Traffic &traffic) {
  for (int64_t w = 0; w < width; w += kRowTile) {
    if (w % Traffic::kStepPixels == 0)
      traffic.step();
    V sums[kRowTile];
    ADDEROPS_UNROLL
    for (V &each : sums)
      each = V{};
    for (int64_t i = 0; i < height; ++i) {
      if (!window[i])
        continue;
      V weights[Width];
      ADDEROPS_UNROLL
      for (int tap = 0; tap < Width; ++tap)
        weights[tap] = load(taps + (i * Width + tap) * kLanes<Scalar<V>>);
      each_term<Width, Stride, kRowTile>(window[i] + w * Stride,
                                         [&](int pixel, int tap, V value)
                                             ADDEROPS_INLINED { sums[pixel] += value * weights[tap]; });
    }
    ADDEROPS_UNROLL
    for (int pixel = 0; pixel < kRowTile; ++pixel)
      row[w + pixel] = sums[pixel];
  }
}

template <class V, int Width, int Stride>
void correlate(const V *const *window, int64_t height, const V *row, Range columns, V *taps) {
  // Separate sums for neighbouring pixels hide the latency, as far as the registers go.
  constexpr int kPixels = 4, kChains = Width <= 3 && kRegisters > 16   ? 4
                                       : Width <= 3 || kRegisters > 16 ? 2
                                                                       : 1;
  for (int64_t i = 0; i < height; ++i) {
    if (!window[i])
      continue;
    V sums[Width][kChains];
    ADDEROPS_UNROLL
    for (int each = 0; each < Width * kChains; ++each)
      sums[each / kChains][each % kChains] = V{};
    for (int64_t w = columns.begin; w < columns.end; w += kPixels)
      each_term<Width, Stride, kPixels>(window[i] + w * Stride,
                                        [&](int pixel, int tap, V value) ADDEROPS_INLINED {
                                          sums[tap][pixel % kChains] += value * row[w + pixel];
                                        });
    ADDEROPS_UNROLL
    for (int tap = 0; tap < Width; ++tap) {
      ADDEROPS_UNROLL
      for (int chain = 1; chain < kChains; ++chain)
        sums[tap][0] += sums[tap][chain];
      taps[i * Width + tap] += sums[tap][0];
    }
  }
}

template <class T, int Width> RowKernels<T> with_width(int64_t stride) {
  if (stride == 1)
    return {convolve<Vec<T>, Width, 1>, correlate<Vec<T>, Width, 1>};
  return {convolve<Vec<T>, Width, 2>, correlate<Vec<T>, Width, 2>};
}

} // namespace

template <class T> RowKernels<T> RowKernels<T>::choose(int64_t kernel_width, int64_t stride) {
  constexpr RowKernels (*kWidths[])(int64_t) = {with_width<T, 1>, with_width<T, 3>, with_width<T, 5>,
                                                with_width<T, 7>};
  return kWidths[kernel_width / 2](stride);
}

template struct RowKernels<float>;
template struct RowKernels<double>;

} // namespace adderops::ghost
