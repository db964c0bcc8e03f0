// The operations on bytes that differ between instruction sets.
#pragma once

#include "cpu/simd.h"

namespace adderops::quantized {

using Floats = Vec<float>;
using Sums = Vec<int32_t>;
using Bytes = Vec<uint8_t>;
using Shorts = Vec<int16_t>;

// The output channels that are computed together: one vector of sums.
inline constexpr int kPanel = kLanes<float>;

ADDEROPS_INLINE Bytes broadcast_eight(const uint8_t *from) {
  uint64_t eight;
  std::memcpy(&eight, from, sizeof eight);
  return Bytes(eight + Vec<uint64_t>{});
}

// Adds abs(x - w) over each eight bytes to that 64-bit lane of `partial`, in a form that only `totals` reads.
// Arm's is four 16-bit sums, which 128 calls cannot overflow.
ADDEROPS_INLINE Sums add_distances(Sums partial, Bytes x, Bytes w) {
#if defined(__AVX512F__)
  return partial + Sums(_mm512_sad_epu8(__m512i(x), __m512i(w)));
#elif defined(__AVX2__)
  return partial + Sums(_mm256_sad_epu8(__m256i(x), __m256i(w)));
#elif defined(__x86_64__)
  return partial + Sums(_mm_sad_epu8(__m128i(x), __m128i(w)));
#elif defined(__aarch64__)
  return Sums(vpadalq_u8(uint16x8_t(partial), vabdq_u8(x, w)));
#else
  for (int i = 0; i < kVectorBytes; ++i)
    partial[i / 8 * 2] += x[i] > w[i] ? x[i] - w[i] : w[i] - x[i];
  return partial;
#endif
}

// The sums in `a`, then those in `b`.
ADDEROPS_INLINE Sums totals(Sums a, Sums b) {
#if defined(__aarch64__)
  return Sums(vpaddq_u32(vpaddlq_u16(uint16x8_t(a)), vpaddlq_u16(uint16x8_t(b))));
#else
  return Sums(shuffle(Floats(a), Floats(b), [](int i) { return 2 * i; }));
#endif
}

ADDEROPS_INLINE Shorts load_widened(const uint8_t *from) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtepu8_epi16(__m256i(load<uint8_t, 32>(from))));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtepu8_epi16(__m128i(load<uint8_t, 16>(from))));
#elif defined(__x86_64__)
  return Shorts(_mm_unpacklo_epi8(_mm_loadu_si64(from), __m128i{}));
#elif defined(__aarch64__)
  return Shorts(vmovl_u8(vld1_u8(from)));
#else
  return __builtin_convertvector((load<uint8_t, kLanes<int16_t>>(from)), Shorts);
#endif
}

ADDEROPS_INLINE Sums load_widened(const uint16_t *from) {
#if defined(__AVX512F__)
  return Sums(_mm512_maskz_cvtepu16_epi32(-1, __m256i(load<uint16_t, 16>(from))));
#elif defined(__AVX2__)
  return Sums(_mm256_cvtepu16_epi32(__m128i(load<uint16_t, 8>(from))));
#elif defined(__x86_64__)
  return Sums(_mm_unpacklo_epi16(_mm_loadu_si64(from), __m128i{}));
#else
  return __builtin_convertvector((load<uint16_t, kPanel>(from)), Sums);
#endif
}

// Stores the low byte of every lane.
ADDEROPS_INLINE void store_narrowed(uint8_t *to, Sums value) {
#if defined(__AVX512F__)
  store(to, Vec<uint8_t, 16>(_mm512_maskz_cvtepi32_epi8(-1, __m512i(value))));
#elif defined(__AVX2__)
  const __m256i halves = _mm256_shuffle_epi8(__m256i(value), _mm256_set1_epi32(0x0c080400));
  _mm_storeu_si64(to, _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(halves, __m256i(Sums{0, 4}))));
#elif defined(__x86_64__)
  const __m128i shorts = _mm_packs_epi32(__m128i(value & 255), __m128i{});
  const int32_t four = _mm_cvtsi128_si32(_mm_packus_epi16(shorts, shorts));
  std::memcpy(to, &four, sizeof four);
#elif defined(__aarch64__)
  const uint32_t four = vget_lane_u32(uint32x2_t(vqtbl1_u8(uint8x16_t(value), vcreate_u8(0x0c080400))), 0);
  std::memcpy(to, &four, sizeof four);
#else
  store(to, __builtin_convertvector(value, Vec<uint8_t, kPanel>));
#endif
}

} // namespace adderops::quantized
