// Depthwise convolution, one output row at a time, from a window of zero-padded rows that stays in L1.
#pragma once

#include "cpu/ghost/traffic.h"

namespace adderops::ghost {

inline constexpr int kMaxKernel = 7;
// Pixels computed together: enough sums to cover the latency of two multiply-add pipes.
inline constexpr int kRowTile = 8;

// The last `height` rows pushed, oldest first. Each has `padding` zeros before it, and zeros after it as far
// as a whole tile reads.
template <class T> class Window {
public:
  using V = Vec<T>;

  // Rows that will be filled only in part need `holes`, which makes zeros of the rest.
  Window(int64_t height, int64_t width, int64_t padding, bool holes)
      : height_(height), padding_(padding), pitch_(round_up(width, 2 * kRowTile) + 2 * padding) {
    memory_ = buffer_.get<V>(height * pitch_);
    for (V *row = memory_; row < memory_ + height * pitch_; row += pitch_) {
      std::fill_n(row, padding, V{});
      std::fill(row + padding + (holes ? 0 : width), row + pitch_, V{});
    }
  }

  // Returns the new row to fill, unless it lies outside the maps.
  ADDEROPS_INLINE V *push(bool inside) {
    ADDEROPS_UNROLL
    for (int i = 0; i + 1 < kMaxKernel; ++i)
      rows_[i] = rows_[i + 1];
    next_ = next_ + 1 == height_ ? 0 : next_ + 1;
    V *row = memory_ + next_ * pitch_;
    rows_[kMaxKernel - 1] = inside ? row : nullptr;
    return row + padding_;
  }
  // Null stands for a row of zeros.
  const V *const *rows() const { return rows_ + kMaxKernel - height_; }

private:
  int64_t height_, padding_, pitch_, next_ = 0;
  Buffer buffer_;
  V *memory_;
  const V *rows_[kMaxKernel] = {};
};

// For one kernel width and stride. `row` has room for a whole number of tiles.
template <class T> struct RowKernels {
  using V = Vec<T>;
  // row[w] = sum over i, j of window[i][w * stride + j] * taps[i][j]
  void (*convolve)(const V *const *window, int64_t height, const T *taps, int64_t width, V *row,
                   Traffic &traffic);
  // taps[i][j] += sum over some w of window[i][w * stride + j] * row[w], where `row` ends in zeros
  void (*correlate)(const V *const *window, int64_t height, const V *row, Range columns, V *taps);

  static RowKernels choose(int64_t kernel_width, int64_t stride);
};

} // namespace adderops::ghost
