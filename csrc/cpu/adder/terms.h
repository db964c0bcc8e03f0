// The inner operations: what one term costs on each instruction set.
#pragma once

#include "cpu/simd.h"

namespace adderops {

// Whether min and clamp compete with additions for execution ports while the multiply-add ports idle, as on
// Zen 5. Timed once. `OnFma` variants then add by multiplying with 1, which gives the same bits.
bool adders_are_contended();

// Calls body(std::true_type or std::false_type) for the `OnFma` that suits this processor.
template <class T, class Body> void with_ports(const Body &body) {
#ifdef __FMA__
  if constexpr (std::is_same_v<T, float>)
    if (adders_are_contended())
      return body(std::true_type{});
#endif
  body(std::false_type{});
}

template <class T, bool OnFma> struct Adder {
  static constexpr int kConstants = OnFma; // registers that the operation keeps for itself
  const Vec<T> one = opaque(splat(T(1)));

  ADDEROPS_INLINE Vec<T> add(Vec<T> sum, Vec<T> term) const { return OnFma ? term * one + sum : term + sum; }
};

// Forward terms: operator() adds one term to a running sum.

template <class T, bool OnFma> struct AbsDifference : Adder<T, OnFma> {
  static constexpr int kConstants = OnFma + 1;
  static constexpr bool kExpanded = false;

  ADDEROPS_INLINE Vec<T> operator()(Vec<T> sum, Vec<T> x, Vec<T> w) const {
    return this->add(sum, abs(x - w));
  }
};

// abs(x - w) = x + w - 2 min(x, w). The sums of x and w come separately, and carry the NaN that min drops.
template <class T, bool OnFma> struct Minimum : Adder<T, OnFma> {
  static constexpr bool kExpanded = true;

  ADDEROPS_INLINE Vec<T> operator()(Vec<T> sum, Vec<T> x, Vec<T> w) const {
    return this->add(sum, min(x, w));
  }
};

// Gradient slopes: operator() maps a difference to the factor of the upstream gradient.

template <class T> struct Identity {
  ADDEROPS_INLINE Vec<T> operator()(Vec<T> d) const { return d; }
};

template <class T> struct HardTanh {
  const Vec<T> one = opaque(splat(T(1)));

  ADDEROPS_INLINE Vec<T> operator()(Vec<T> d) const {
#if defined(__AVX512DQ__)
    constexpr int kSmallerMagnitudeWithFirstSign = 2;
    if constexpr (sizeof(T) == 4)
      return _mm512_range_ps(d, one, kSmallerMagnitudeWithFirstSign);
    else
      return _mm512_range_pd(d, one, kSmallerMagnitudeWithFirstSign);
#elif defined(__AVX2__)
    // Integer min runs on more ports. As signed bits only values above 1 exceed 1, and as unsigned bits only
    // values below -1 exceed -1.
    if constexpr (sizeof(T) == 4)
      return __m256(_mm256_min_epu32(_mm256_min_epi32(__m256i(d), __m256i(one)), __m256i(-one)));
#endif
    return max(min(d, one), -one);
  }
};

// The bits of floats order as integers do, except among negative ones, and integer min runs on more ports.
template <class V> ADDEROPS_INLINE V min_of_non_negative(V a, V b) {
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32 && sizeof(Scalar<V>) == 4)
    return V(_mm256_min_epi32(__m256i(a), __m256i(b)));
#endif
  return min(a, b);
}

template <class V> ADDEROPS_INLINE V clamp_from_zero(V d, V high) {
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32 && sizeof(Scalar<V>) == 4)
    return min_of_non_negative(V(_mm256_max_epi32(__m256i(d), __m256i{})), high);
#endif
  return min(max(d, V{}), high);
}

template <class T> struct Sign {
  const Vec<T> one = opaque(splat(T(1)));

  ADDEROPS_INLINE Vec<T> operator()(Vec<T> d) const {
#if defined(__AVX512F__)
    // One digit for each class of value, from the right: both NaNs and zero give 0 (8), and then one,
    // -inf, +inf, negative and positive give -1 (9) or +1 (A).
    constexpr int kResponses = int(0xA9A9A888);
    if constexpr (sizeof(T) == 4)
      return _mm512_fixupimm_ps(d, d, _mm512_set1_epi32(kResponses), 0);
    else
      return _mm512_fixupimm_pd(d, d, _mm512_set1_epi64(kResponses), 0);
#else
    using B = Bits<Vec<T>>;
    return Vec<T>(((B(d) & B(-Vec<T>{})) | B(one)) & (d != 0));
#endif
  }
};

// A term of the input gradient. `index` counts a tile's terms: every other subtraction moves to the
// multiply-add ports, which evens out the load.
template <class T, class Slope, bool OnFma> struct InputGrad {
  static constexpr bool kForward = false;
  const Slope slope{};

  ADDEROPS_INLINE Vec<T> operator()([[maybe_unused]] int index, Vec<T> sum, Vec<T> g, Vec<T> w,
                                    Vec<T> x) const {
#ifdef __AVX512F__
    if constexpr (OnFma)
      if (index % 2) // an intrinsic, or the compiler would share w * 1 among the terms
        return sum + g * slope(_mm512_fmsub_ps(w, slope.one, x));
#endif
    return sum + g * slope(w - x);
  }
};

// A forward term with the arguments of InputGrad, for the tiles that serve both passes.
template <class Term> struct AsForward : Term {
  static constexpr bool kForward = true;

  template <class V> ADDEROPS_INLINE V operator()(int, V sum, V x, V w, V) const {
    return Term::operator()(sum, x, w);
  }
};

// Calls body with the InputGrad for this form and processor.
template <class T, class Body> void with_input_grad(bool sign, const Body &body) {
  if (sign)
    return body(InputGrad<T, Sign<T>, false>{});
  // Only the clamp of AVX-512 runs on the adders.
  with_ports<T>([&](auto on_fma) { body(InputGrad < T, HardTanh<T>, on_fma && kVectorBytes == 64 > {}); });
}

// Calls body with the slope of the sign form, or else with `Surrogate`.
template <template <class> class Surrogate, class T, class Body>
void with_slope(bool sign, const Body &body) {
  sign ? body(Sign<T>{}) : body(Surrogate<T>{});
}

} // namespace adderops
