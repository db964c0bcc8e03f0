// What becomes of the sums on their way out: act((bias - sum / gain) * scale + shift + residual).
#pragma once

#include "bytes.h"
#include "cpu/activation.h"

namespace adderops::quantized {

// Without a scale, the output is the sums' own bits.
class Finish {
public:
  struct Affine {
    Floats scale, shift; // of a sum

    Affine of_lane(int lane) const { return {splat(scale[lane]), splat(shift[lane])}; }
  };

  // Each store fetches the line that lies `ahead` elements on.
  Finish(const adderops_quantized_tensors &tensors, int64_t ahead)
      : weights_(tensors.weights), residual_(static_cast<const float *>(tensors.residual)),
        output_(static_cast<float *>(tensors.output)), ahead_(ahead) {}

  ADDEROPS_INLINE Affine affine(int64_t first, int64_t channels) const {
    if (!weights_.scale)
      return {Floats{}, Floats{}};
    const Floats scale = load_first(weights_.scale + first, channels);
    return {scale / -weights_.grid[0], load_first(weights_.bias + first, channels) * scale +
                                           load_first(weights_.shift + first, channels)};
  }

  // Stores `count` adjacent outputs.
  template <class Activation>
  ADDEROPS_INLINE void operator()(Sums sums, const Affine &affine, const Activation &activation, int64_t at,
                                  int64_t count) const {
    Floats y = Floats(sums);
    __builtin_prefetch(output_ + at + ahead_, 1, 2);
    if (weights_.scale) {
      y = __builtin_convertvector(sums, Floats) * affine.scale + affine.shift;
      if (residual_) {
        __builtin_prefetch(residual_ + at + ahead_, 0, 2);
        y += count == kPanel ? load(residual_ + at) : load_first(residual_ + at, count);
      }
      y = activation(y);
    }
    count == kPanel ? store(output_ + at, y) : store_first(output_ + at, y, count);
  }

private:
  const adderops_quantized_weights weights_;
  const float *const residual_;
  float *const output_;
  const int64_t ahead_;
};

} // namespace adderops::quantized
