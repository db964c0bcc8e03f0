// The vector type of the instruction set being compiled, and the few operations that compiler vector
// extensions lack.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ADDEROPS_INLINE inline __attribute__((always_inline))
// For the lambdas of inner loops, which GCC stops inlining once a function is large.
#define ADDEROPS_INLINED __attribute__((always_inline))
#define ADDEROPS_UNROLL _Pragma("GCC unroll 32")

namespace adderops {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kRegisters = 32;
#else
inline constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <int N> using Int = std::integral_constant<int, N>;

template <class T> inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N> struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes<T>> using Vec = typename VectorOf<T, N>::type;

template <class V> using Scalar = std::remove_cvref_t<decltype(V{}[0])>;
// The signed integer vector of the same shape, which is also what comparisons give.
template <class V> using Bits = decltype(V{} < V{});

template <class T, int N = kLanes<T>> ADDEROPS_INLINE Vec<T, N> load(const T *from) {
  Vec<T, N> value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V> ADDEROPS_INLINE void store(Scalar<V> *to, V value) {
  // Unlike memcpy, a typed store leaves the compiler free to keep indices and pointers in registers.
  typedef Scalar<V> Unaligned __attribute__((vector_size(sizeof(V)), aligned(sizeof(Scalar<V>))));
  *reinterpret_cast<Unaligned *>(to) = value;
}

template <class T> ADDEROPS_INLINE Vec<T> splat(T value) { return value - Vec<T>{}; }

// The first `count` lanes, where 0 <= count <= kLanes, and zeros after them. Reads nothing further.
template <class T> ADDEROPS_INLINE Vec<T> load_first(const T *from, int64_t count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  else
    return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4)
    return _mm256_maskload_ps(from, __m256i(Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count)));
  else
    return _mm256_maskload_pd(from, __m256i(Vec<int64_t>{0, 1, 2, 3} < count));
#else
  if (count == kLanes<T>)
    return load(from);
  Vec<T> value{};
  ADDEROPS_UNROLL
  for (int i = 0; i < kLanes<T> - 1; ++i)
    if (i < count)
      value[i] = from[i];
  return value;
#endif
}

// Stores the first `count` lanes, where 0 <= count <= the vector's length.
template <class V> ADDEROPS_INLINE void store_first(Scalar<V> *to, V value, int64_t count) {
  using T = Scalar<V>;
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
  else
    _mm512_mask_storeu_pd(to, (1u << count) - 1, value);
#else
  // By halves: AVX2's masked store is microcoded on AMD.
  constexpr int kHalf = sizeof(V) / sizeof(T) / 2;
  if (count == 2 * kHalf) {
    store(to, value);
  } else if constexpr (kHalf == 1) {
    if (count)
      *to = value[0];
  } else {
    [&]<int... I>(std::integer_sequence<int, I...>) {
      Vec<T, kHalf> rest = __builtin_shufflevector(value, value, I...);
      if (count >= kHalf) {
        store(to, rest);
        to += kHalf, count -= kHalf;
        rest = __builtin_shufflevector(value, value, (kHalf + I)...);
      }
      store_first(to, rest, count);
    }(std::make_integer_sequence<int, kHalf>{});
  }
#endif
}

// Lane i of the result is lane `pick(i)` of the concatenation of `a` and `b`.
template <class V, class Pick> ADDEROPS_INLINE V shuffle(V a, V b, Pick) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(a, b, Pick{}(I)...);
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(Scalar<V>)>{});
}

// Lane i of the result is lane `picks[i]`.
template <class V> ADDEROPS_INLINE V permute(V value, Bits<V> picks) {
#if __has_builtin(__builtin_shuffle)
  return __builtin_shuffle(value, picks);
#else
  V result;
  for (size_t i = 0; i < sizeof(V) / sizeof(Scalar<V>); ++i)
    result[i] = value[picks[i]];
  return result;
#endif
}

// What a NaN operand gives differs between instruction sets; x86 returns `b`.
template <class V> ADDEROPS_INLINE V min(V a, V b) {
#if defined(__aarch64__)
  if constexpr (std::is_same_v<V, Vec<float>>)
    return vminq_f32(a, b);
  else if constexpr (std::is_same_v<V, Vec<double>>)
    return vminq_f64(a, b);
#elif defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>)
    return _mm512_maskz_min_ps(-1, a, b); // GCC 12 warns about the unmasked intrinsics
  else if constexpr (std::is_same_v<V, Vec<double>>)
    return _mm512_maskz_min_pd(-1, a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>)
    return _mm256_min_ps(a, b);
  else if constexpr (std::is_same_v<V, Vec<double>>)
    return _mm256_min_pd(a, b);
#endif
  return a < b ? a : b;
}

template <class V> ADDEROPS_INLINE V max(V a, V b) {
#if defined(__aarch64__)
  if constexpr (std::is_same_v<V, Vec<float>>)
    return vmaxq_f32(a, b);
  else if constexpr (std::is_same_v<V, Vec<double>>)
    return vmaxq_f64(a, b);
#elif defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>)
    return _mm512_maskz_max_ps(-1, a, b);
  else if constexpr (std::is_same_v<V, Vec<double>>)
    return _mm512_maskz_max_pd(-1, a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>)
    return _mm256_max_ps(a, b);
  else if constexpr (std::is_same_v<V, Vec<double>>)
    return _mm256_max_pd(a, b);
#endif
  return a > b ? a : b;
}

template <class V> ADDEROPS_INLINE V abs(V value) { return V(Bits<V>(value) & ~Bits<V>(-V{})); }

// Hides a value from the optimiser, so that it stays in a register and is not folded into other arithmetic.
template <class V> ADDEROPS_INLINE V opaque(V value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#elif defined(__aarch64__)
  asm("" : "+w"(value));
#endif
  return value;
}

// Keeps a pointer whole, so that loads near it use constant displacements rather than an index register each.
template <class T> ADDEROPS_INLINE T *opaque(T *pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

namespace detail {

// Pairs up blocks of `Width` lanes: `a` keeps the even blocks of both and `b` the odd ones.
template <int Width, class V> ADDEROPS_INLINE void exchange(V &a, V &b) {
  constexpr int kCount = sizeof(V) / sizeof(Scalar<V>);
  const V even = shuffle(a, b, [](int i) { return i & Width ? kCount + i - Width : i; });
  b = shuffle(a, b, [](int i) { return i & Width ? kCount + i : i + Width; });
  a = even;
}

// Interleaves the lanes of every 16 bytes: `a` takes the first halves of both and `b` the second.
template <class V> ADDEROPS_INLINE void zip(V &a, V &b) {
  constexpr int kCount = sizeof(V) / sizeof(Scalar<V>), kPiece = 16 / sizeof(Scalar<V>);
  const V first = shuffle(a, b, [](int i) { return i % 2 * kCount + (i & -kPiece) + i % kPiece / 2; });
  b = shuffle(a, b, [](int i) { return i % 2 * kCount + (i & -kPiece) + (i % kPiece + kPiece) / 2; });
  a = first;
}

} // namespace detail

// Transposes a square of as many vectors as each has lanes.
template <class V, int N, int Width = N / 2> ADDEROPS_INLINE void transpose(V (&rows)[N]) {
  ADDEROPS_UNROLL
  for (int i = 0; i < N; ++i)
    if (!(i & Width)) {
      // Within 16 bytes, interleaving has the same effect in the end, and runs on more ports.
      if constexpr (Width * sizeof(Scalar<V>) < 16)
        detail::zip(rows[i], rows[i + Width]);
      else
        detail::exchange<Width>(rows[i], rows[i + Width]);
    }
  if constexpr (Width > 1)
    transpose<V, N, Width / 2>(rows);
}

// Lane i of the result is the sum of the lanes of rows[i], which it overwrites.
template <class V, int N, int Width = N / 2> ADDEROPS_INLINE V sum_each(V (&rows)[N]) {
  ADDEROPS_UNROLL
  for (int i = 0; i < Width; ++i) {
    detail::exchange<Width>(rows[i], rows[i + Width]);
    rows[i] += rows[i + Width];
  }
  if constexpr (Width > 1)
    return sum_each<V, N, Width / 2>(rows);
  else
    return rows[0];
}

template <class V, int Width = sizeof(V) / sizeof(Scalar<V>) / 2> ADDEROPS_INLINE Scalar<V> sum(V value) {
  value += shuffle(value, value, [](int i) { return i ^ Width; });
  if constexpr (Width > 1)
    return sum<V, Width / 2>(value);
  else
    return value[0];
}

} // namespace adderops
