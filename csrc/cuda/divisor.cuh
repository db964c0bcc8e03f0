// Division by a number known at launch, as a multiplication: the hardware has no divider.
#pragma once

#include "launch.cuh"

namespace adderops {

// Exact for every dividend in [0, 2^63): with 2^shift >= value, rounding 2^(63 + shift) / value up adds less
// than 1 / value to the quotient.
class Divisor {
public:
  Divisor(int64_t divisor = 1) : value(divisor) {
    while ((uint64_t{1} << shift_) < uint64_t(value))
      ++shift_;
    multiplier_ = uint64_t(((__uint128_t{1} << (63 + shift_)) + value - 1) / value);
  }

  ADDEROPS_INLINE int64_t quotient(int64_t n) const {
    return int64_t(__umul64hi(uint64_t(n) << 1, multiplier_) >> shift_);
  }

  // Peels the innermost coordinate off a flat index: returns the remainder and leaves the quotient.
  ADDEROPS_INLINE int64_t peel(int64_t &index) const {
    const int64_t whole = index;
    index = quotient(whole);
    return whole - index * value;
  }

  int64_t value;

private:
  uint64_t multiplier_;
  int shift_ = 0;
};

} // namespace adderops
