// The Ghost kernels keep one channel in each lane. This file presents maps of either layout that way:
// channels-last ones where they lie, and the others through a transposed copy of a few rows.
#pragma once

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace adderops::ghost {

// Element (n, c, p) is data[offset + n * sample + c * channel + p * pixel], with p counting through the rows.
template <class T> struct Maps {
  T *data = nullptr;
  int64_t sample = 0, channel = 0, pixel = 0, offset = 0;

  static Maps dense(const void *data, const int64_t (&sizes)[4], bool channels_last) {
    const int64_t pixels = sizes[2] * sizes[3];
    T *values = static_cast<T *>(const_cast<void *>(data));
    return {values, sizes[1] * pixels, channels_last ? 1 : pixels, channels_last ? sizes[1] : 1};
  }
  T *at(int64_t n, int64_t c, int64_t p) const {
    return data + (offset + n * sample + c * channel + p * pixel);
  }
};

// The channels first, first + step and so on, which fill `count` lanes. The other lanes read as zeros.
struct Lanes {
  int64_t first, step, count;
};

// Calls body(i, count) for the vectors of `size` values.
template <class T, class Body> ADDEROPS_INLINE void each_vector(int64_t size, const Body &body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= size; i += kLanes<T>)
    body(i, kLanes<T>);
  if (i < size)
    body(i, size - i);
}

// Consecutive pixels of some lanes.
template <class T> struct Pixels {
  T *data;
  int64_t pitch, count;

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

template <class T>
void gather(const T *from, int64_t lane_stride, int64_t pixel_stride, int64_t lanes, int64_t pixels,
            Vec<T> *to);
template <class T>
void scatter(const Vec<T> *from, int64_t lane_stride, int64_t pixel_stride, int64_t lanes, int64_t pixels,
             T *to);

// Some rows of some lanes of one sample. Absent maps and empty lanes read as zeros and ignore writes.
template <class T> class Strip {
public:
  enum Access { kRead = 1, kWrite = 2, kUpdate = 3 };

  Strip(const Maps<T> &maps, int64_t n, Lanes lanes, Range rows, int64_t width, int access, Scratch &staging)
      : first_row_(rows.begin), width_(width) {
    if (!maps.data || lanes.count <= 0) {
      pixels_ = {nothing_, 0, 0};
      return;
    }
    T *start = maps.at(n, lanes.first, rows.begin * width);
    const int64_t lane_stride = lanes.step * maps.channel, size = rows.size() * width;
    if (lane_stride == 1) {
      pixels_ = {start, maps.pixel, lanes.count};
      return;
    }
    Vec<T> *copy = staging.get<Vec<T>>(size);
    pixels_ = {reinterpret_cast<T *>(copy), kLanes<T>, kLanes<T>};
    if (access & kRead)
      gather(start, lane_stride, maps.pixel, lanes.count, size, copy);
    if (access & kWrite)
      pending_ = {start, lane_stride, maps.pixel, lanes.count, size};
  }
  Strip(const Strip &) = delete;
  ~Strip() {
    if (const auto &[to, lane_stride, pixel_stride, lanes, size] = pending_; to)
      scatter(reinterpret_cast<const Vec<T> *>(pixels_.data), lane_stride, pixel_stride, lanes, size, to);
  }

  bool empty() const { return !pixels_.count; }
  ADDEROPS_INLINE Pixels<T> row(int64_t h) const {
    return {pixels_.data + (h - first_row_) * width_ * pixels_.pitch, pixels_.pitch, pixels_.count};
  }

  ADDEROPS_INLINE Plane<T> plane(int64_t h) const { return {row(h), width_ * pixels_.pitch}; }

private:
  Pixels<T> pixels_;
  int64_t first_row_, width_;
  struct {
    T *to;
    int64_t lane_stride, pixel_stride, lanes, size;
  } pending_{};
  alignas(64) static inline T nothing_[kLanes<T>];
};

} // namespace adderops::ghost
