// Every known form of the inner operations, with operands in registers and nothing else in the loop.
//
// Which form is fastest depends on the ports that a core's adds, minima and multiply-adds share. An add or a
// subtraction can move to the multiply-add ports as a multiplication by one, always or every other time.
#include "cpu/adder/terms.h"

namespace {

using namespace adderops;
using V = Vec<float>;

// Independent chains: as many as fit the registers beside five operands and a temporary.
constexpr int kChains = kRegisters == 32 ? 24 : 10;

// Makes the optimiser treat a value as new, at no cost.
ADDEROPS_INLINE void refresh(V &value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

struct Operands {
  V x, w, g, one, minus_one;
};

enum Port { kAdder, kMultiplier, kAlternating };

template <Port P> ADDEROPS_INLINE V add(V a, V b, const Operands &o, int chain) {
  return P == kMultiplier || (P == kAlternating && chain % 2) ? a + b * o.one : a + b;
}

template <Port P> ADDEROPS_INLINE V difference(const Operands &o, int chain) {
  return P == kMultiplier || (P == kAlternating && chain % 2) ? o.w * o.one - o.x : o.w - o.x;
}

V multiply_add(V sum, const Operands &o, int) { return sum + o.x * o.w; }

template <Port P> V direct(V sum, const Operands &o, int chain) {
  return add<P>(sum, abs(o.x - o.w), o, chain);
}

template <Port P> V minimum(V sum, const Operands &o, int chain) {
  return add<P>(sum, min(o.x, o.w), o, chain);
}

template <Port P> V float_clamp(V sum, const Operands &o, int chain) {
  return sum + o.g * min(max(difference<P>(o, chain), o.minus_one), o.one);
}

// On a float's bits, a signed minimum clamps from above and an unsigned one from below.
template <Port P> V integer_clamp(V sum, const Operands &o, int chain) {
  using Signed = Vec<int32_t>;
  using Unsigned = Vec<uint32_t>;
  const Signed bits = Signed(difference<P>(o, chain)), high = Signed(o.one);
  const Unsigned capped = Unsigned(bits < high ? bits : high), low = Unsigned(o.minus_one);
  return sum + o.g * V(capped < low ? capped : low);
}

#if defined(__AVX512DQ__)
template <Port P> V range_clamp(V sum, const Operands &o, int chain) {
  constexpr int kSmallerMagnitudeWithFirstSign = 2;
  return sum + o.g * V(_mm512_range_ps(difference<P>(o, chain), o.one, kSmallerMagnitudeWithFirstSign));
}
#endif

template <Port P> V sign(V sum, const Operands &o, int chain) {
  return sum + o.g * Sign<float>{o.one}(difference<P>(o, chain));
}

// Returns the number of terms it computed.
template <V Term(V, const Operands &, int)> __attribute__((flatten)) int64_t run(int64_t steps) {
  Operands o{opaque(splat(0.7f)), opaque(splat(0.3f)), opaque(splat(0.1f)), opaque(splat(1.f)),
             opaque(splat(-1.f))};
  V sums[kChains] = {};
  for (int64_t step = 0; step < steps; ++step) {
    ADDEROPS_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      refresh(o.w);
      sums[chain] = Term(sums[chain], o, chain);
      refresh(sums[chain]);
    }
  }
  return steps * kChains * kLanes<float>;
}

struct Form {
  const char *pass, *name;
  int64_t (*run)(int64_t steps);
};

} // namespace

// Ends with a null entry.
extern "C" const Form forms[] = {
    {"weight gradient", "fma", run<multiply_add>},
    {"sign gradient", "sub, sign, fma", run<sign<kAdder>>},
    {"sign gradient", "sub or fma, sign, fma", run<sign<kAlternating>>},
    {"forward", "sub, and, add", run<direct<kAdder>>},
    {"forward", "sub, and, fma", run<direct<kMultiplier>>},
    {"forward", "min, add", run<minimum<kAdder>>},
    {"forward", "min, fma", run<minimum<kMultiplier>>},
    {"forward", "min, add or fma", run<minimum<kAlternating>>},
    {"input gradient", "sub, max, min, fma", run<float_clamp<kAdder>>},
    {"input gradient", "fma, max, min, fma", run<float_clamp<kMultiplier>>},
    {"input gradient", "sub, two integer mins, fma", run<integer_clamp<kAdder>>},
    {"input gradient", "sub or fma, two integer mins, fma", run<integer_clamp<kAlternating>>},
#if defined(__AVX512DQ__)
    {"input gradient", "sub, range, fma", run<range_clamp<kAdder>>},
    {"input gradient", "sub or fma, range, fma", run<range_clamp<kAlternating>>},
#endif
    {},
};
