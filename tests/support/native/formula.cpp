// The adder formulas of formula.py, term by term in float64 and a hundred times as fast. It shares no code
// with csrc. Maps are (batch, height, width, groups, channels) and the weight is (height, width, groups,
// filters, channels).
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

struct Shape {
  int64_t batch, groups, channels, filters;
  int64_t input[2], output[2], kernel[2], stride[2], padding[2], dilation[2];
  int64_t sign_input_grad, sign_weight_grad;
};

namespace {

// Calls run(pixel or -1, first weight, output) for each tap, output pixel, group and filter. A tap's channels
// start at those offsets.
template <class Run> void for_each_tap(const Shape &s, const Run &run) {
  for (int64_t n = 0, first_output = 0; n < s.batch; ++n)
    for (int64_t row = 0; row < s.output[0]; ++row)
      for (int64_t column = 0; column < s.output[1]; ++column, first_output += s.groups * s.filters)
        for (int64_t i = 0, weight = 0; i < s.kernel[0]; ++i)
          for (int64_t j = 0; j < s.kernel[1]; ++j) {
            const int64_t y = row * s.stride[0] + i * s.dilation[0] - s.padding[0];
            const int64_t x = column * s.stride[1] + j * s.dilation[1] - s.padding[1];
            const bool inside = 0 <= y && y < s.input[0] && 0 <= x && x < s.input[1];
            const int64_t pixel = inside ? ((n * s.input[0] + y) * s.input[1] + x) * s.groups : 0;
            for (int64_t group = 0, output = first_output; group < s.groups; ++group)
              for (int64_t k = 0; k < s.filters; ++k, weight += s.channels)
                run(inside ? (pixel + group) * s.channels : -1, weight, output++);
          }
}

double sign(double v) { return (v > 0 ? 1.0 : 0.0) - (v < 0 ? 1.0 : 0.0); }

} // namespace

// Each function adds to results that start as zeros.

extern "C" void distance(const Shape *shape, const double *input, const double *weight, double *output) {
  const Shape s = *shape;
  const std::vector<double> zeros(s.channels);
  for_each_tap(s, [&](int64_t pixel, int64_t tap, int64_t at) {
    const double *x = pixel < 0 ? zeros.data() : input + pixel, *w = weight + tap;
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t c = 0; c < s.channels; ++c)
      sum += std::abs(x[c] - w[c]);
    output[at] += sum;
  });
}

// `reaching` takes the sum of the squared gradients that reach each pixel's group, at its first channel.
extern "C" void gradients(const Shape *shape, const double *input, const double *weight, const double *grad,
                          double *input_grad, double *weight_grad, double *reaching) {
  const Shape s = *shape;
  std::vector<double> zeros(s.channels), unused(s.channels);
  for_each_tap(s, [&](int64_t pixel, int64_t tap, int64_t at) {
    const double *x = pixel < 0 ? zeros.data() : input + pixel, *w = weight + tap, g = grad[at];
    double *__restrict dx = pixel < 0 ? unused.data() : input_grad + pixel;
    double *__restrict dw = weight_grad + tap;
    for (int64_t c = 0; c < s.channels; ++c) {
      const double difference = x[c] - w[c];
      dx[c] -= g * (s.sign_input_grad ? sign(difference) : std::min(std::max(difference, -1.0), 1.0));
      dw[c] += g * (s.sign_weight_grad ? sign(difference) : difference);
    }
    if (pixel >= 0)
      reaching[pixel] += g * g;
  });
}
