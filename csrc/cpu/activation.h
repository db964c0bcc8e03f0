// Activations and their derivatives, as torch defines them. All pass NaN on.
#pragma once

#include <limits>
#include <numbers>

#include "adderops.h"
#include "cpu/simd.h"

namespace adderops {

// min and max return their second operand, or NaN, when that is NaN.
template <class V> ADDEROPS_INLINE V clamp(V value, V low, V high) { return min(high, max(low, value)); }

// 1 / (1 + 2^n exp(r)), where -value = n ln 2 + r and exp(r) is its Taylor series to the type's precision.
template <class V> ADDEROPS_INLINE V sigmoid(V value) {
  using T = Scalar<V>;
  constexpr bool kSingle = sizeof(T) == 4;
  constexpr int kFraction = std::numeric_limits<T>::digits - 1;
  constexpr T kLimit = kSingle ? 87 : 708;              // keeps 2^n normal
  constexpr T kRound = T(3) * (1ll << (kFraction - 1)); // adding it leaves an integer in the low bits
  constexpr T kLn2High = 0.693359375, kLn2Low = -2.12194440054690582e-4;
  const V x = clamp(-value, splat(-kLimit), splat(kLimit));
  const V shifted = x * std::numbers::log2e_v<T> + kRound, n = shifted - kRound;
  const V r = x - n * kLn2High - n * kLn2Low;
  V series = splat(T(1));
  ADDEROPS_UNROLL
  for (int term = kSingle ? 7 : 13; term > 0; --term)
    series = series * (r * (T(1) / term)) + T(1);
  using Unsigned = Vec<std::conditional_t<kSingle, uint32_t, uint64_t>>;
  const V power = V((Unsigned(shifted) << kFraction) + Unsigned(splat(T(1))));
  return value < -kLimit ? V{} : T(1) / (series * power + T(1));
}

// Identity, ReLU and ReLU6.
template <class T> struct Clamp {
  using V = Vec<T>;
  V low, high, flat_below, flat_above;

  explicit Clamp(int64_t kind) {
    constexpr T kInfinity = std::numeric_limits<T>::infinity(), kNever = std::numeric_limits<T>::quiet_NaN();
    low = splat(kind == ADDEROPS_IDENTITY ? -kInfinity : 0);
    high = splat(kind == ADDEROPS_RELU6 ? 6 : kInfinity);
    flat_below = splat(kind == ADDEROPS_IDENTITY ? kNever : 0);
    flat_above = splat(kind == ADDEROPS_RELU6 ? 6 : kNever);
  }
  ADDEROPS_INLINE V operator()(V value) const { return clamp(value, low, high); }
  ADDEROPS_INLINE V chain(V grad, V value) const {
    grad = value <= flat_below ? V{} : grad;
    return value >= flat_above ? V{} : opaque(grad);
  }
};

// SiLU and Hardswish, which are `value * gate(value)`.
template <class T> struct Gated {
  using V = Vec<T>;
  bool hard;

  ADDEROPS_INLINE V gate(V value) const {
    return hard ? clamp(value + T(3), V{}, splat(T(6))) * (T(1) / 6) : sigmoid(value);
  }
  ADDEROPS_INLINE V operator()(V value) const { return value * gate(value); }
  ADDEROPS_INLINE V chain(V grad, V value) const {
    if (hard) {
      const V rising = opaque(value >= T(3) ? grad : grad * (value * (T(1) / 3) + T(0.5)));
      return value <= T(-3) ? V{} : rising;
    }
    const V s = sigmoid(value);
    return grad * s * (T(1) + value * (T(1) - s));
  }
};

template <class T, class Body> ADDEROPS_INLINE void with_activation(int64_t kind, const Body &body) {
  if (kind == ADDEROPS_SILU || kind == ADDEROPS_HARDSWISH)
    body(Gated<T>{kind == ADDEROPS_HARDSWISH});
  else
    body(Clamp<T>(kind));
}

} // namespace adderops
