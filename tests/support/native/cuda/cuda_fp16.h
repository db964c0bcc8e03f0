#pragma once

#include "cuda_runtime.h"

#ifdef __aarch64__
struct __half {
  __fp16 value;
};
#else
struct __half {
  _Float16 value;
};
#endif

inline __half __ushort_as_half(unsigned short bits) { return std::bit_cast<__half>(bits); }
inline unsigned short __half_as_ushort(__half half) { return std::bit_cast<unsigned short>(half); }
inline float __half2float(__half half) { return half.value; }
inline __half __float2half_rn(float value) { return {static_cast<decltype(__half::value)>(value)}; }
