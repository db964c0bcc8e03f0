// Batch statistics from their sums, and the running statistics that `Running` in
// adderops/backends/batch_norm_interface.py defines.
//
// The gain depends on all channels, so one block does this, beside those that do the launch's main work.
#pragma once

#include "../reduce.cuh"
#include "norm.cuh"

namespace adderops::ghost {

// As torch's, which gives `to` exactly at a gain of 1.
ADDEROPS_INLINE float interpolate(float from, float to, float gain) {
  return gain < 0.5f ? fmaf(gain, to - from, from) : fmaf(gain - 1, to - from, to);
}

// Of at most MaxThreads threads. `scratch` has room for each.
template <int MaxThreads> ADDEROPS_INLINE void publish_statistics(const Norm &norm, Pair *scratch) {
  float *const means = static_cast<float *>(norm.values.mean), *const vars =
                                                                   static_cast<float *>(norm.values.var);
  const adderops_tracking &tracking = norm.tracking;
  const adderops_running &running = norm.running;
  enum { kVariance, kDistance, kScatter };
  float totals[3] = {};
#pragma unroll 1
  for (int64_t first = 0; first < norm.channels; first += blockDim.x) {
    const int64_t c = first + threadIdx.x;
    const int count = int(lesser<int64_t>(blockDim.x, norm.channels - first));
    const Statistics batch(column_sums(norm.sums + first, norm.parts, norm.channels, 1, count, scratch),
                           norm);
    if (c < norm.channels) {
      means[c] = batch.mean, vars[c] = batch.var;
      if (tracking.samples) {
        const float distance = batch.mean - running.mean[c];
        totals[kVariance] += batch.var, totals[kDistance] += distance * distance;
#pragma unroll 8
        for (int sample = 0; sample < int(tracking.samples); ++sample) {
          const float deviation = __ldg(norm.sample_means + sample * norm.channels + c) - batch.mean;
          totals[kScatter] += deviation * deviation;
        }
      }
    }
    __syncthreads();
  }
  if (!running.mean)
    return;

  float gain = float(tracking.momentum);
  if (tracking.samples) {
    float *const all = reinterpret_cast<float *>(scratch);
    const float total = block_sums<MaxThreads>(totals);
    if (threadIdx.x < 3)
      all[threadIdx.x] = total;
    __syncthreads();
    const float noise = all[kScatter] * float(tracking.noise_per_scatter);
    const float drift =
        fmaxf(all[kDistance] - noise, 0) + float(tracking.drift_per_variance) * all[kVariance];
    gain = fmaxf(gain, drift / (drift + noise)); // the momentum if that is NaN
  }
  const float unbias = float(1 / (1 - norm.share));
  for (int64_t c = threadIdx.x; c < norm.channels; c += blockDim.x) {
    running.mean[c] = interpolate(running.mean[c], means[c], gain);
    running.var[c] = interpolate(running.var[c], vars[c] * unbias, gain);
  }
  if (threadIdx.x == 0 && running.count)
    ++*running.count;
}

} // namespace adderops::ghost
