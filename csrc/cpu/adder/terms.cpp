#include "terms.h"

#include <algorithm>
#include <chrono>

namespace adderops {

#ifdef __FMA__
namespace {

template <bool OnFma> auto time_minimum() {
  const Minimum<float, OnFma> term;
  Vec<float> sums[10] = {}, x{};
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < 500; ++i) {
    ADDEROPS_UNROLL
    for (Vec<float> &sum : sums) {
      sum = term(sum, x, term.one);
      asm volatile("" : "+v"(x), "+v"(sum));
    }
  }
  return std::chrono::steady_clock::now() - start;
}

} // namespace

bool adders_are_contended() {
  static const bool contended = [] {
    auto plain = time_minimum<false>(), on_fma = time_minimum<true>();
    for (int round = 0; round < 30; ++round) {
      plain = std::min(plain, time_minimum<false>());
      on_fma = std::min(on_fma, time_minimum<true>());
    }
    return 5 * on_fma < 4 * plain;
  }();
  return contended;
}
#endif

} // namespace adderops
