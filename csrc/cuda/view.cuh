// Tensors in global memory, read and written in runs: evenly spaced elements, such as a pixel's channels.
//
// Layout and dtype are branches that a whole grid takes alike, not template arguments. That costs a few
// instructions a run and divides the build time by six.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "launch.cuh"

namespace adderops {

// An integer, because the address of a padded tap lies outside its tensor.
using Address = uint64_t;

struct Format {
  int dtype;
  bool quads; // runs are contiguous float32 and start on 16-byte boundaries

  __host__ __device__ bool is_16_bit() const { return dtype != ADDEROPS_FLOAT32; }
};

// A logically NCHW tensor, with strides in bytes.
struct View {
  Address data;
  uint64_t sample, channel, row, column;
  Format format; // of runs of channels that start at a multiple of 4 within their group

  View(const void *pointer, const adderops_layout &layout, int64_t dtype, int64_t groups)
      : data(reinterpret_cast<Address>(pointer)), format{int(dtype), false} {
    const auto stride = [&](int i) {
      return layout.sizes[i] == 1 ? 0 : uint64_t(layout.strides[i]) * (format.is_16_bit() ? 2 : 4);
    };
    sample = stride(0), channel = stride(1), row = stride(2), column = stride(3);
    const uint64_t group = layout.sizes[1] / groups * channel;
    format.quads = !format.is_16_bit() && channel == 4 && (data | sample | group | row | column) % 16 == 0;
  }

  ADDEROPS_INLINE Address at(int64_t n, int64_t c, int64_t h, int64_t w) const {
    return data + n * sample + c * channel + h * row + w * column;
  }
};

template <class T> ADDEROPS_INLINE T read(Address address) {
  return __ldg(reinterpret_cast<const T *>(address));
}

// An assignment would let the compiler split a vector, to share a store with a neighbouring branch.
template <class T> ADDEROPS_INLINE void write(Address address, T value) {
  __stwb(reinterpret_cast<T *>(address), value);
}

ADDEROPS_INLINE float4 pack(const float *values) { return {values[0], values[1], values[2], values[3]}; }

ADDEROPS_INLINE void unpack(float4 quad, float *values) {
  values[0] = quad.x, values[1] = quad.y, values[2] = quad.z, values[3] = quad.w;
}

// The low 16 bits, as a float16 or a bfloat16.
ADDEROPS_INLINE float widened(unsigned bits, int dtype) {
  return dtype == ADDEROPS_FLOAT16 ? __half2float(__ushort_as_half((unsigned short)bits))
                                   : __uint_as_float(bits << 16);
}

ADDEROPS_INLINE unsigned short narrowed(float value, int dtype) {
  return dtype == ADDEROPS_FLOAT16 ? __half_as_ushort(__float2half_rn(value))
                                   : __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

// Calls body(dtype) with a constant, so that many conversions share one branch.
template <class Body> ADDEROPS_INLINE void with_16_bit(int dtype, Body body) {
  if (dtype == ADDEROPS_FLOAT16)
    body(ADDEROPS_FLOAT16);
  else
    body(ADDEROPS_BFLOAT16);
}

// What lies outside a tensor is read from here, which is cheaper than masking each load.
constexpr int kLongestRun = 32;
static __device__ float4 zero_run[kLongestRun / 4];

ADDEROPS_INLINE Address zeros_unless(bool present, Address address) {
  return present ? address : reinterpret_cast<Address>(zero_run);
}

// Starts to read the first `count` elements of each present run; the others are 0. The values are raw bits
// until `widen`, so that nothing waits for memory here.
template <int Runs, int N, class Stride>
ADDEROPS_INLINE void fetch_runs(float (&values)[Runs][N], const Address (&starts)[Runs],
                                const bool (&present)[Runs], Stride stride, int count, Format format) {
  static_assert(N <= kLongestRun);
  const auto each = [&](auto fetch) {
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      Address address = zeros_unless(present[run], starts[run]);
      const Stride step = present[run] ? stride : 0;
#pragma unroll
      for (int i = 0; i < N; ++i, address += step)
        values[run][i] = fetch(address, i);
    }
  };
  if (format.is_16_bit()) {
    each([&](Address address, int i) {
      return __uint_as_float(read<unsigned short>(zeros_unless(i < count, address)));
    });
  } else if (count < N) {
    each([&](Address address, int i) { return read<float>(zeros_unless(i < count, address)); });
  } else if (N % 4 != 0 || !format.quads) {
    each([](Address address, int) { return read<float>(address); });
  } else {
#pragma unroll
    for (int run = 0; run < Runs; ++run)
#pragma unroll
      for (int i = 0; i + 4 <= N; i += 4)
        unpack(read<float4>(zeros_unless(present[run], starts[run]) + 4 * i), &values[run][i]);
  }
}

template <int Runs, int N> ADDEROPS_INLINE void widen(float (&values)[Runs][N], Format format) {
  if (!format.is_16_bit())
    return;
#pragma unroll
  for (int run = 0; run < Runs; ++run)
#pragma unroll
    for (int i = 0; i < N; ++i)
      values[run][i] = widened(__float_as_uint(values[run][i]), format.dtype);
}

// The first `count` elements of one run, and 0 for the rest.
template <int N, class Stride>
ADDEROPS_INLINE void load_run(float (&values)[N], Address start, Stride stride, int count, Format format,
                              bool present = true) {
  float run[1][N];
  fetch_runs(run, {start}, {present}, stride, count, format);
  widen(run, format);
#pragma unroll
  for (int i = 0; i < N; ++i)
    values[i] = run[0][i];
}

template <int N>
ADDEROPS_INLINE void store_run(const float (&values)[N], Address address, uint64_t stride, int count,
                               Format format) {
  if (N % 4 == 0 && count >= N && format.quads) {
#pragma unroll
    for (int i = 0; i + 4 <= N; i += 4)
      write(address + 4 * i, pack(values + i));
  } else if (!format.is_16_bit()) {
#pragma unroll
    for (int i = 0; i < N; ++i, address += stride)
      if (i < count)
        write(address, values[i]);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i, address += stride) {
      const unsigned short bits = narrowed(values[i], format.dtype);
      if (i < count)
        write(address, bits);
    }
  }
}

} // namespace adderops
