// A dense convolution of odd size, padded by half of that, as the matrix products of matmul.h.
//
// Usually the pixels are the rows of a product and the weights its panels, which gives channels-last results.
// A 1x1 convolution of contiguous maps can have the weights as rows and the pixels as panels, and give
// planes.
#pragma once

#include "cpu/ghost/matmul.h"
#include "cpu/ghost/tiling.h"

namespace adderops::ghost {

template <class T> struct Convolution {
  int64_t channels, height, width; // of the input
  int64_t kernel[2], stride;
  Panels<T> panels; // of the output's channels
  // The output's channels by the depth, which counts through the kernel's rows, columns and input channels.
  Maps<T> weights;
  const T *packed = nullptr; // all the panels, in place of `weights`

  int64_t depth() const { return kernel[0] * kernel[1] * channels; }
  bool is_pointwise() const { return kernel[0] * kernel[1] * stride == 1; }
  int64_t output_height() const { return (height - 1) / stride + 1; }
  int64_t output_width() const { return (width - 1) / stride + 1; }

  // Whether a product may give planes, and they would leave few lanes idle.
  bool suits_planes(const Maps<T> &input) const {
    const int64_t pixels = height * width;
    return is_pointwise() && input.channel >= kPanelVectors * kLanes<T> &&
           8 * round_up(pixels, kLanes<T>) <= 9 * pixels;
  }

  // A pass over the output's rows, by panels, and the Traffic steps of a row.
  Job job(int64_t batch) const;
  double row_steps(bool planes) const;

  void pack(Range some_panels, T *to) const;
};

// One task's share of a convolution: some of the panels, a band at a time.
template <class T> class Product {
public:
  Product(const Convolution<T> &conv, const Maps<T> &input, Range panels, Traffic &traffic);

  // Readies the input of some output rows.
  void load(Band band);
  // Writes a panel's channels for the pixels of the band, `pitch` apart.
  void write_pixels(int64_t panel, T *to, int64_t pitch);

  // Writes all its channels for a band that needs no loading.
  void write_planes(Band band, const Maps<T> &to);

private:
  const T *weights(int64_t panel) const;
  void load_padded();

  const Convolution<T> &conv_;
  const Maps<T> &input_;
  const Range panels_;
  Traffic &traffic_;
  Buffer packed_, staged_;
  const T *first_panel_;
  Band band_{};
  Rows<T> rows_{};
};

} // namespace adderops::ghost
