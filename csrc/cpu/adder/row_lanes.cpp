// The forward pass and input gradient of contiguous depthwise layers with stride 1. Packing would cost more
// than their few terms, so a vector holds neighbouring pixels of one row, read in place with the padding
// masked off. A register tile is one vector wide and a few rows high.
#include <span>

#include "blocks.h"
#include "epilogue.h"
#include "lookahead.h"
#include "terms.h"

namespace adderops {
namespace {

// What a term costs, relative to a dense layer's.
constexpr double kTermCost = 4;

// Columns times column taps: keeps the table of masks in the second-level cache.
constexpr int64_t kMaxMaskedLanes = 1 << 15;

// Loads some neighbouring lanes of a vector and zeroes the others, whose memory it does not touch.
template <class T> class LaneMask {
public:
  explicit LaneMask(Range lanes) : mask_() {
    for (int64_t i = lanes.begin; i < lanes.end; ++i)
#ifdef __AVX512F__
      mask_ |= 1 << i;
#else
      mask_[i] = -1;
#endif
  }

  ADDEROPS_INLINE Vec<T> load(const T *row, int64_t column) const {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4)
      return _mm512_maskz_loadu_ps(mask_, row + column);
    else
      return _mm512_maskz_loadu_pd(mask_, row + column);
#elif defined(__AVX2__)
    if constexpr (sizeof(T) == 4)
      return _mm256_maskload_ps(row + column, __m256i(mask_));
    else
      return _mm256_maskload_pd(row + column, __m256i(mask_));
#else
    if (mask_[0] & mask_[kLanes<T> - 1])
      return adderops::load(row + column);
    Vec<T> value{};
    for (int i = 0; i < kLanes<T>; ++i)
      if (mask_[i])
        value[i] = row[column + i];
    return value;
#endif
  }

private:
#ifdef __AVX512F__
  uint16_t mask_;
#else
  Bits<Vec<T>> mask_;
#endif
};

// One channel of one image. `held` is the input, if the terms need each target's own value.
template <class T> struct Plane {
  const T *source, *held, *weight;
  T *out;
  T initial;
};

// Adds up term(sum, source, weight, held) over the taps. Only a single row may have taps in the padding rows.
template <int R, class T, class Term>
__attribute__((noinline)) void register_tiles(const Stencil &stencil, const LaneMask<T> *masks,
                                              const Plane<T> &plane, int64_t row) {
  constexpr int L = kLanes<T>;
  // Far enough ahead to hide the memory's latency, and past the rows under the tile.
  constexpr int64_t kAheadBytes = 4096;
  const Term term;
  const std::span<const Axis::Tap> row_taps = stencil.rows.phases[0].taps,
                                   column_taps = stencil.columns.phases[0].taps;
  const int64_t width = stencil.columns.targets, pitch = stencil.columns.sources;
  for (int64_t q = 0; q < width; q += L, masks += column_taps.size()) {
    const int64_t lanes = std::min<int64_t>(L, width - q), at = row * width + q;
    Vec<T> sums[R], x[R];
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r) {
      sums[r] = splat(plane.initial),
      x[r] = Term::kHolds ? load_first(plane.held + at + r * width, lanes) : Vec<T>{};
      const int64_t ahead = (q * R + r * L) * sizeof(T) + kAheadBytes;
      prefetch(uintptr_t(plane.source) + (row + R) * pitch * sizeof(T) + ahead);
      prefetch(uintptr_t(plane.out + row * width) + ahead);
      if constexpr (Term::kHolds)
        prefetch(uintptr_t(plane.held + row * width) + ahead);
    }
    for (const Axis::Tap &i : row_taps) {
      const bool padding = R == 1 && uint64_t(row + i.offset) >= uint64_t(stencil.rows.sources);
      const T *line = padding ? plane.source : plane.source + (row + i.offset) * pitch,
              *weight = plane.weight + i.weight;
      const LaneMask<T> *next_mask = masks;
      for (const Axis::Tap &j : column_taps) {
        const LaneMask<T> mask = *next_mask++;
        const Vec<T> w = splat(weight[j.weight]);
        ADDEROPS_UNROLL
        for (int r = 0; r < R; ++r)
          sums[r] = term(sums[r], padding ? Vec<T>{} : mask.load(line, q + j.offset + r * pitch), w, x[r]);
      }
    }
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r)
      store_first(plane.out + at + r * width, sums[r], lanes);
  }
}

template <class Term, class T>
void run(const Call<T> &call, const Stencil &stencil, const T *source, const T *bias) {
  const Conv &conv = call.conv;
  const int64_t height = stencil.rows.targets, size = stencil.target.pixels();
  std::vector<LaneMask<T>> masks;
  for (int64_t q = 0; q < stencil.columns.targets; q += kLanes<T>)
    for (const Axis::Tap &tap : stencil.columns.phases[0].taps)
      masks.emplace_back(stencil.columns.inside(tap.offset, q, kLanes<T>));
  Range inner{0, height}; // the rows that read no padding row
  for (const Axis::Tap &tap : stencil.rows.phases[0].taps) {
    const Range inside = stencil.rows.inside(tap.offset, 0, height);
    inner = {std::max(inner.begin, inside.begin), std::min(inner.end, inside.end)};
  }
  inner.end = std::max(inner.begin, inner.end);

  const int64_t planes = conv.batch * conv.groups, threads = call.threads(kTermCost),
                tasks = std::min(planes, 4 * threads);
  parallel_tasks(call.runtime, threads, tasks, [&](int64_t task) {
    const Range range = part(planes, tasks, task);
    for (int64_t p = range.begin; p < range.end; ++p) {
      const int64_t channel = p % conv.groups;
      const Plane<T> plane{
          source + p * stencil.source.pixels(), Term::kHolds ? call.input + p * size : nullptr,
          call.weight + channel * conv.window, call.result + p * size, bias ? bias[channel] : 0};
      const auto rows = [&]<int R>(Int<R>, int64_t row) {
        register_tiles<R, T, Term>(stencil, masks.data(), plane, row);
      };
      in_blocks<1>(inner.begin, rows);
      in_blocks<6, 4, 2, 1>(inner.end, rows, inner.begin);
      in_blocks<1>(height, rows, inner.end);
      if (call.epilogue)
        call.epilogue->apply(call.result, conv.output, {p * size, (p + 1) * size});
    }
  });
}

template <class T, bool OnFma> struct ForwardTerm : Adder<T, OnFma> {
  static constexpr bool kHolds = false;
  ADDEROPS_INLINE Vec<T> operator()(Vec<T> sum, Vec<T> x, Vec<T> w, Vec<T>) const {
    return this->add(sum, -abs(x - w));
  }
};

template <class T, class Slope> struct GradientTerm {
  static constexpr bool kHolds = true;
  const Slope slope{};
  ADDEROPS_INLINE Vec<T> operator()(Vec<T> sum, Vec<T> g, Vec<T> w, Vec<T> x) const {
    return sum + g * slope(w - x);
  }
};

} // namespace

template <class T> bool RowLanes<T>::suits(const Conv &conv) {
  const auto by_rows = [](const Image &image) {
    return !image.channels_last() && image.stride[1] == 1 && image.size[0] >= 4 &&
           4 * image.size[1] > 3 * kLanes<T>;
  };
  return conv.in_channels == 1 && conv.out_channels == 1 && conv.groups >= 4 && conv.window <= 256 &&
         conv.weight.size[1] * conv.output.size[1] <= kMaxMaskedLanes && conv.stride[0] == 1 &&
         conv.stride[1] == 1 && by_rows(conv.input) && by_rows(conv.output);
}

template <class T> void RowLanes<T>::forward(const Call<T> &call) {
  with_ports<T>([&](auto on_fma) {
    run<ForwardTerm<T, on_fma>>(call, Stencil::of_output(call.conv), call.input, call.operand);
  });
}

template <class T> void RowLanes<T>::input_grad(const Call<T> &call) {
  with_slope<HardTanh, T>(call.sign, [&]<class Slope>(Slope) {
    run<GradientTerm<T, Slope>, T>(call, Stencil::of_input(call.conv), call.operand, nullptr);
  });
}

template struct RowLanes<float>;
template struct RowLanes<double>;

} // namespace adderops
