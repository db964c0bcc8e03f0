// Stands in for the CUDA runtime and the device's built-ins, so that csrc/cuda compiles for the host as it
// is.
//
// A block's threads are fibers, each of which runs until it must wait. Their order alternates and dynamic
// shared memory starts as NaN, so a missing barrier changes the result. The sanitizers check bounds and the
// alignment of vectors. Limits are an H100's, with the 64 KB of shared memory of the smallest supported card.
#pragma once

#include <math.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __shared__ static // blocks run one at a time

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(8) float2 {
  float x, y;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidDevice
};
enum cudaDeviceAttr { cudaDevAttrMaxGridDimX, cudaDevAttrMultiProcessorCount };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaFuncAttributes {};
using cudaStream_t = struct CUstream_st *;

const char *cudaGetErrorString(cudaError_t error);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device);

namespace emulator {

cudaError_t allow_shared(void *kernel, int bytes);
cudaError_t launch(void *kernel, dim3 grid, dim3 block, size_t shared_bytes,
                   const std::function<void()> &body);
int barrier(bool vote, int line);
uint64_t shuffle(unsigned mask, uint64_t value, unsigned source_lane);

template <class T> T shuffle_value(unsigned mask, T value, unsigned source_lane) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = shuffle(mask, bits, source_lane);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

} // namespace emulator

template <class Kernel> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, Kernel *) {
  return cudaSuccess;
}

template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel *kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<void *>(kernel), bytes);
}

template <class... Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments...), dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t) {
  static_assert((sizeof(Arguments) + ... + 0) <= 4096, "a kernel takes at most 4 KB of arguments");
  const auto call = [&]<size_t... I>(std::index_sequence<I...>) {
    kernel(*static_cast<Arguments *>(arguments[I])...);
  };
  return emulator::launch(reinterpret_cast<void *>(kernel), grid, block, shared_bytes,
                          [&] { call(std::index_sequence_for<Arguments...>{}); });
}

void *dynamic_shared();

inline void __syncthreads(int line = __builtin_LINE()) { emulator::barrier(false, line); }
inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return emulator::barrier(vote, line);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int lanes) {
  return emulator::shuffle_value(mask, value, threadIdx.x % 32 ^ lanes);
}

template <class T> T __ldg(const T *address) { return *address; }
template <class T> T __ldca(const T *address) { return *address; }
template <class T> void __stwb(T *address, T value) { *address = value; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t{a} * b >> 64; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

// As on the device, NaN gives 0.
inline float __saturatef(float value) {
  const float positive = value > 0 ? value : 0;
  return positive < 1 ? positive : 1;
}
