// The running statistics after an adder layer move towards the batch's by a gain, which
// adderops/ops/running_statistics.py derives. There it is a dozen operators on a few values each, and after a
// layer has emptied the caches those cost 3% of a small network's step.
#include <algorithm>
#include <vector>

#include "cpu/runtime.h"

namespace adderops {
namespace {

// A sample's mean is taken from about this many pixels, evenly spread. That adds 1/256 of the variance to the
// samples' scatter, and keeps the work too small for threads.
constexpr int64_t kPixels = 256;

double square(double value) { return value * value; }

// The squared distances of the first samples' means from the batch's, summed.
double scatter(const adderops_catch_up &p, const adderops_catch_up_tensors &t) {
  const int64_t step = p.pixels / kPixels | 1; // odd, so that it does not stay in one column
  const int64_t taken = (p.pixels + step - 1) / step;
  std::vector<float> sums(p.channels);
  double total = 0;
  for (int64_t n = 0; n < p.samples; ++n) {
    const float *sample = t.input + n * p.channels * p.pixels;
    std::ranges::fill(sums, 0.0f);
    if (p.channels_last)
      for (int64_t i = 0; i < p.pixels; i += step)
        for (int64_t c = 0; c < p.channels; ++c)
          sums[c] += sample[i * p.channels + c] - t.mean[c];
    else
      for (int64_t c = 0; c < p.channels; ++c)
        for (int64_t i = 0; i < p.pixels; i += step)
          sums[c] += sample[c * p.pixels + i] - t.mean[c];
    for (const float sum : sums)
      total += square(sum / taken);
  }
  return total;
}

} // namespace
} // namespace adderops

const char *adderops_catch_up_statistics(const adderops_catch_up *params,
                                         const adderops_catch_up_tensors *tensors, const adderops_runtime *) {
  using namespace adderops;
  return dispatch(ADDEROPS_FLOAT32, [&p = *params, &t = *tensors](auto) {
    double variance = 0, distance = 0;
    for (int64_t c = 0; c < p.channels; ++c) {
      variance += t.var[c];
      distance += square(t.mean[c] - t.running_mean[c]);
    }
    const double noise = scatter(p, t) * p.noise_per_scatter;
    const double drift = std::max(distance - noise, 0.0) + p.drift_per_variance * variance;
    const double gain = std::max(p.momentum, drift / (drift + noise)); // the momentum if that is 0 / 0
    for (int64_t c = 0; c < p.channels; ++c) {
      t.running_mean[c] += gain * (double(t.mean[c]) - t.running_mean[c]);
      t.running_var[c] += gain * (t.var[c] * p.unbias - t.running_var[c]);
    }
  });
}
