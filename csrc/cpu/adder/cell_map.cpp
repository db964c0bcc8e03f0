#include "cell_map.h"

#include "cpu/simd.h"

namespace adderops {
namespace {

constexpr int kAnyStep = 0;

// `count` elements that lie `Step` apart, followed by zeros.
template <int Step, class T> ADDEROPS_INLINE Vec<T> gather(const T *from, int64_t count, int64_t step) {
  constexpr int64_t L = kLanes<T>;
  if constexpr (Step == 1) {
    return load_first(from, count);
  } else if constexpr (Step == 2) {
    const int64_t span = 2 * count - 1, low = std::min(span, L);
    return shuffle(load_first(from, low), load_first(from + low, span - low), [](int i) { return 2 * i; });
  } else {
    Vec<T> value{};
    for (int64_t i = 0; i < count; ++i)
      value[i] = from[i * step];
    return value;
  }
}

template <int Step, class T> ADDEROPS_INLINE void scatter(Vec<T> value, int64_t count, T *to, int64_t step) {
  if constexpr (Step == 1)
    return store_first(to, value, count);
#ifdef __AVX512F__
  if constexpr (Step == 2 && sizeof(T) == 4) {

    const uint32_t mask = 0x55555555u >> (32 - 2 * count);
    _mm512_mask_storeu_ps(to, mask, shuffle(value, value, [](int i) { return i / 2; }));
    if (count > 8)
      _mm512_mask_storeu_ps(to + 16, mask >> 16, shuffle(value, value, [](int i) { return 8 + i / 2; }));
    return;
  }
#endif
  for (int64_t i = 0; i < count; ++i)
    to[i * step] = value[i];
}

} // namespace

template <class T> void CellMap<T>::reset(const Image &image, int64_t cells, int64_t column_step) {
  // An odd number of cache lines spreads the channels over all cache sets.
  constexpr int64_t kLine = 64 / sizeof(T);
  cells_ = cells, stride_ = (ceil_div(cells + kLanes<T>, kLine) | 1) * kLine;
  transposed_ = image.channels_last();
  channel_stride_ = image.channel_stride, step_ = column_step * image.stride[1];
  pieces_.clear(), gaps_.clear(), covered_ = 0;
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
  for (; covered_ < cell; covered_ += L)
    gaps_.push_back(covered_);
  for (int64_t i = 0; i < count; i += L) {
    pieces_.push_back({cell + i, offset + i * step_, std::min(L, count - i)});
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
  for (int64_t c = 0; c < channels; ++c) {
    const T *from = tensor + c * channel_stride_;
    T *to = packed + c * stride_;
    for (int64_t cell = covered_ / L * L; cell <= cells_; cell += L)
      store(to + cell, Vec<T>{});
    for (const int64_t cell : gaps_)
      store(to + cell, Vec<T>{});
    for (const Piece &piece : pieces_)
      store(to + piece.cell, gather<Step>(from + piece.offset, piece.count, step_));
  }
}

template <class T>
template <int Step, class FinishOf>
void CellMap<T>::unpack_planar(const T *packed, int64_t channels, T *tensor,
                               const FinishOf &finish_of) const {
  const int64_t step = step_;
  for (int64_t c = 0; c < channels; ++c) {
    const T *from = packed + c * stride_;
    const int64_t first = c * channel_stride_;
    const auto finish = finish_of(c);
    for (const auto [cell, offset, count] : pieces_)
      scatter<Step>(finish(load(from + cell), first + offset, count), count, tensor + first + offset, step);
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
  for (int64_t cell = 0; cell < cells_; cell += L) {
    int64_t c = 0;
    for (; c + L <= channels; c += L)
      square(cell, c, Int<L>{});
    if (c < channels)
      square(cell, c, channels - c);
  }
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
  for (int64_t cell = 0; cell < cells_; cell += L) {
    int64_t c = 0;
    for (; c + L <= channels; c += L)
      square(cell, c, Int<L>{});
    if (c < channels)
      square(cell, c, channels - c);
  }
}

template class CellMap<float>;
template class CellMap<double>;

} // namespace adderops
