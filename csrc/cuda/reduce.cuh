// Sums across threads, in a fixed order so that results repeat.
#pragma once

#include "launch.cuh"

namespace adderops {

// Writes the warp's sum of each value to `sums`. While the count is even, partner lanes take half of the
// values each, so 16 values need 16 shuffles and not 80.
template <int Distance = kWarp / 2, class T, int N>
ADDEROPS_INLINE void warp_sums(const T (&values)[N], T *sums, bool writes = true) {
  if constexpr (Distance == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (writes)
        sums[i] = values[i];
  } else {
    constexpr int kKept = N % 2 ? N : N / 2, kUpper = N - kKept;
    const bool upper = threadIdx.x & Distance;
    T kept[kKept];
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      const T low = values[i], high = values[kUpper + i];
      kept[i] = (upper ? high : low) + __shfl_xor_sync(0xffffffff, upper ? low : high, Distance);
    }
    warp_sums<Distance / 2>(kept, upper ? sums + kUpper : sums, writes && (kUpper > 0 || !upper));
  }
}

// Thread i < N gets the block's sum of values[i]. The block is whole warps, and a second call needs a barrier
// before it.
template <int MaxThreads, class T, int N> ADDEROPS_INLINE T block_sums(const T (&values)[N]) {
  static_assert(MaxThreads % kWarp == 0 && N <= kWarp);
  __shared__ T partial[MaxThreads / kWarp][N];
  warp_sums(values, partial[threadIdx.x / kWarp]);
  __syncthreads();
  T sum = 0;
  if (threadIdx.x < N)
    for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp)
      sum += partial[warp][threadIdx.x];
  return sum;
}

} // namespace adderops
