// Kernels with the mistakes that the emulator exists to catch.
#include "cuda/launch.cuh"

namespace {

enum Fault { kNone, kNoBarrier, kPartialBarrier, kPartialShuffle, kMisaligned, kSharedOverrun };

struct Params {
  int64_t fault, threads, shared_bytes;
};

struct Arguments {
  int64_t fault;
  float *values;
};

// Reverses a block's values through shared memory.
__global__ void reverse(const Arguments arguments, int64_t) {
  const auto [fault, values] = arguments;
  float *const shared = static_cast<float *>(dynamic_shared());
  shared[threadIdx.x + (fault == kSharedOverrun)] = values[threadIdx.x];
  if (fault != kNoBarrier && (fault != kPartialBarrier || threadIdx.x > 0))
    __syncthreads();
  float value = shared[blockDim.x - 1 - (threadIdx.x ^ 1)];
  if (fault != kPartialShuffle || threadIdx.x > 0)
    value = __shfl_xor_sync(0xffffffff, value, 1);
  if (fault == kMisaligned) {
    const float4 quad = __ldg(reinterpret_cast<const float4 *>(values + 1));
    value += quad.x;
  }
  values[threadIdx.x] = value;
}

} // namespace

extern "C" ADDEROPS_API const char *emulator_reverse(const Params *params, float *const *values,
                                                     const adderops_runtime *runtime) {
  adderops::Launcher launcher(*runtime);
  launcher.launch(reverse, {1, int(params->threads), size_t(params->shared_bytes)},
                  Arguments{params->fault, *values});
  return launcher.error();
}
