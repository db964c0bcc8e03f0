// A norm's parameters for one vector of channels. `read(values, otherwise)` takes the lanes from an array of
// all the channels, or gives `otherwise` if there is none.
//
// With g the gradient of a norm's output and d the distance of its input from the mean, that input's is
//     scale * g - (offset + slope * d),  offset = scale * mean(g),  slope = scale * mean(g * d) / (var +
//     eps),
// where the bracket is there only with batch statistics.
#pragma once

#include <cmath>

#include "cpu/ghost/maps.h"

namespace adderops::ghost {

// 1 / sqrt(var + eps), or 1 for a norm without statistics.
template <class Read> auto inverse_deviation(const adderops_norm &norm, double eps, const Read &read) {
  auto deviation = read(norm.var, 1);
  using T = Scalar<decltype(deviation)>;
  if (!norm.var)
    return deviation;
  for (int lane = 0; lane < kLanes<T>; ++lane)
    deviation[lane] = std::sqrt(deviation[lane] + T(eps));
  return T(1) / deviation;
}

template <class T> struct Affine {
  Vec<T> mean, scale, bias;

  template <class Read> static Affine of(const adderops_norm &norm, double eps, const Read &read) {
    return {read(norm.mean, 0), inverse_deviation(norm, eps, read) * read(norm.weight, 1),
            read(norm.bias, 0)};
  }
  ADDEROPS_INLINE Vec<T> operator()(Vec<T> value) const { return (value - mean) * scale + bias; }
};

template <class T> struct Bracket {
  Vec<T> offset{}, slope{};

  // Of the first or the second norm, once the gradients of its parameters are there.
  template <class Read>
  static Bracket of(const adderops_ghost &ghost, const adderops_ghost_tensors &tensors, int which,
                    const Read &read) {
    if (!ghost.batch_statistics[which])
      return {};
    const Vec<T> inverse = inverse_deviation(tensors.norm[which], ghost.eps[which], read);
    const T count = ghost.output[0] * ghost.output[2] * ghost.output[3];
    const Vec<T> scale = inverse * read(tensors.norm[which].weight, 1) / count;
    const adderops_norm_grad &grad = tensors.norm_grad[which];
    return {scale * read(grad.bias, 0), scale * inverse * read(grad.weight, 0)};
  }
  ADDEROPS_INLINE Vec<T> operator()(Vec<T> distance) const { return offset + slope * distance; }
};

template <class T> struct NormSums {
  Vec<T> total{}, along{}; // of g, and of g * d

  ADDEROPS_INLINE void add(Vec<T> grad, Vec<T> distance) { total += grad, along += grad * distance; }
  ADDEROPS_INLINE void add(const NormSums &other) { total += other.total, along += other.along; }
};

template <class T> auto reading(Lanes lanes) {
  return [lanes](const void *values, T otherwise) {
    if (values && lanes.step == 1)
      return load_first(static_cast<const T *>(values) + lanes.first, lanes.count);
    Vec<T> result = splat(otherwise);
    for (int64_t lane = 0; values && lane < lanes.count; ++lane)
      result[lane] = static_cast<const T *>(values)[lanes.first + lane * lanes.step];
    return result;
  };
}

template <class T> void write_lanes(Vec<T> value, Lanes lanes, void *values) {
  for (int64_t lane = 0; lane < lanes.count; ++lane)
    static_cast<T *>(values)[lanes.first + lane * lanes.step] = value[lane];
}

} // namespace adderops::ghost
