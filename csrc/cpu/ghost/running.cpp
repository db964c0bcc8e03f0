// Running statistics, as `Running` in adderops/backends/batch_norm_interface.py defines them. In torch they
// are a dozen operators on a few values each, and after a layer has emptied the caches those cost 3% of a
// small network's step.
#include "cpu/ghost/running.h"

#include <algorithm>
#include <vector>

namespace adderops::ghost {
namespace {

double square(double value) { return value * value; }

// The squared distances of the first samples' means from the batch's, summed.
double scatter(const adderops_ghost &g, const float *input, const float *mean) {
  const int64_t channels = g.input[1], pixels = g.input[2] * g.input[3], step = g.tracking[0].pixel_step;
  const int64_t taken = (pixels + step - 1) / step;
  std::vector<float> sums(channels);
  double total = 0;
  for (int64_t n = 0; n < g.tracking[0].samples; ++n) {
    const float *sample = input + n * channels * pixels;
    std::ranges::fill(sums, 0.0f);
    if (g.channels_last)
      for (int64_t i = 0; i < pixels; i += step)
        for (int64_t c = 0; c < channels; ++c)
          sums[c] += sample[i * channels + c] - mean[c];
    else
      for (int64_t c = 0; c < channels; ++c)
        for (int64_t i = 0; i < pixels; i += step)
          sums[c] += sample[c * pixels + i] - mean[c];
    for (const float sum : sums)
      total += square(sum / taken);
  }
  return total;
}

} // namespace

void track(const adderops_ghost &g, const adderops_ghost_tensors &tensors, int norm) {
  const adderops_tracking &tracking = g.tracking[norm];
  const adderops_running &running = tensors.running[norm];
  if (!running.mean)
    return;
  const auto *mean = static_cast<const float *>(tensors.norm[norm].mean);
  const auto *var = static_cast<const float *>(tensors.norm[norm].var);
  const int64_t channels = g.input[1] * (norm ? g.multiplier : 1);
  const double size = double(g.output[0] * g.output[2] * g.output[3]);
  double gain = tracking.momentum;
  if (tracking.samples) {
    double variance = 0, distance = 0;
    for (int64_t c = 0; c < channels; ++c)
      variance += var[c], distance += square(mean[c] - running.mean[c]);
    const double noise =
        scatter(g, static_cast<const float *>(tensors.input), mean) * tracking.noise_per_scatter;
    const double drift = std::max(distance - noise, 0.0) + tracking.drift_per_variance * variance;
    gain = std::max(gain, drift / (drift + noise)); // the momentum if that is 0 / 0
  }
  for (int64_t c = 0; c < channels; ++c) {
    running.mean[c] += gain * (double(mean[c]) - running.mean[c]);
    running.var[c] += gain * (var[c] * size / (size - 1) - running.var[c]);
  }
  if (running.count)
    ++*running.count;
}

} // namespace adderops::ghost
