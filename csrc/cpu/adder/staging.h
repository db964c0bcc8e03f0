// Channels-last access to a box of pixels: in place if the tensor is channels-last, else through a copy.
#pragma once

#include "cpu/simd.h"
#include "stencil.h"

namespace adderops {

// Transposes `rows` runs of `count` elements. Element i of every run goes to the run at `destination(i)`,
// which is called in order. Writes whole vectors if `Padded`, with zeros past the last row.
template <bool Padded, class T, class Destination>
void transpose_runs(const T *from, int64_t stride, int64_t rows, int64_t count,
                    const Destination &destination) {
  constexpr int L = kLanes<T>;
  for (int64_t i = 0; i < count; i += L) {
    const int64_t lanes = std::min<int64_t>(L, count - i);
    T *to[L];
    for (int j = 0; j < lanes; ++j)
      to[j] = destination(i + j);
    for (int64_t r = 0; r < rows; r += L) {
      const int64_t height = std::min<int64_t>(L, rows - r);
      Vec<T> square[L];
      ADDEROPS_UNROLL
      for (int j = 0; j < L; ++j)
        square[j] = j < height ? load_first(from + (r + j) * stride + i, lanes) : Vec<T>{};
      transpose(square);
      ADDEROPS_UNROLL
      for (int j = 0; j < L; ++j)
        if (j < lanes)
          Padded ? store(to[j] + r, square[j]) : store_first(to[j] + r, square[j], height);
    }
  }
}

class Staging {
public:
  Staging(const Image &image, const Box &box, Range channels)
      : image_(image), box_(box), channels_(channels) {
    if (image.channels_last()) {
      // Not the image's own, which along an axis of size 1 may be too large for 32-bit offsets.
      strides_[2] = image.channels, strides_[1] = image.size[1] * strides_[2],
      strides_[0] = image.elements(1);
      return;
    }
    strides_[2] = channels.size(), strides_[1] = box.columns.size() * strides_[2],
    strides_[0] = box.rows.size() * strides_[1];
  }

  // From the box's first pixel, in what `read` and `writable` return.
  int64_t offset(int64_t n, int64_t row, int64_t column) const {
    return (n - box_.images.begin) * strides_[0] + (row - box_.rows.begin) * strides_[1] +
           (column - box_.columns.begin) * strides_[2];
  }
  int64_t stride(int axis) const { return strides_[1 + axis]; }

  template <class T> T *writable(T *tensor, Scratch &memory) const {
    if (image_.channels_last())
      return tensor + image_.offset(box_.images.begin, box_.rows.begin, box_.columns.begin) + channels_.begin;
    return memory.get<std::remove_const_t<T>>(box_.images.size() * strides_[0]);
  }

  template <class T> const T *read(const T *tensor, Scratch &memory) const {
    if (!tensor || image_.channels_last())
      return tensor ? writable(tensor, memory) : nullptr;
    T *copy = memory.get<T>(box_.images.size() * strides_[0]);
    each_run([&](int64_t in_tensor, int64_t in_copy, int64_t pixels) {
      transpose_runs<false>(tensor + in_tensor, image_.channel_stride, channels_.size(), pixels,
                            [&](int64_t pixel) { return copy + in_copy + pixel * strides_[2]; });
    });
    return copy;
  }

  template <class T> void write_back(const T *copy, T *tensor) const {
    if (!image_.channels_last())
      each_run([&](int64_t in_tensor, int64_t in_copy, int64_t pixels) {
        transpose_runs<false>(copy + in_copy, strides_[2], pixels, channels_.size(),
                              [&](int64_t c) { return tensor + in_tensor + c * image_.channel_stride; });
      });
  }

private:
  // Over the box's runs of pixels that are neighbours in a contiguous tensor.
  template <class Body> void each_run(const Body &body) const {
    const int64_t rows = box_.columns.size() == image_.size[1] ? box_.rows.size() : 1;
    for (int64_t n = box_.images.begin; n < box_.images.end; ++n)
      for (int64_t r = box_.rows.begin; r < box_.rows.end; r += rows)
        body(image_.offset(n, r, box_.columns.begin) + channels_.begin * image_.channel_stride,
             offset(n, r, box_.columns.begin), rows * box_.columns.size());
  }

  const Image &image_;
  const Box box_;
  const Range channels_;
  int64_t strides_[3];
};

} // namespace adderops
