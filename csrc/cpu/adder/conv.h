// A convolution's geometry in the kernels' terms, and the ways of running it.
#pragma once

#include <utility>

#include "adderops.h"
#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace adderops {

// One batch entry of an activation, or one filter of the weight. Axis 0 is rows and axis 1 columns.
struct Image {
  int64_t channels, size[2];
  int64_t batch_stride, channel_stride, stride[2];

  explicit Image(const adderops_layout &l)
      : channels(l.sizes[1]), size{l.sizes[2], l.sizes[3]}, batch_stride(l.strides[0]),
        channel_stride(l.strides[1]), stride{l.strides[2], l.strides[3]} {}

  int64_t pixels() const { return size[0] * size[1]; }
  int64_t elements(int64_t batch) const { return batch * channels * pixels(); }
  bool channels_last() const { return channels > 1 && channel_stride == 1; }
  int64_t offset(int64_t n, int64_t row, int64_t column) const {
    return n * batch_stride + row * stride[0] + column * stride[1];
  }
};

struct Conv {
  Image input, weight, output;
  int64_t stride[2], padding[2], dilation[2];
  int64_t batch, groups, in_channels, out_channels; // channels of one group
  int64_t window;                                   // a filter's elements, which are adjacent in memory

  explicit Conv(const adderops_conv &p)
      : input(p.input), weight(p.weight), output(p.output), stride{p.stride[0], p.stride[1]},
        padding{p.padding[0], p.padding[1]}, dilation{p.dilation[0], p.dilation[1]}, batch(p.input.sizes[0]),
        groups(p.groups), in_channels(weight.channels), out_channels(output.channels / groups),
        window(weight.channels * weight.pixels()) {
    if (one_window())
      flatten_window();
    // Kernels run along rows, so make rows as long as the layer allows.
    if (input.size[1] == 1 && output.size[1] == 1)
      swap_axes();
    if (pointwise(0) && pointwise(1))
      for (Image *image : {&input, &output})
        image->size[1] *= std::exchange(image->size[0], 1);
  }

  double terms() const { return double(batch) * output.pixels() * output.channels * window; }

private:
  bool pointwise(int axis) const {
    return weight.size[axis] == 1 && stride[axis] == 1 && input.size[axis] == output.size[axis];
  }

  // Whether each filter covers a whole unpadded image, in the same order.
  bool one_window() const {
    const auto covers = [&](int axis) {
      return weight.size[axis] == input.size[axis] && output.size[axis] == 1 && padding[axis] == 0 &&
             (weight.size[axis] == 1 || (dilation[axis] == 1 && weight.stride[axis] == input.stride[axis]));
    };
    return covers(0) && covers(1) && (groups == 1 || !input.channels_last());
  }

  // Such a layer is a linear one, whose input gradient has no taps that miss the output.
  void flatten_window() {
    for (Image *image : {&input, &weight})
      image->channels *= image->pixels(), image->channel_stride = image->size[0] = image->size[1] = 1;
    in_channels = window;
  }

  void swap_axes() {
    for (int64_t *pair : {stride, padding, dilation, input.size, input.stride, weight.size, weight.stride,
                          output.size, output.stride})
      std::swap(pair[0], pair[1]);
  }
};

template <class T> struct Epilogue;

template <class T> struct Call {
  const Conv &conv;
  const adderops_runtime &runtime;
  const T *input, *weight;
  const T *operand; // the bias or null, or the output's gradient
  T *result;
  bool sign;
  bool direct = false;                   // forward: never the expanded form
  const Epilogue<T> *epilogue = nullptr; // of a fused forward pass, or null

  // Waking a thread costs about as much as this many terms.
  static constexpr double kTermsPerThread = 3e5;

  // `cost` is that of one term, relative to a dense layer's.
  int64_t threads(double cost = 1) const {
    return int64_t(std::clamp(conv.terms() * cost / kTermsPerThread, 1.0, double(runtime.threads)));
  }
};

// The forward pass, by the first of the methods below that suits the call.
template <class T> void adder_forward(const Call<T> &);

// A vector's lanes are neighbouring pixels. Runs any layer.
template <class T> struct PixelLanes {
  static void forward(const Call<T> &), input_grad(const Call<T> &), weight_grad(const Call<T> &);
};

// A vector's lanes are neighbouring elements of a window: for calls with too few pixels to fill one.
template <class T> struct WindowLanes {
  static bool suits(const Conv &);
  static void forward(const Call<T> &), input_grad(const Call<T> &), weight_grad(const Call<T> &);
};

struct Stencil;

// A vector's lanes are neighbouring source channels. These return false if pixels would be faster.
template <class T> struct SourceLanes {
  static bool try_forward(const Call<T> &, const Stencil &), try_input_grad(const Call<T> &, const Stencil &);
};

// A vector's lanes are neighbouring target channels. PixelLanes hands over the layers where that is faster.
struct FilterLanes {
  static bool suits(const Conv &, bool forward);
  static void forward(const Call<float> &), input_grad(const Call<float> &); // the former in expanded form
};
// Narrower vectors gain more from skipping terms.
template <class T> constexpr bool kHasFilterLanes = kVectorBytes == 64 && std::is_same_v<T, float>;

// Depthwise layers and those with a few channels in each group, by the methods in narrow/.
template <class T> struct NarrowGroups {
  static bool suits(const Conv &);
  static void forward(const Call<T> &), input_grad(const Call<T> &), weight_grad(const Call<T> &);
};

} // namespace adderops
