// The Ghost kernels keep one channel in each lane. This file presents any maps that way: channels-last ones
// where they lie, and contiguous or 16-bit ones through a copy of a few rows.
#pragma once

#include "cpu/ghost/buffer.h"
#include "cpu/ghost/storage.h"

namespace adderops::ghost {

// Element (n, c, p) is data[offset + n * sample + c * channel + p * pixel], with p counting through the rows.
template <class T> struct Maps {
  const void *data = nullptr;
  int64_t sample = 0, channel = 0, pixel = 0, offset = 0;
  int64_t dtype = ADDEROPS_FLOAT32; // any but a 16-bit one stands for T
  bool is_slice = false;            // of maps with more channels, which must be left as they are

  static Maps dense(const void *data, const int64_t (&sizes)[4], bool channels_last, int64_t dtype) {
    const int64_t pixels = sizes[2] * sizes[3];
    channels_last |= pixels == 1;
    return {data, sizes[1] * pixels, channels_last ? 1 : pixels, channels_last ? sizes[1] : 1, 0, dtype};
  }
  bool narrow() const { return is_narrow(dtype); }
  int64_t element_bytes() const { return narrow() ? 2 : sizeof(T); }

  template <class S = T> S *at(int64_t n, int64_t c, int64_t p) const {
    return static_cast<S *>(const_cast<void *>(data)) + (offset + n * sample + c * channel + p * pixel);
  }
  void *address(int64_t n, int64_t c, int64_t p) const {
    return narrow() ? static_cast<void *>(at<uint16_t>(n, c, p)) : at(n, c, p);
  }
};

// The channels first, first + step and so on, which fill `count` lanes. The other lanes read as zeros.
struct Lanes {
  int64_t first, step, count;
};

// One vector of neighbouring channels.
template <class T> Lanes block_lanes(int64_t block, int64_t channels) {
  return {block * kLanes<T>, 1, std::min<int64_t>(kLanes<T>, channels - block * kLanes<T>)};
}

// Calls body(i, count) for the vectors of `size` values.
template <class T, class Body> ADDEROPS_INLINE void each_vector(int64_t size, const Body &body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= size; i += kLanes<T>)
    body(i, kLanes<T>);
  if (i < size)
    body(i, size - i);
}

// Terms that are summed apart before they join a total, which keeps the sums of long rows accurate.
inline constexpr int64_t kStretch = 512;

template <class Body> ADDEROPS_INLINE void each_stretch(int64_t size, const Body &body) {
  for (int64_t begin = 0; begin < size; begin += kStretch)
    body(Range{begin, std::min(size, begin + kStretch)});
}

// Consecutive pixels of some lanes.
template <class T> struct Pixels {
  T *data;
  int64_t pitch, count;

  static Pixels of(Vec<T> *vectors) { return {reinterpret_cast<T *>(vectors), kLanes<T>, kLanes<T>}; }

  ADDEROPS_INLINE Vec<T> operator[](int64_t i) const { return load_first(data + i * pitch, count); }
  ADDEROPS_INLINE void set(int64_t i, Vec<T> value) const { store_first(data + i * pitch, value, count); }
};

// Rows of such pixels.
template <class T> struct Plane {
  Pixels<T> top;
  int64_t row;

  ADDEROPS_INLINE Pixels<T> operator[](int64_t r) const { return {top.data + r * row, top.pitch, top.count}; }
  ADDEROPS_INLINE Vec<T> operator()(int64_t r, int64_t w) const { return (*this)[r][w]; }
};

// Copy some pixels of some lanes of sample `n` out of the maps, and back.
template <class T> void gather(const Maps<T> &maps, int64_t n, Lanes lanes, Range pixels, Pixels<T> to);
template <class T> void scatter(Pixels<T> from, const Maps<T> &maps, int64_t n, Lanes lanes, Range pixels);

// A channels-last copy of some pixels of all `channels`.
template <class T> void interleave(const Maps<T> &maps, int64_t n, int64_t channels, Range pixels, T *to);

enum class Access { kRead, kWrite };

// Some rows of some lanes of one sample. Absent maps and empty lanes read as zeros and ignore writes.
template <class T> class Strip {
public:
  Strip(const Maps<T> &maps, int64_t n, Lanes lanes, Range rows, int64_t width, Access access = Access::kRead)
      : n_(n), lanes_(lanes), rows_(rows), width_(width) {
    if (!maps.data || lanes.count <= 0) {
      pixels_ = {nothing_, 0, 0};
    } else if (lanes.step * maps.channel == 1 && !maps.narrow()) {
      pixels_ = {maps.at(n, lanes.first, rows.begin * width), maps.pixel, lanes.count};
    } else {
      pixels_ = Pixels<T>::of(copy_.get<Vec<T>>(rows.size() * width));
      if (access == Access::kRead)
        gather(maps, n, lanes, {rows.begin * width, rows.end * width}, pixels_);
      else
        pending_ = &maps;
    }
  }
  ~Strip() {
    if (pending_)
      scatter(pixels_, *pending_, n_, lanes_, {rows_.begin * width_, rows_.end * width_});
  }

  bool empty() const { return !pixels_.count; }
  ADDEROPS_INLINE Pixels<T> row(int64_t h) const {
    return {pixels_.data + (h - rows_.begin) * width_ * pixels_.pitch, pixels_.pitch, pixels_.count};
  }
  ADDEROPS_INLINE Plane<T> plane(int64_t h) const { return {row(h), width_ * pixels_.pitch}; }

private:
  Pixels<T> pixels_;
  int64_t n_;
  Lanes lanes_;
  Range rows_;
  int64_t width_;
  const Maps<T> *pending_ = nullptr;
  Buffer copy_;
  alignas(64) static inline T nothing_[kLanes<T>];
};

} // namespace adderops::ghost
