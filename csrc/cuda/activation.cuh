// Activations and their derivatives, as torch defines them. They compare where min and max would swallow NaN.
// The kind is one branch for a whole array.
#pragma once

#include "launch.cuh"

namespace adderops {

ADDEROPS_INLINE float clamp_to_6(float value) { return value < 0 ? 0 : value > 6 ? 6 : value; }
ADDEROPS_INLINE float sigmoid(float value) { return __fdividef(1, 1 + expf(-value)); }

template <int N, class Body> ADDEROPS_INLINE void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < N; ++i)
    body(i);
}

template <int N> ADDEROPS_INLINE void activate(float (&v)[N], int kind) {
  if (kind == ADDEROPS_RELU)
    unrolled<N>([&](int i) { v[i] = v[i] < 0 ? 0 : v[i]; });
  else if (kind == ADDEROPS_RELU6)
    unrolled<N>([&](int i) { v[i] = clamp_to_6(v[i]); });
  else if (kind == ADDEROPS_SILU)
    unrolled<N>([&](int i) { v[i] *= sigmoid(v[i]); });
  else if (kind == ADDEROPS_HARDSWISH)
    unrolled<N>([&](int i) { v[i] *= clamp_to_6(v[i] + 3) * (1.f / 6); });
}

// From the gradient of the activation's result to that of its argument, `value(i)`.
template <int N, class Value> ADDEROPS_INLINE void chain(float (&grad)[N], int kind, Value value) {
  if (kind == ADDEROPS_RELU)
    unrolled<N>([&](int i) { grad[i] = value(i) <= 0 ? 0 : grad[i]; });
  else if (kind == ADDEROPS_RELU6)
    unrolled<N>([&](int i) {
      const float v = value(i);
      grad[i] = v <= 0 || v >= 6 ? 0 : grad[i];
    });
  else if (kind == ADDEROPS_SILU)
    unrolled<N>([&](int i) {
      const float v = value(i), s = sigmoid(v);
      grad[i] *= s * (1 + v * (1 - s));
    });
  else if (kind == ADDEROPS_HARDSWISH)
    unrolled<N>([&](int i) {
      const float v = value(i);
      grad[i] = v <= -3 ? 0 : v >= 3 ? grad[i] : grad[i] * (v * (1.f / 3) + 0.5f);
    });
}

} // namespace adderops
