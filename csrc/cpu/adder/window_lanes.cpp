// The three passes for calls with few output pixels. Reading the weight bounds them, so the few windows are
// unfolded into its order. The call is then a linear layer, which pairs rows.
#include <vector>

#include "epilogue.h"
#include "row_pairs.h"

namespace adderops {
namespace {

template <class T> class Unfolded {
public:
  explicit Unfolded(const Call<T> &call) : call_(call) {
    each_input([&](int64_t in_window, int64_t in_tensor) { x_[in_window] = call.input[in_tensor]; });
  }

  void forward() {
    RowPairs<T>::forward(linear_call(call_.operand, y_.data()));
    each_output([&](int64_t in_rows, int64_t in_tensor) { call_.result[in_tensor] = y_[in_rows]; });
    if (call_.epilogue)
      call_.epilogue->apply(call_);
  }

  void input_grad() {
    std::vector<T> dx(x_.size());
    RowPairs<T>::input_grad(linear_call(gradient(), dx.data()));
    std::fill_n(call_.result, conv_.input.elements(conv_.batch), T(0));
    each_input([&](int64_t in_window, int64_t in_tensor) { call_.result[in_tensor] += dx[in_window]; });
  }

  void weight_grad() { RowPairs<T>::weight_grad(linear_call(gradient(), call_.result)); }

private:
  static adderops_layout matrix(int64_t rows, int64_t columns) {
    return {{rows, columns, 1, 1}, {columns, 1, 1, 1}};
  }

  Call<T> linear_call(const T *operand, T *result) const {
    return {linear_, call_.runtime, x_.data(), call_.weight, operand, result, call_.sign};
  }

  const T *gradient() {
    each_output([&](int64_t in_rows, int64_t in_tensor) { y_[in_rows] = call_.operand[in_tensor]; });
    return y_.data();
  }

  // Calls visit(index, image, row, column) for every output pixel.
  template <class Visit> void each_pixel(const Visit &visit) const {
    const Image &output = conv_.output;
    for (int64_t p = 0; p < pixels_; ++p)
      visit(p, p / output.pixels(), p / output.size[1] % output.size[0], p % output.size[1]);
  }

  template <class Visit> void each_output(const Visit &visit) const {
    const Image output = conv_.output;
    each_pixel([&](int64_t p, int64_t n, int64_t row, int64_t column) {
      for (int64_t k = 0, first = output.offset(n, row, column); k < output.channels; ++k)
        visit(p * output.channels + k, first + k * output.channel_stride);
    });
  }

  // Passes over the padding.
  template <class Visit> void each_input(const Visit &visit) const {
    const Image input = conv_.input, weight = conv_.weight;
    each_pixel([&](int64_t p, int64_t n, int64_t output_row, int64_t output_column) {
      for (int64_t tap = 0; tap < weight.pixels(); ++tap) {
        const int64_t i = tap / weight.size[1], j = tap % weight.size[1];
        const int64_t row = output_row * conv_.stride[0] + i * conv_.dilation[0] - conv_.padding[0];
        const int64_t column = output_column * conv_.stride[1] + j * conv_.dilation[1] - conv_.padding[1];
        if (row < 0 || row >= input.size[0] || column < 0 || column >= input.size[1])
          continue;
        for (int64_t g = 0; g < conv_.groups; ++g) {
          const int64_t window = (p * conv_.groups + g) * conv_.window + weight.offset(0, i, j);
          const int64_t pixel = input.offset(n, row, column) + g * weight.channels * input.channel_stride;
          for (int64_t c = 0; c < weight.channels; ++c)
            visit(window + c * weight.channel_stride, pixel + c * input.channel_stride);
        }
      }
    });
  }

  const Call<T> &call_;
  const Conv &conv_ = call_.conv;
  const int64_t pixels_ = conv_.batch * conv_.output.pixels(), filters_ = conv_.output.channels;
  const Conv linear_{{matrix(pixels_, conv_.groups *conv_.window),
                      matrix(filters_, conv_.window),
                      matrix(pixels_, filters_),
                      {1, 1},
                      {0, 0},
                      {1, 1},
                      conv_.groups,
                      0,
                      0,
                      0}};
  std::vector<T> x_ = std::vector<T>(linear_.input.elements(pixels_)),
                 y_ = std::vector<T>(pixels_ * filters_);
};

} // namespace

template <class T> bool WindowLanes<T>::suits(const Conv &conv) {
  // Beyond a vector of pixels, unfolding them one value at a time takes many filters to repay.
  constexpr int64_t kManyFilters = 256;
  const int64_t most = conv.out_channels >= kManyFilters ? kLanes<T> : kLanes<T> * 3 / 4;
  return conv.batch * conv.output.pixels() <= most && conv.window >= kLanes<T>;
}

template <class T> void WindowLanes<T>::forward(const Call<T> &call) { Unfolded<T>(call).forward(); }
template <class T> void WindowLanes<T>::input_grad(const Call<T> &call) { Unfolded<T>(call).input_grad(); }
template <class T> void WindowLanes<T>::weight_grad(const Call<T> &call) { Unfolded<T>(call).weight_grad(); }

template struct WindowLanes<float>;
template struct WindowLanes<double>;

} // namespace adderops
