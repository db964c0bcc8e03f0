// What the adder kernels share of their arithmetic.
#pragma once

#include "../launch.cuh"

namespace adderops {

// Terms summed in one register before it is added to a total. Equal terms round the same way every time, so
// the error of a float32 sum can grow as its length: 128 terms keep that near 2e-6.
constexpr int kSegmentTerms = 128;

// clamp(difference, -1, 1) if `knee` is 1, and sign(difference) if it is 0.
ADDEROPS_INLINE float slope(float difference, float knee) {
#ifdef __CUDA_ARCH__ // a predicated copysign: one instruction fewer than the compiler's select
  asm("{.reg .pred p; .reg .f32 a; abs.f32 a, %0; setp.gt.f32 p, a, %1;"
      "@p lop3.b32 %0, %0, 0x80000000, 0x3f800000, 0xea;}"
      : "+f"(difference)
      : "f"(knee));
  return difference;
#else
  return fabsf(difference) > knee ? copysignf(1.f, difference) : difference;
#endif
}

} // namespace adderops
