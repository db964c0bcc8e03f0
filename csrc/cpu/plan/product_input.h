// The input under a box of output pixels, as product.cpp reads it: padded, channels-last and of type T.
#pragma once

#include "cpu/adder/plan.h"
#include "cpu/plan/steps.h"
#include "cpu/tile_axis.h"

namespace adderops::plan {

template <class T> TileAxis input_axis(const StepCall<T> &call, int axis, int64_t outputs) {
  return {conv_params(call.step, {}, {}), axis, outputs, axis && call.source.is_planar() ? 3 : 1};
}

template <class T> class BoxInput {
public:
  // A pointwise layer takes each map as one row, and reads it in place if it can.
  BoxInput(const StepCall<T> &call, const Box &box, bool pointwise)
      : rows(input_axis(call, 0, box.rows.size())), columns(input_axis(call, 1, box.columns.size())),
        source_(call.source), box_(box), height_(rows.entries(box.rows.size())),
        width_(columns.entries(box.columns.size())) {
    if (pointwise && source_.has_channel_lanes() && (box.images.size() == 1 || width_ == source_.pixels()))
      data_ = source_.at(box.images.begin, 0, box.columns.begin), pitch_ = source_.pixel;
    else
      copy_rows(pointwise ? source_.pixels() : source_.width);
  }

  // Where a window starts, and how far on each tap lies, in pixels. The arguments count within the box.
  int64_t window(int64_t n, int64_t y, int64_t x) const {
    return (n * height_ + y * rows.output_step) * width_ + x * columns.output_step;
  }
  int64_t tap(int64_t i, int64_t j) const { return i * rows.tap_step * width_ + j * columns.tap_step; }

  const T *data() const { return data_; }
  int64_t pitch() const { return pitch_; }

  // Returns -sum(x) / 2 over each window, at the index that `window` gives.
  const T *window_sums() {
    constexpr int L = kLanes<T>;
    const int64_t pixels = box_.images.size() * height_ * width_;
    T *const totals = sums_.get<T>(2 * (pixels + L)), *const sums = totals + pixels + L;
    store(totals + pixels, Vec<T>{});
    sum_channels(pixels, totals);
    for (int64_t n = 0; n < box_.images.size(); ++n)
      for (int64_t y = 0; y < box_.rows.size(); ++y)
        for (int64_t at = window(n, y, 0), last = window(n, y, box_.columns.size() - 1); at <= last;
             at += L) {
          Vec<T> total{};
          for (int64_t i = 0; i < rows.kernel; ++i)
            for (int64_t j = 0; j < columns.kernel; ++j)
              total += load(totals + at + tap(i, j));
          store(sums + at, total * T(-0.5));
        }
    return sums;
  }

  const TileAxis rows, columns;

private:
  void copy_rows(int64_t source_width) {
    const int64_t channels = pitch_ = source_.channels;
    T *to = copy_.get<T>(box_.images.size() * height_ * width_ * channels);
    data_ = to;
    const auto pad = [&](int64_t count) { to = std::fill_n(to, count * channels, T(0)); };
    const auto span = [&](int64_t n, int64_t y, int64_t first, int64_t count) {
      const int64_t begin = std::clamp<int64_t>(-first, 0, count),
                    end = std::clamp(source_width - first, begin, count);
      pad(begin);
      if (const int64_t at = y * source_width + first; begin < end)
        interleave(source_, n, channels, {at + begin, at + end}, to);
      to += (end - begin) * channels;
      pad(count - end);
    };
    for (int64_t n = box_.images.begin; n < box_.images.end; ++n)
      for (int64_t i = 0; i < height_; ++i) {
        const int64_t y = rows.source(box_.rows.begin, i), first = columns.source(box_.columns.begin, 0);
        if (y < 0 || y >= source_.height)
          pad(width_);
        else if (!columns.apart)
          span(n, y, first, width_);
        else
          for (int64_t x = 0; x < box_.columns.size(); ++x)
            for (int64_t j = 0; j < columns.kernel; ++j)
              span(n, y, first + x * columns.stride + j * columns.dilation, 1);
      }
  }

  // Writes whole vectors.
  void sum_channels(int64_t pixels, T *totals) const {
    constexpr int L = kLanes<T>;
    for (int64_t first = 0; first < pixels; first += L) {
      Vec<T> sums[L];
      const T *x[L];
      ADDEROPS_UNROLL
      for (int i = 0; i < L; ++i)
        sums[i] = Vec<T>{}, x[i] = data_ + std::min(first + i, pixels - 1) * pitch_;
      each_vector<T>(source_.channels, [&](int64_t c, int64_t lanes) ADDEROPS_INLINED {
        ADDEROPS_UNROLL
        for (int i = 0; i < L; ++i)
          sums[i] += lanes == L ? load(x[i] + c) : load_first(x[i] + c, lanes);
      });
      store(totals + first, sum_each(sums));
    }
  }

  const Value<T> &source_;
  const Box &box_;
  const int64_t height_, width_;
  const T *data_;
  int64_t pitch_; // elements from one pixel to the next
  Buffer copy_, sums_;
};

} // namespace adderops::plan
