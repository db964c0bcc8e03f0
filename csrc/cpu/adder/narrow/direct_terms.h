// The terms of depthwise and narrow-group layers. Too few filters share a window to repay the expanded forms.
//
// term(sum, source, w, value, odd) adds one to a sum. The value is the target's own: x for the input
// gradient, and the output's gradient for the weight's. `odd` should hold for every other term. Operations
// are spread over the add and the multiply-add ports, since multiplying by 1 gives the same bits.
#pragma once

#include "cpu/adder/terms.h"
#include "methods.h"

namespace adderops::narrow {

// Only the second operand of a subtraction can come straight from memory.
enum class InMemory { kSource, kWeight };

template <class T, InMemory Which> struct ForwardTerm {
  static constexpr Direction kDirection = Direction::kForward;
#ifdef __FMA__
  const Vec<T> one = opaque(splat(T(1)));
#else
  static constexpr T one = 1;
#endif

  ADDEROPS_INLINE Vec<T> operator()(Vec<T> sum, Vec<T> x, Vec<T> w, Vec<T>, bool) const {
    return sum - abs(Which == InMemory::kSource ? w - x : x - w) * one;
  }
};

template <class T, class Slope> struct InputGradTerm {
  static constexpr Direction kDirection = Direction::kInputGrad;
  const Slope slope{};

  ADDEROPS_INLINE Vec<T> operator()(Vec<T> sum, Vec<T> g, Vec<T> w, Vec<T> x,
                                    [[maybe_unused]] bool odd) const {
#ifdef __AVX512F__
    if constexpr (std::is_same_v<Slope, HardTanh<float>>)
      if (odd)
        return sum - g * slope(_mm512_fmsub_ps(x, slope.one, w));
#endif
    return sum - g * slope(x - w);
  }
};

template <class T, class Slope, InMemory Which> struct WeightGradTerm {
  static constexpr Direction kDirection = Direction::kWeightGrad;
  const Slope slope{};

  ADDEROPS_INLINE Vec<T> operator()(Vec<T> sum, Vec<T> x, Vec<T> w, Vec<T> g, bool) const {
    return Which == InMemory::kSource ? sum - g * slope(w - x) : sum + g * slope(x - w);
  }
};

// Calls body with the term of a pass.
template <class T, InMemory Which = InMemory::kSource, class Body>
void with_term(Direction direction, bool sign, const Body &body) {
  if (direction == Direction::kForward)
    body(ForwardTerm<T, Which>{});
  else if (direction == Direction::kInputGrad)
    with_slope<HardTanh, T>(sign, [&]<class Slope>(Slope) { body(InputGradTerm<T, Slope>{}); });
  else
    with_slope<Identity, T>(sign, [&]<class Slope>(Slope) { body(WeightGradTerm<T, Slope, Which>{}); });
}

} // namespace adderops::narrow
