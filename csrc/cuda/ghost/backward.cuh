// The rest of the backward pass, after forward.cuh has left the convolution's result and the second norm's
// sums. With e the gradient of that result, 0 between strides, and f the flipped filter:
//
//   gradient of y[p] = the primary half's + Σ f[k]·e[p + k]       gradient of f[k] = Σ y[p]·e[p + k]
//
// One sweep takes both from a ring of e. norm_input_grad adds up its sums, and applies the first norm's.
#pragma once

#include "forward.cuh"

namespace adderops::ghost {

// A thread's part of the filters' gradient: one tap row of its channels, over a slice of each step's patches.
// With every tap of its own patch, it would need up to 196 registers.
class TapRowSums {
public:
  ADDEROPS_INLINE explicit TapRowSums(const Sweep &sweep) : s_(sweep), t_(sweep.t) {}

  ADDEROPS_INLINE void add(const Ring &ring, const Slots &primary, int top) {
    const int own = s_.row * t_.line + s_.patch, tap_row = t_.tap_row_of(own);
    if (tap_row > 2 * t_.pad_rows)
      return;
#pragma unroll 1
    for (int cell = own - tap_row * t_.slices; cell < t_.step_rows * t_.line; cell += t_.slices) {
      const int row = t_.row_of(cell);
      if ((int(s_.first_row & 1) + top + row + tap_row) & t_.strided) // a row of zeros
        continue;
      Patch y;
      primary.get(cell * t_.quads + s_.quad, y);
      ring.for_taps(row + tap_row, cell - row * t_.line, [&](int k, const float *window) {
        unrolled<kPatch>([&](int i) { sums_[k][i % kEdge] = fmaf(y[i], window[i], sums_[k][i % kEdge]); });
      });
    }
  }

  // `memory` takes kMaxTaps quads from each thread, and needs a barrier on each side.
  ADDEROPS_INLINE void deposit(const Problem &p, int filter, float4 *memory) const {
    unrolled<kMaxTaps>([&](int k) { memory[k * blockDim.x + threadIdx.x] = pack(sums_[k]); });
    __syncthreads();
    for_weights(p, s_, filter, true, [&](int c, int row, int column, int64_t index) {
      const float *slices = &memory[column * blockDim.x + row * t_.slices * t_.quads].x + c;
      float sum = 0;
#pragma unroll 4
      for (int slice = 0; slice < t_.slices; ++slice)
        sum += slices[slice * t_.quads * kEdge];
      p.weight_sums[index * t_.parts + s_.part] = sum;
    });
  }

private:
  const Sweep &s_;
  const Tiling &t_;
  float sums_[kMaxTaps][kEdge] = {};
};

// e, on the input's grid.
ADDEROPS_INLINE void convolution_grad(Patch &grad, const Problem &p, const Sweep &s, const NormTable &table,
                                      const Site &site, int filter, int uncut) {
  Patch z;
  fetch(z, p.centred.as_float32(), s.at(p.centred, site, filter), {site.columns, s.own_channels()});
  load(grad, p.output.cheap, s.at(p.output.cheap, site, filter), {site.columns, uncut});
  settle(z, p.centred.as_float32());
  through_activation(grad, z, table, s, p.activation);
  through_scale(grad, table, s);
  if (p.second.batch)
    through_statistics(grad, z, table, s);
  clear_beyond(grad, site.columns);
  if (s.t.strided)
    unrolled<kEdge>([&](int c) { grad[2 * kEdge + c] = grad[kEdge + c], grad[kEdge + c] = 0; });
}

// All of it is linear in the gradient of y, so each filter adds its share in a sweep of its own.
static __global__ void __launch_bounds__(kMaxThreads, kResident)
    ghost_backward(const Params params, int64_t first_block) {
  const Problem &p = params.problem;
  const Tiling &t = params.tiling;
  Sweep s(t, first_block + blockIdx.x);
  Shared &shared = *static_cast<Shared *>(dynamic_shared());
  const Slots primary{shared.rest() + kEdge * t.ring_slots(), t.threads};
  prepare<true>(shared.first, p.first, s, 0, shared.scratch);
  GradientSums gradients;

#pragma unroll 1
  for (int filter = 0; filter < p.second.filters; ++filter) {
    Ring ring(s, shared.rest());
    load_taps(shared.taps, p, s, filter, true);
    prepare<true>(shared.second, p.second, s, filter, shared.scratch);
    const int uncut = p.uncut(s, filter);
    TapRowSums tap_sums(s);

#pragma unroll 1
    for (int top = -t.pad_rows; top < s.rows + t.pad_rows; top += t.step_rows) {
      s.forget_addresses();
      Patch x, grad;
      convolution_grad(grad, p, s, shared.second, s.on_output(s.site(top)), filter, uncut);
      ring.push(grad);
      const Site site = s.site(top - t.pad_rows);
      const Extent extent{site.owned ? site.columns : 0, s.own_channels()};
      fetch(x, p.input, s.at(p.input, site), extent);
      fetch(grad, p.output.primary, s.at(p.output.primary, site),
            {p.keep && filter == 0 ? extent.columns : 0, extent.channels});
      settle(x, p.input);
      centre(x, shared.first, s);
      settle(grad, p.output.primary);
      primary.put(threadIdx.x, x); // the window needs its registers
      __syncthreads();
      if (site.owned)
        ring.convolve(grad, shared.taps, int(site.row + t.pad_rows) & t.strided, 1 + t.strided);
      primary.get(threadIdx.x, x);
      if (site.owned) {
        through_activation(grad, x, shared.first, s, p.first_activation);
        clear_beyond(grad, extent.columns);
        gradients.add(grad, x, shared.first, s);
        through_scale(grad, shared.first, s);
        const Address at = s.at(p.pending, site);
        if (filter > 0)
          add(grad, p.pending.as_float32(), at, extent);
        store(grad, p.pending, at, extent);
      }
      primary.get(threadIdx.x, x);
      finish(x, shared.first, s, p.first_activation);
      clear_beyond(x, extent.columns);
      primary.put(threadIdx.x, x);
      __syncthreads();
      tap_sums.add(ring, primary, top);
      __syncthreads();
    }
    tap_sums.deposit(p, filter, shared.rest());
    __syncthreads();
  }
  if (p.first.grads.weight)
    deposit(p.first, s, 0, t.step_rows * t.line, shared.rest(), shared.scratch, gradients);
}

} // namespace adderops::ghost
