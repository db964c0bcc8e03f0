// The passes that read no neighbours, divided as stripes.cuh describes: y = act(first(x)) + residual and its
// gradient, the first norm's statistics, and the last step of every backward pass.
#pragma once

#include "running.cuh"
#include "stripes.cuh"

namespace adderops::ghost {

struct Pointwise {
  Striping striping;
  Maps input, residual;
  Maps output; // backward: its gradient or, after a window, the input's but for the norm's statistics
  Maps input_grad;
  Norm norm;
  int activation;
  bool after_window;
  WeightSums weight;
};

struct PointwiseShared {
  NormTable table;
  Pair scratch[kStripeThreads];
  Pair sums[kStripeThreads * kEdge];
};

// The means of some pixels of each of the first samples. The block's rows take turns at the samples.
ADDEROPS_INLINE void measure_samples(const Pointwise &p, const Stripes &s, float *table) {
  const int samples = int(p.norm.tracking.samples), lanes = s.t.rows / samples, lane = s.row / samples;
  const int64_t step = p.norm.tracking.pixel_step;
  const int taken = int(ceil_div(s.t.pixels, step));
  // In either layout a run is now a pixel's channels.
  Maps maps = p.input;
  maps.vectors &= maps.channels_last;
  maps.channels_last = true, maps.between = lanes * step * maps.column, maps.within = maps.channel;
  float sums[kEdge] = {};
#pragma unroll 1
  for (int first = lane < lanes ? lane : taken; first < taken; first += kEdge * lanes) {
    Patch x;
    load(x, maps, s.at(maps, {s.row % samples, first * step, 0}),
         {(taken - first + lanes - 1) / lanes, s.own_channels()});
    unrolled<kPatch>([&](int i) { sums[i % kEdge] += x[i]; });
  }
  unrolled<kEdge>([&](int c) { table[threadIdx.x * kEdge + c] = sums[c]; });
  __syncthreads();
  const int width = s.t.quads * kEdge;
  for (int i = threadIdx.x; i < samples * width; i += kStripeThreads) {
    float sum = 0;
    for (int row = 0; row < lanes; ++row)
      sum += table[row * samples * width + i];
    if (i % width < s.channels)
      p.norm.sample_means[i / width * s.t.channels + s.first_channel + i % width] = sum / taken;
  }
}

// With samples to measure, a block for each set of channels comes first. Two blocks fit a multiprocessor, so
// that those delay no other.
static __global__ void __launch_bounds__(kStripeThreads, 2)
    norm_moments(const Pointwise p, int64_t first_block) {
  __shared__ PointwiseShared shared;
  const int64_t block = first_block + blockIdx.x,
                sampling = p.norm.tracking.samples ? p.striping.sets.value : 0;
  const Stripes s(p.striping, block < sampling ? block : block - sampling);
  if (block < sampling)
    return measure_samples(p, s, reinterpret_cast<float *>(shared.sums));
  Moments moments;
  constexpr int kSteps = 2; // in flight
#pragma unroll 1
  for (int64_t stripe = s.t.stripes - 1 - s.part; stripe >= 0; stripe -= kSteps * s.t.parts) {
    Patch x[kSteps];
    int columns[kSteps];
    unrolled<kSteps>([&](int i) {
      const auto site = s.site(stripe - i * s.t.parts);
      columns[i] = site.columns;
      fetch(x[i], p.input, s.at(p.input, site), s.extent(site));
    });
    unrolled<kSteps>([&](int i) {
      settle(x[i], p.input);
      moments.add(x[i], columns[i]);
    });
  }
  deposit(p.norm, s, 0, s.t.rows, shared.sums, shared.scratch, moments);
}

// The input and other maps of one stripe, which travel while the stripe before is computed.
struct Prefetched {
  ADDEROPS_INLINE Prefetched(const Stripes &stripes, const Maps &input, const Maps &other, int64_t stripe)
      : s_(stripes), input_(input), other_(other) {
    start(stripe);
  }

  // Hands over what has arrived, and starts on another stripe. Absent maps give nothing.
  ADDEROPS_INLINE Stripes::Site take(Patch &x, Patch &other, int64_t next_stripe) {
    const Stripes::Site site = site_;
    unrolled<kPatch>([&](int i) { x[i] = x_[i], other[i] = values_[i]; });
    start(next_stripe);
    settle(x, input_);
    if (other_.data)
      settle(other, other_);
    return site;
  }

private:
  ADDEROPS_INLINE void start(int64_t stripe) {
    site_ = s_.site(stripe);
    fetch(x_, input_, s_.at(input_, site_), s_.extent(site_));
    if (other_.data)
      fetch(values_, other_, s_.at(other_, site_), s_.extent(site_));
  }

  const Stripes &s_;
  const Maps &input_, &other_;
  Stripes::Site site_;
  Patch x_, values_ = {};
};

// If sums are waiting, a block that publishes them comes first.
static __global__ void __launch_bounds__(kStripeThreads) norm_output(const Pointwise p, int64_t first_block) {
  __shared__ PointwiseShared shared;
  const int64_t block = first_block + blockIdx.x - (p.norm.parts > 0);
  if (block < 0)
    return publish_statistics<kStripeThreads>(p.norm, shared.scratch);
  const Stripes s(p.striping, block);
  Prefetched ahead(s, p.input, p.residual, s.part);
  prepare<false>(shared.table, p.norm, s, 0, shared.scratch);
#pragma unroll 1
  for (int64_t stripe = s.part; stripe < s.t.stripes; stripe += s.t.parts) {
    Patch y, residual;
    const auto site = ahead.take(y, residual, stripe + s.t.parts);
    centre(y, shared.table, s);
    finish(y, shared.table, s, p.activation);
    if (p.residual.data)
      unrolled<kPatch>([&](int i) { y[i] += residual[i]; });
    store(y, p.output, s.at(p.output, site), s.extent(site));
  }
}

static __global__ void __launch_bounds__(kStripeThreads)
    norm_gradients(const Pointwise p, int64_t first_block) {
  __shared__ PointwiseShared shared;
  const Stripes s(p.striping, first_block + blockIdx.x);
  Prefetched ahead(s, p.input, p.output, s.t.stripes - 1 - s.part);
  prepare<false>(shared.table, p.norm, s, 0, shared.scratch);
  GradientSums gradients;
#pragma unroll 1
  for (int64_t stripe = s.t.stripes - 1 - s.part; stripe >= 0; stripe -= s.t.parts) {
    Patch x, grad;
    const auto site = ahead.take(x, grad, stripe - s.t.parts);
    centre(x, shared.table, s);
    through_activation(grad, x, shared.table, s, p.activation);
    clear_beyond(grad, site.columns);
    gradients.add(grad, x, shared.table, s);
  }
  deposit(p.norm, s, 0, s.t.rows, shared.sums, shared.scratch, gradients);
}

// A warp adds up the parts of each element of the weight's gradient.
ADDEROPS_INLINE void sum_weight_grad(const WeightSums &weight, int64_t block, int64_t blocks) {
  constexpr int kWarps = kStripeThreads / kWarp;
#pragma unroll 1
  for (int64_t index = block * kWarps + threadIdx.x / kWarp; index < weight.size; index += blocks * kWarps) {
    float sum[1] = {};
#pragma unroll 4
    for (int64_t part = threadIdx.x % kWarp; part < weight.parts; part += kWarp)
      sum[0] += __ldg(weight.sums + index * weight.parts + part);
    warp_sums(sum, weight.grad + index);
  }
}

static __global__ void __launch_bounds__(kStripeThreads)
    norm_input_grad(const Pointwise p, int64_t first_block) {
  __shared__ PointwiseShared shared;
  const Stripes s(p.striping, first_block + blockIdx.x);
  const bool complete = !p.norm.batch && p.output.data == p.input_grad.data;
  const int64_t first = complete ? s.t.stripes : s.part;
  Prefetched ahead(s, p.input, p.output, first);
  sum_weight_grad(p.weight, first_block + blockIdx.x, s.t.blocks());
  prepare<true>(shared.table, p.norm, s, 0, shared.scratch);
#pragma unroll 1
  for (int64_t stripe = first; stripe < s.t.stripes; stripe += s.t.parts) {
    Patch x, grad;
    const auto site = ahead.take(x, grad, stripe + s.t.parts);
    centre(x, shared.table, s);
    if (!p.after_window) {
      through_activation(grad, x, shared.table, s, p.activation);
      through_scale(grad, shared.table, s);
    }
    if (p.norm.batch)
      through_statistics(grad, x, shared.table, s);
    store(grad, p.input_grad, s.at(p.input_grad, site), s.extent(site));
  }
}

} // namespace adderops::ghost
