// Launching kernels and reporting errors, for every CUDA kernel. Nothing here allocates or waits for the
// device, so every call can be captured in a graph.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "adderops.h"

#define ADDEROPS_INLINE __device__ __forceinline__

namespace adderops {

constexpr int kWarp = 32;

constexpr const char *kNoFloat64 = "the CUDA kernels do not take float64";

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
template <class T> __host__ __device__ constexpr T lesser(T a, T b) { return a < b ? a : b; }

#ifdef __CUDACC__ // the tests' host build brings its own
ADDEROPS_INLINE void *dynamic_shared() {
  extern __shared__ float4 memory[];
  return memory;
}
#endif

// Makes the compiler hold a value in a register, where it would compute it again in every pass of a loop.
ADDEROPS_INLINE unsigned held(unsigned value) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(value));
#endif
  return value;
}

constexpr size_t kMaxShared = 64 << 10; // which every supported card has

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0; // at most kMaxShared
};

// One call of an entry point. It makes the call's device current, keeps the first error, and does nothing
// after one.
class Launcher {
public:
  explicit Launcher(const adderops_runtime &runtime)
      : device_(int(runtime.device)), stream_(static_cast<cudaStream_t>(runtime.stream)),
        status_(cudaSetDevice(device_)) {}

  int multiprocessors() { return attribute(cudaDevAttrMultiProcessorCount); }

  // A kernel's block is `first_block + blockIdx.x`: a grid beyond the device's limit takes several launches.
  template <class Params> void launch(void (*kernel)(Params, int64_t first_block), Grid grid, Params params) {
    constexpr size_t kSharedWithoutAsking = 48 << 10;
    // Always the most, so that a smaller launch from another thread cannot lower the limit.
    if (ok() && grid.shared_bytes > kSharedWithoutAsking)
      status_ = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     int(std::max(kMaxShared, grid.shared_bytes)));
    const int64_t limit = attribute(cudaDevAttrMaxGridDimX);
    for (int64_t first = 0; ok() && first < grid.blocks; first += limit) {
      void *arguments[] = {&params, &first};
      status_ = cudaLaunchKernel(kernel, dim3(unsigned(lesser(limit, grid.blocks - first))),
                                 dim3(grid.threads), arguments, grid.shared_bytes, stream_);
    }
  }

  // Fails if the library has no code for the device.
  template <class Kernel> void load(Kernel *kernel) {
    cudaFuncAttributes attributes;
    if (ok())
      status_ = cudaFuncGetAttributes(&attributes, kernel);
  }

  // What the entry point returns.
  const char *error() const { return ok() ? nullptr : cudaGetErrorString(status_); }

private:
  bool ok() const { return status_ == cudaSuccess; }

  int attribute(cudaDeviceAttr which) {
    int value = 1;
    if (ok())
      status_ = cudaDeviceGetAttribute(&value, which, device_);
    return value;
  }

  const int device_;
  const cudaStream_t stream_;
  cudaError_t status_;
};

} // namespace adderops
