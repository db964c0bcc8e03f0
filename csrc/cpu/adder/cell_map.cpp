#include "cell_map.h"

#include "cpu/simd.h"

namespace adderops {
namespace {

constexpr int kAnyStep = 0;

// Moves elements that lie `Step` apart, or `step` for kAnyStep, to and from neighbouring lanes.
template <int Step, class T> struct Strided {
  static constexpr int64_t L = kLanes<T>;
  const int64_t step;

  // How many elements one call moves at most.
  static int64_t reach(int64_t) { return L; }

  // `count` elements, followed by zeros.
  ADDEROPS_INLINE void gather(const T *from, int64_t count, T *to) const {
    if constexpr (Step == 1) {
      store(to, load_first(from, count));
    } else if constexpr (Step == 2) {
      const int64_t span = 2 * count - 1, low = std::min(span, L);
      store(to,
            shuffle(load_first(from, low), load_first(from + low, span - low), [](int i) { return 2 * i; }));
    } else {
      store(to, Vec<T>{});
      for (int64_t i = 0; i < count; ++i)
        to[i] = from[i * step];
    }
  }

  ADDEROPS_INLINE void scatter(Vec<T> value, int64_t count, T *to) const {
    if constexpr (Step == 1)
      return store_first(to, value, count);
    for (int64_t i = 0; i < count; ++i)
      to[i * step] = value[i];
  }
};

#ifdef __AVX512F__
// Permutes as many elements as two vectors span, whatever the step.
template <int Step>
  requires(Step != 1)
struct Strided<Step, float> {
  static constexpr Vec<int32_t> kIndex{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const int64_t step;
  const int32_t near = std::min<int64_t>(step, 32);
  const __m512i picks = __m512i(kIndex * near), low_places = places(0), high_places = places(16);
  const uint32_t elements = [&] {
    uint32_t mask = 0;
    for (int i = 0; i < 32; i += near)
      mask |= 1u << i;
    return mask;
  }();

  static int64_t reach(int64_t step) { return std::min<int64_t>(16, 31 / step + 1); }

  __m512i places(int first) const { return __m512i((kIndex + first) * (1023 / near + 1) >> 10); }
  ADDEROPS_INLINE uint32_t mask(int64_t count) const { return elements & ((2u << (count - 1) * near) - 1); }

  ADDEROPS_INLINE void gather(const float *from, int64_t count, float *to) const {
    const uint32_t used = mask(count);
    store(to, _mm512_maskz_permutex2var_ps((1u << count) - 1, _mm512_maskz_loadu_ps(used, from), picks,
                                           _mm512_maskz_loadu_ps(used >> 16, from + 16)));
  }

  ADDEROPS_INLINE void scatter(Vec<float> value, int64_t count, float *to) const {
    const uint32_t used = mask(count);
    _mm512_mask_storeu_ps(to, used, _mm512_maskz_permutexvar_ps(-1, low_places, value));
    if (used >> 16)
      _mm512_mask_storeu_ps(to + 16, used >> 16, _mm512_maskz_permutexvar_ps(-1, high_places, value));
  }
};
#endif

} // namespace

template <class T>
void CellMap<T>::reset(const Image &image, int64_t cells, int64_t column_step, bool may_stride) {
  // An odd number of cache lines spreads the channels over all cache sets.
  constexpr int64_t kLine = 64 / sizeof(T);
  cells_ = cells, stride_ = (ceil_div(cells + kLanes<T>, kLine) | 1) * kLine;
  channel_stride_ = image.channel_stride, step_ = column_step * (image.size[1] > 1 ? image.stride[1] : 1);
  reach_ = Strided<kAnyStep, T>::reach(step_);
  // A transposition costs the same however few channels fill it.
  constexpr bool kPermutes = kVectorBytes == 64 && std::is_same_v<T, float>;
  transposed_ = image.channels_last() &&
                !(kPermutes && may_stride && image.channels * ceil_div(kLanes<T>, reach_) <= kLanes<T>);
  pieces_.clear(), gaps_.clear(), covered_ = run_ = 0, in_place_ = false;
  offsets_.assign(transposed_ ? cells : 0, kNoPixel);
}

template <class T> void CellMap<T>::add_run(int64_t cell, int64_t offset, int64_t count) {
  constexpr int64_t L = kLanes<T>;
  if (transposed_) {
    int64_t *offsets = offsets_.data() + cell;
    for (int64_t i = 0, step = step_; i < count; ++i, offset += step)
      offsets[i] = offset;
    return;
  }
  if (cell == run_ && offset == run_)
    run_ += count;
  if (const Piece *last = pieces_.empty() ? nullptr : &pieces_.back();
      last && last->cell + last->count == cell && last->offset + last->count * step_ == offset) {
    cell = last->cell, offset = last->offset, count += last->count;
    pieces_.pop_back();
  }
  for (; covered_ < cell; covered_ += L)
    gaps_.push_back(covered_);
  for (int64_t i = 0; i < count; i += reach_) {
    pieces_.push_back({cell + i, offset + i * step_, std::min(reach_, count - i)});
    covered_ = cell + i + L;
  }
}

template <class T> void CellMap<T>::pack(const T *tensor, int64_t channels, T *packed) const {
  if (transposed_)
    pack_transposed(tensor, channels, packed);
  else if (step_ == 1)
    pack_planar<1>(tensor, channels, packed);
  else if (step_ == 2)
    pack_planar<2>(tensor, channels, packed);
  else
    pack_planar<kAnyStep>(tensor, channels, packed);
}

template <class T> void CellMap<T>::unpack(const T *packed, int64_t channels, T *tensor) const {
  const auto unchanged = [](int64_t) { return [](Vec<T> values, int64_t, int64_t) { return values; }; };
  if (transposed_)
    unpack_transposed(packed, channels, tensor, unchanged);
  else if (step_ == 1)
    unpack_planar<1>(packed, channels, tensor, unchanged);
  else if (step_ == 2)
    unpack_planar<2>(packed, channels, tensor, unchanged);
  else
    unpack_planar<kAnyStep>(packed, channels, tensor, unchanged);
}

template <class T>
void CellMap<T>::unpack(const T *packed, int64_t channels, T *tensor, const Epilogue<T> &epilogue) const {
  epilogue.with_finish([&](auto finish) {
    const auto with = [&](Vec<T> scale, Vec<T> shift) {
      return [=](Vec<T> values, int64_t offset, int64_t lanes) {
        return finish(values, scale, shift, offset, lanes);
      };
    };
    if (transposed_)
      unpack_transposed(packed, channels, tensor, [&](int64_t c) {
        const int64_t lanes = std::min<int64_t>(kLanes<T>, channels - c);
        return with(load_first(epilogue.scale + c, lanes), load_first(epilogue.shift + c, lanes));
      });
    else
      unpack_planar<1>(packed, channels, tensor,
                       [&](int64_t c) { return with(splat(epilogue.scale[c]), splat(epilogue.shift[c])); });
  });
}

// Every store is a whole vector. Zeros go first, and each piece overwrites the spill of the one before.
template <class T>
template <int Step>
void CellMap<T>::pack_planar(const T *tensor, int64_t channels, T *packed) const {
  constexpr int64_t L = kLanes<T>;
  const Strided<Step, T> strided{step_};
  for (int64_t c = 0; c < channels; ++c) {
    const T *from = tensor + c * channel_stride_;
    T *to = packed + c * stride_;
    ahead_.advance(cells_ / L * kCopyWork);
    for (int64_t cell = covered_ / L * L; cell <= cells_; cell += L)
      store(to + cell, Vec<T>{});
    for (const int64_t cell : gaps_)
      store(to + cell, Vec<T>{});
    for (const Piece &piece : pieces_)
      strided.gather(from + piece.offset, piece.count, to + piece.cell);
  }
}

template <class T>
template <int Step, class FinishOf>
void CellMap<T>::unpack_planar(const T *packed, int64_t channels, T *tensor,
                               const FinishOf &finish_of) const {
  const Strided<Step, T> strided{step_};
  for (int64_t c = 0; c < channels; ++c) {
    const T *from = packed + c * stride();
    ahead_.advance(cells_ / kLanes<T> * kCopyWork);
    const int64_t first = c * channel_stride_;
    const auto finish = finish_of(c);
    for (const auto [cell, offset, count] : pieces_)
      strided.scatter(finish(load(from + cell), first + offset, count), count, tensor + first + offset);
  }
}

// Calls square(first cell, first channel, number of channels), the last as a constant where it fills a
// vector.
template <class T>
template <class Square>
void CellMap<T>::each_square(int64_t channels, const Square &square) const {
  constexpr int L = kLanes<T>;
  for (int64_t cell = 0; cell < cells_; cell += L) {
    ahead_.advance(channels * kCopyWork);
    int64_t c = 0;
    for (; c + L <= channels; c += L)
      square(cell, c, Int<L>{});
    if (c < channels)
      square(cell, c, channels - c);
  }
}

template <class T> void CellMap<T>::pack_transposed(const T *tensor, int64_t channels, T *packed) const {
  constexpr int L = kLanes<T>;
  static constexpr T kZeros[L] = {};
  const int64_t stride = stride_;
  const auto square = [&](int64_t cell, int64_t c, auto count) {
    const int64_t *offsets = offsets_.data() + cell;
    Vec<T> rows[L];
    ADDEROPS_UNROLL
    for (int i = 0; i < L; ++i) {
      const T *from = offsets[i] == kNoPixel ? kZeros : tensor + c + offsets[i];
      rows[i] = std::is_integral_v<decltype(count)> ? load_first(from, count) : load(from);
    }
    transpose(rows);
    T *to = packed + c * stride + cell;
    ADDEROPS_UNROLL
    for (int i = 0; i < L; ++i)
      if (i < count)
        store(to + i * stride, rows[i]);
  };
  each_square(channels, square);
  for (int64_t c = 0; c < channels; ++c)
    store(packed + c * stride + cells_, Vec<T>{});
}

template <class T>
template <class FinishOf>
void CellMap<T>::unpack_transposed(const T *packed, int64_t channels, T *tensor,
                                   const FinishOf &finish_of) const {
  constexpr int L = kLanes<T>;
  const int64_t stride = stride_;
  const auto square = [&](int64_t cell, int64_t c, auto count) {
    const int64_t *offsets = offsets_.data() + cell;
    const T *from = packed + c * stride + cell;
    Vec<T> rows[L];
    ADDEROPS_UNROLL
    for (int i = 0; i < L; ++i)
      rows[i] = i < count ? load(from + i * stride) : Vec<T>{};
    transpose(rows);
    const auto finish = finish_of(c);
    ADDEROPS_UNROLL for (int i = 0; i < L; ++i) if (offsets[i] != kNoPixel) {
      rows[i] = finish(rows[i], c + offsets[i], count);
      T *to = tensor + c + offsets[i];
      std::is_integral_v<decltype(count)> ? store_first(to, rows[i], count) : store(to, rows[i]);
    }
  };
  each_square(channels, square);
}

template class CellMap<float>;
template class CellMap<double>;

} // namespace adderops
