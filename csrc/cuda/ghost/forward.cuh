// y = act(first(x)) and z = act(second(depthwise(y))), tiled as sweep.cuh and ring.cuh describe.
//
// A second norm with batch statistics takes a sweep that only measures, and a last sweep writes both halves.
// The backward pass starts with the same sweep, to compute the convolution again.
#pragma once

#include "params.cuh"
#include "running.cuh"

namespace adderops::ghost {

// Blocks on a multiprocessor, which leaves each thread 128 registers.
constexpr int kResident = 2;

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
  Shared &shared = *static_cast<Shared *>(dynamic_shared());
  // If sums are waiting, a block that publishes them comes first.
  const int64_t block = first_block + blockIdx.x - (G != Goal::kSecondGradients && p.has_sums());
  if (G != Goal::kSecondGradients && block < 0)
    return publish_statistics<kMaxThreads>(p.first.parts ? p.first : p.second, shared.scratch);
  Sweep s(t, block);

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
      ring.push(y);
      if (G == Goal::kOutput && p.keep && filter == 0 && staged.owned)
        write_half(y, p.output.primary, p.residual.primary, s.at(p.output.primary, staged),
                   {staged.columns, s.own_channels()});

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
      deposit(p.second, s, filter, t.step_rows * t.line, shared.rest(), shared.scratch, moments);
    else if constexpr (G == Goal::kSecondGradients)
      deposit(p.second, s, filter, t.step_rows * t.line, shared.rest(), shared.scratch, gradients);
    __syncthreads();
  }
}

} // namespace adderops::ghost
