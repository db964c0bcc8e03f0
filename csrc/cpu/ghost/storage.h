// Maps are stored in the type of the arithmetic, or in 16 bits beside float. These loads and stores convert.
#pragma once

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace adderops::ghost {

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

constexpr bool is_narrow(int64_t dtype) { return dtype == ADDEROPS_FLOAT16 || dtype == ADDEROPS_BFLOAT16; }

// The body of an entry point: calls run(T{}) with the type that maps of `dtype` are computed in.
template <class Run> const char *with_precision(int64_t dtype, const Run &run) noexcept {
  return dispatch(is_narrow(dtype) ? int64_t(ADDEROPS_FLOAT32) : dtype, run);
}

// Calls body(S{}) with the type that they are stored in.
template <class T, class Body> ADDEROPS_INLINE void with_storage(int64_t dtype, const Body &body) {
  if constexpr (sizeof(T) == 4) {
    if (dtype == ADDEROPS_FLOAT16)
      return body(Float16{});
    if (dtype == ADDEROPS_BFLOAT16)
      return body(BFloat16{});
  }
  body(T{});
}

namespace storage {

using Floats = Vec<float>;
using Words = Vec<uint32_t>;
using Halves = Vec<uint16_t, kLanes<float>>;

ADDEROPS_INLINE Words load_halves(const void *from, int64_t count) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(-1, _mm256_maskz_loadu_epi16((1u << count) - 1, from)));
#else
  Halves halves{};
  if (count == kLanes<float>)
    std::memcpy(&halves, from, sizeof halves);
  else
    std::memcpy(&halves, from, count * 2);
  return __builtin_convertvector(halves, Words);
#endif
}

ADDEROPS_INLINE void store_halves(void *to, Words words, int64_t count) {
#if defined(__AVX512F__)
  _mm256_mask_storeu_epi16(to, (1u << count) - 1, _mm512_maskz_cvtepi32_epi16(-1, __m512i(words)));
#else
  const Halves halves = __builtin_convertvector(words, Halves);
  if (count == kLanes<float>)
    std::memcpy(to, &halves, sizeof halves);
  else
    std::memcpy(to, &halves, count * 2);
#endif
}

// Drops the low `Count` bits, rounding to nearest and ties to even.
template <int Count> ADDEROPS_INLINE Words round_off(Words bits) {
  return (bits + ((1u << (Count - 1)) - 1) + (bits >> Count & 1)) >> Count;
}

inline constexpr uint32_t kRebias = (127 - 15) << 23; // from float16's exponent to float's

ADDEROPS_INLINE Floats widen(Words bits, BFloat16) { return Floats(bits << 16); }
ADDEROPS_INLINE Words narrow(Floats value, BFloat16) {
  return value == value ? round_off<16>(Words(value)) : Words{} + 0x7fc0;
}

ADDEROPS_INLINE Floats widen(Words bits, Float16) {
  const Words size = bits & 0x7fff, normal = (size << 13) + kRebias;
  const Words subnormal = Words(__builtin_convertvector(Bits<Floats>(size), Floats) * 0x1p-24f);
  return Floats((size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kRebias) | (bits ^ size) << 16);
}
ADDEROPS_INLINE Words narrow(Floats value, Float16) {
  const Floats size = abs(value);
  // At a half, floats lie as far apart as float16's subnormal values, so the sum rounds to one of those.
  const Words finite =
      size < 0x1p-14f ? Words(size + 0.5f) - Words(splat(0.5f)) : round_off<13>(Words(size) - kRebias);
  const Words beyond = size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
  return (size < 0x1p16f ? finite : beyond) | (Words(value) >> 16 & 0x8000);
}

} // namespace storage

// As load_first and store_first.
template <class S> ADDEROPS_INLINE auto load_stored(const S *from, int64_t count) {
  if constexpr (std::is_enum_v<S>)
    return storage::widen(storage::load_halves(from, count), S{});
  else
    return load_first(from, count);
}

template <class S, class V> ADDEROPS_INLINE void store_stored(S *to, V value, int64_t count) {
  if constexpr (std::is_enum_v<S>)
    storage::store_halves(to, storage::narrow(value, S{}), count);
  else
    store_first(to, value, count);
}

} // namespace adderops::ghost
