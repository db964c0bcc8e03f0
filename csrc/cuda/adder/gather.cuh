// The forward pass and the input gradient as one problem. Each element of the result gathers, over the taps
// and over the source channels of its group, terms of one source value and one weight:
//
//                    result           source            term
//   forward          output           input             abs(source - w), subtracted from the bias
//   input gradient   input gradient   output gradient   source · slope(w - x), with the result's own x
//
// Under a stride, only some taps reach a given input row. Rows that are equal modulo the stride, a phase,
// share those taps, and each phase is a problem of stride 1. The forward pass has one phase.
#pragma once

#include <algorithm>
#include <numeric>

#include "../divisor.cuh"
#include "../view.cuh"
#include "epilogue.cuh"
#include "terms.cuh"

namespace adderops {

enum class Pass { kForward, kInputGrad };

// One phase of one axis. Its position p and tap t pair these indices:
//   result  phase + p · result_step
//   source  source_origin + p · source_step + t · source_tap_step
//   weight  first_tap + t · tap_step
struct Walk {
  int64_t result_step, source_origin, source_step, source_tap_step, first_tap, tap_step, taps;
};

class Axis {
public:
  Axis(Pass pass, const adderops_conv &conv, int i)
      : kernel_(conv.weight.sizes[2 + i]), padding_(conv.padding[i]), dilation_(conv.dilation[i]),
        stride_(conv.stride[i]) {
    result_size = conv.output.sizes[2 + i], source_size = conv.input.sizes[2 + i];
    if (pass == Pass::kInputGrad) {
      std::swap(result_size, source_size);
      phases = std::min(stride_.value, result_size);
      common_ = std::gcd(stride_.value, dilation_);
      period_ = stride_.value / common_.value;
      dilation_ /= common_.value;
      inverse_ = modular_inverse(dilation_, period_.value);
    }
    positions = pass == Pass::kInputGrad ? ceil_div(result_size, stride_.value) : result_size;
  }

  template <Pass P> ADDEROPS_INLINE Walk walk(int64_t phase) const {
    if (P == Pass::kForward)
      return {1, -padding_, stride_.value, dilation_, 0, 1, kernel_};
    if (stride_.value == 1)
      return {1, padding_, 1, -dilation_, 0, 1, kernel_};
    // Tap t reaches the phase if t · dilation = phase + padding modulo the stride. Divided by their common
    // factor, the dilation has an inverse.
    int64_t target = phase + padding_;
    const bool reached = common_.peel(target) == 0;
    int64_t product = target * inverse_;
    const int64_t first = period_.peel(product), offset = target - first * dilation_;
    const int64_t origin = offset < 0 ? -period_.quotient(-offset) : period_.quotient(offset);
    const int64_t taps = reached && first < kernel_ ? period_.quotient(kernel_ - 1 - first) + 1 : 0;
    return {stride_.value, origin, 1, -dilation_, first, period_.value, taps};
  }

  // The phase of a result index, which becomes the position within it.
  template <Pass P> ADDEROPS_INLINE int64_t peel_phase(int64_t &index) const {
    return P == Pass::kForward || stride_.value == 1 ? 0 : stride_.peel(index);
  }

  // No index that a walk forms, padding included, is larger in magnitude.
  int64_t reach() const { return result_size + source_size + padding_ + stride_.value + kernel_ * dilation_; }

  int64_t result_size, source_size;
  Divisor phases, positions; // the last position may lie beyond the result in some phases

private:
  static int64_t modular_inverse(int64_t value, int64_t modulus) {
    int64_t a = value, b = modulus, x = 1, y = 0; // a = x · value and b = y · value throughout
    while (b) {
      x -= a / b * y, a %= b;
      std::swap(a, b), std::swap(x, y);
    }
    return (x % modulus + modulus) % modulus;
  }

  int64_t kernel_, padding_, dilation_, inverse_ = 0;
  Divisor stride_, common_, period_;
};

struct Gather {
  Gather(Pass pass, const adderops_conv &conv, const adderops_conv_tensors &tensors, const Epilogue &fused)
      : source(pass == Pass::kForward ? View(tensors.input, conv.input, conv.dtype, conv.groups)
                                      : View(tensors.operand, conv.output, ADDEROPS_FLOAT32, conv.groups)),
        result(pass == Pass::kForward
                   ? View(tensors.result, conv.output, fused.scale ? conv.dtype : int64_t{ADDEROPS_FLOAT32},
                          conv.groups)
                   : View(tensors.result, conv.input, conv.dtype, conv.groups)),
        input(tensors.input, conv.input, conv.dtype, conv.groups),
        weight(tensors.weight, conv.weight, ADDEROPS_FLOAT32, 1),
        bias(pass == Pass::kForward ? static_cast<const float *>(tensors.operand) : nullptr),
        rows(pass, conv, 0), columns(pass, conv, 1), batch(conv.input.sizes[0]), groups(conv.groups),
        result_channels(conv.weight.sizes[0] / groups), source_channels(conv.weight.sizes[1]),
        taps(conv.weight.sizes[2] * conv.weight.sizes[3]), weight_group(result_channels * weight.sample),
        knee(conv.sign ? 0.f : 1.f), epilogue(fused) {
    if (pass == Pass::kInputGrad) {
      std::swap(result_channels, source_channels);
      std::swap(weight.sample, weight.channel);
    }
  }

  ADDEROPS_INLINE Address weight_at(int64_t group, int64_t result_channel, const Walk &row,
                                    const Walk &column) const {
    return weight.at(result_channel, 0, row.first_tap, column.first_tap) + group * weight_group;
  }

  View source, result, input;
  View weight; // of group 0, as (result channel, source channel, row, column)
  const float *bias;
  Axis rows, columns;
  int64_t batch, groups;
  int64_t result_channels, source_channels; // in each group
  int64_t taps;
  uint64_t weight_group; // bytes from one group's weights to the next
  float knee;
  Epilogue epilogue;
};

// Tells the compiler what the host knows: an output's gradient is never 16-bit.
template <bool MayBe16Bit> ADDEROPS_INLINE Format format_of(const View &view) {
  return {MayBe16Bit ? view.format.dtype : int(ADDEROPS_FLOAT32), view.format.quads};
}

} // namespace adderops
