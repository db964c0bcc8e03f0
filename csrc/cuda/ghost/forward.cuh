// y = act(first(x)) and z = act(second(depthwise(y))), tiled as sweep.cuh and ring.cuh describe.
//
// Each norm with batch statistics takes a sweep that only measures, and a last sweep writes both halves. The
// backward pass starts with the same sweep, to compute the convolution again.
#pragma once

#include "params.cuh"

namespace adderops::ghost {

// Blocks on a multiprocessor, which leaves each thread 128 registers.
constexpr int kResident = 2;

static __global__ void __launch_bounds__(kMaxThreads, kResident)
    ghost_first_moments(const Params params, int64_t first_block) {
  const Problem &p = params.problem;
  const Sweep s(params.tiling, first_block + blockIdx.x);
  Shared &shared = *static_cast<Shared *>(dynamic_shared());
  Moments moments;
  constexpr int kSteps = 2; // in flight
#pragma unroll 1
  for (int top = 0; top < s.rows; top += kSteps * s.t.step_rows) {
    Patch x[kSteps];
    int columns[kSteps];
    unrolled<kSteps>([&](int i) {
      const Site site = s.site(top + i * s.t.step_rows);
      columns[i] = site.columns;
      fetch(x[i], p.input, s.at(p.input, site), {site.columns, s.own_channels()});
    });
    unrolled<kSteps>([&](int i) {
      settle(x[i], p.input);
      moments.add(x[i], columns[i]);
    });
  }
  deposit(p.first, s, 0, shared.rest(), shared.scratch, moments);
}

enum class Goal { kOutput, kSecondMoments, kSecondGradients };

ADDEROPS_INLINE void write_half(Patch &values, const Maps &output, const Maps &residual, Address at,
                                Extent extent) {
  if (residual.data)
    add(values, residual, at - output.data + residual.data, extent);
  store(values, output, at, extent);
}

template <Goal G>
__global__ void __launch_bounds__(kMaxThreads, kResident)
    ghost_sweep(const Params params, int64_t first_block) {
  const Problem &p = params.problem;
  const Tiling &t = params.tiling;
  Sweep s(t, first_block + blockIdx.x);
  Shared &shared = *static_cast<Shared *>(dynamic_shared());

#pragma unroll 1
  for (int filter = 0; filter < p.second.filters; ++filter) {
    // Each step's input is fetched during the step before.
    Patch next;
    Site ahead;
    const auto prefetch = [&](int top) {
      ahead = s.site(top);
      fetch(next, p.input, s.at(p.input, ahead), {ahead.columns, s.own_channels()});
    };
    prefetch(-t.pad_rows);
    Ring ring(s, shared.rest());
    if (p.weight)
      load_taps(shared.taps, p, s, filter, false);
    prepare<false>(shared.first, p.first, s, 0, shared.scratch);
    if (G != Goal::kSecondMoments)
      prepare<false>(shared.second, p.second, s, filter, shared.scratch);
    [[maybe_unused]] const int uncut = p.uncut(s, filter);
    [[maybe_unused]] Moments moments;
    [[maybe_unused]] GradientSums gradients;

#pragma unroll 1
    for (int top = -t.pad_rows; top < s.rows + t.pad_rows; top += t.step_rows) {
      if (G == Goal::kSecondGradients)
        s.forget_addresses();
      const Site staged = ahead;
      Patch y;
      unrolled<kPatch>([&](int i) { y[i] = next[i]; });
      settle(y, p.input);
      if (G != Goal::kSecondGradients)
        prefetch(top + t.step_rows);
      if (p.keep) {
        centre(y, shared.first, s);
        finish(y, shared.first, s, p.activation);
        clear_beyond(y, staged.columns);
      }
      if (p.weight)
        ring.push(y);
      if (G == Goal::kOutput && p.keep && filter == 0 && staged.owned)
        write_half(y, p.output.primary, p.residual.primary, s.at(p.output.primary, staged),
                   {staged.columns, s.own_channels()});
      if (!p.weight)
        continue;

      const Site site = s.on_output(s.site(top - t.pad_rows));
      [[maybe_unused]] const Address at = s.at(p.output.cheap, site, filter);
      [[maybe_unused]] Patch grad;
      if constexpr (G == Goal::kSecondGradients)
        fetch(grad, p.output.cheap, at, {site.owned ? site.columns : 0, uncut});
      Patch z = {};
      __syncthreads();
      if (site.owned)
        ring.convolve(z, shared.taps);
      if (G == Goal::kSecondGradients) // any earlier, there is no room beside `grad`
        prefetch(top + t.step_rows);
      __syncthreads();
      if (!site.owned)
        continue;
      if (t.strided)
        unrolled<kEdge>([&](int c) { z[kEdge + c] = z[2 * kEdge + c]; });

      if constexpr (G == Goal::kSecondMoments) {
        moments.add(z, site.columns);
      } else if constexpr (G == Goal::kOutput) {
        centre(z, shared.second, s);
        finish(z, shared.second, s, p.activation);
        write_half(z, p.output.cheap, p.residual.cheap, at, {site.columns, uncut});
      } else {
        centre(z, shared.second, s);
        clear_beyond(z, site.columns);
        settle(grad, p.output.cheap);
        through_activation(grad, z, shared.second, s, p.activation);
        gradients.add(grad, z, shared.second, s);
        store(z, p.centred.as_float32(), s.at(p.centred, site, filter), {site.columns, s.own_channels()});
      }
    }
    if constexpr (G == Goal::kSecondMoments)
      deposit(p.second, s, filter, shared.rest(), shared.scratch, moments);
    else if constexpr (G == Goal::kSecondGradients)
      deposit(p.second, s, filter, shared.rest(), shared.scratch, gradients);
    __syncthreads();
  }
}

} // namespace adderops::ghost
