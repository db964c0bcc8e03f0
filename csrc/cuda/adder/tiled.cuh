// The gather of gather.cuh as a register-tiled implicit matrix product: pixels × result channels, summed over
// source channels and taps. A term takes two instructions:
//
//   forward          d = x - w;  sum += abs(d)                abs is an operand modifier
//   input gradient   s = sat(w/2 - (x/2 - 1/2));  sum += g·s  and Σ g·clamp(w - x, -1, 1) = 2·sum - Σ g
//
// The saturating form rounds to a fixed step, so a block takes it only where its operands allow. Otherwise,
// and for the sign gradient, it sums g·slope(w - x) as written.
//
// A stage is 8 source channels under one tap. While it is computed from one shared buffer, the next travels
// through registers to the other, with one barrier a stage. Taps advance first, so the L1 cache serves
// overlapping windows and the neighbouring taps of the weights. After each segment of stages, the sums move
// from registers to totals in shared memory, where the threads that write the result find them.
#pragma once

#include "loader.cuh"

namespace adderops {

using Registers = float[kThreadTile][kThreadTile]; // pixels × channels

// One thread's part in the arithmetic.
template <class T> struct Lanes {
  const unsigned pixel, channel;

  // Calls term(i, j, source value, weight) for the stage's first `depth` source channels, rounded up to Step.
  template <int Step, class Term>
  ADDEROPS_INLINE void for_terms(const typename T::Stage &stage, int depth, Term term) const {
    struct alignas(4 * Step) Values {
      float at[Step];
    };
    const float *source = &stage.source[0][pixel].x, *weights = &stage.weights[4 * channel];
#pragma unroll 1
    for (int done = 0; done < depth; done += Step, weights += Step * T::kWeightPitch) {
      Values values[kThreadTile];
#pragma unroll
      for (int i = 0; i < kThreadTile; ++i)
        values[i] = *reinterpret_cast<const Values *>(source + 4 * i * T::kPixelLanes);
      source += (done + Step) % 4 ? Step : 4 * T::kPixels - 4 + Step;
#pragma unroll
      for (int k = 0; k < Step; ++k) {
        float taps[kThreadTile];
#pragma unroll
        for (int j = 0; j < kThreadTile; j += 4)
          unpack(*reinterpret_cast<const float4 *>(weights + k * T::kWeightPitch + j * T::kChannelLanes),
                 taps + j);
#pragma unroll
        for (int i = 0; i < kThreadTile; ++i)
#pragma unroll
          for (int j = 0; j < kThreadTile; ++j)
            term(i, j, values[i].at[k], taps[j]);
      }
    }
  }

  // Replaces each of the thread's totals with update(i, j, total).
  template <class Update>
  ADDEROPS_INLINE void update_totals(typename T::Shared &shared, Update update) const {
#pragma unroll
    for (int i = 0; i < kThreadTile; ++i)
#pragma unroll
      for (int j = 0; j < kThreadTile; j += 4) {
        float4 &quad = shared.totals[channel + j / 4 * T::kChannelLanes][pixel + i * T::kPixelLanes];
        const float4 old = quad;
        quad = {update(i, j, old.x), update(i, j + 1, old.y), update(i, j + 2, old.z),
                update(i, j + 3, old.w)};
      }
  }
};

// Copies the tile's x into `totals`, and returns whether the saturating form is accurate enough for it. That
// form errs by about 2e-6 times the norm of g however small w - x is, and by half a step of x. It also
// swallows NaN.
template <class T>
ADDEROPS_INLINE bool stage_input(const Place<Pass::kInputGrad, T> &place, typename T::Shared &shared,
                                 int thread) {
  constexpr float kLargestInput = 128, kTypicalDifference = 0.25f;
  constexpr int kRun = lesser(T::kChannels, kLongestRun); // loads in flight
  const Gather &g = place.g;
  // Each thread samples one term: its first pixel and channel, against a filter of its own.
  const unsigned filter = thread % unsigned(g.source_channels);
  const float weight = read<float>(g.weight_at(place.group, place.first_channel, place.row, place.column) +
                                   filter * g.weight.channel);
  bool outside = false, sampled = false, typical = false;
#pragma unroll 1
  for (int pixel = thread; pixel < T::kPixels; pixel += T::kSliceThreads) {
    Address start;
    const bool exists = place.locate(g.input, pixel, start);
#pragma unroll 1
    for (int channel = 0; channel < T::kChannels; channel += kRun) {
      float x[kRun];
      load_run(x, start + channel * g.input.channel, unsigned(g.input.channel), place.channels - channel,
               g.input.format, exists);
#pragma unroll
      for (int j = 0; j < kRun; ++j)
        outside |= !(fabsf(x[j]) <= kLargestInput);
#pragma unroll
      for (int j = 0; j < kRun; j += 4)
        shared.totals[(channel + j) / 4][pixel] = pack(x + j);
      if (pixel == thread && channel == 0)
        sampled = exists, typical = exists && fabsf(weight - x[0]) >= kTypicalDifference;
    }
  }
  const int too_large = __syncthreads_count(outside);
  const int samples = __syncthreads_count(sampled), typical_samples = __syncthreads_count(typical);
  return g.knee == 1 && !too_large && 4 * typical_samples > samples;
}

template <Pass P, class T>
ADDEROPS_INLINE void write_result(const Place<P, T> &place, const typename T::Shared *shared, int slice,
                                  int thread, uint64_t part_bytes) {
  constexpr int kRun = 8; // a whole sector, if channels are last
  const Gather &g = place.g;
  const int64_t first_bias = place.group * g.result_channels + place.first_channel;
#pragma unroll 1
  for (int pixel = thread; pixel < T::kPixels; pixel += T::kSliceThreads) {
    Address start;
    if (!place.locate(g.result, pixel, start))
      continue;
#pragma unroll 1
    for (int channel = slice * kRun; channel < place.channels; channel += T::kSlices * kRun) {
      float values[kRun] = {};
      if (P == Pass::kForward && g.bias)
        load_run(values, Address(g.bias + first_bias + channel), 4u, place.channels - channel, Format{});
#pragma unroll
      for (int from = 0; from < T::kSlices; ++from) {
        float totals[kRun];
#pragma unroll
        for (int j = 0; j < kRun; j += 4)
          unpack(shared[from].totals[unsigned(channel + j) / 4][pixel], totals + j);
#pragma unroll
        for (int j = 0; j < kRun; ++j)
          values[j] += P == Pass::kForward ? -totals[j] : totals[j];
      }
      const Address at = start + place.split * part_bytes + channel * g.result.channel;
      const int count = place.channels - channel;
      if constexpr (P == Pass::kForward)
        g.epilogue.apply<1>(values, first_bias + channel, at - g.result.data, g.result.channel, count,
                            g.result.format);
      store_run(values, at, g.result.channel, count, g.result.format);
    }
  }
}

// Threads that share a multiprocessor's 65,536 registers: 168 each, or 255 where x or the staged pixels need
// more.
template <Pass P, class T>
constexpr int kResidentThreads = P == Pass::kForward && T::kMovedPixels <= 2 ? 384 : 256;

template <Pass P, class T>
__global__ void __launch_bounds__(T::kThreads, kResidentThreads<P, T> / T::kThreads)
    adder_tiled(const TiledParams params, int64_t first_block) {
  const Place<P, T> place(params, first_block + blockIdx.x);
  const int slice = T::kSlices == 1 ? 0 : threadIdx.x / T::kSliceThreads,
            thread = T::kSlices == 1 ? threadIdx.x : threadIdx.x % T::kSliceThreads;
  auto *const slices = static_cast<typename T::Shared *>(dynamic_shared());
  auto &shared = slices[slice];
  const Lanes<T> lanes{held(T::pixel_lane(thread)), held(T::channel_lane(thread))};

  int stages = int(place.row.taps * place.column.taps * ceil_div(place.sources, kDepth * T::kSlices));
  Loader<P, T> loader(place, slice, thread);
  [[maybe_unused]] Registers x;
  [[maybe_unused]] bool saturate = false;
  if (P == Pass::kForward || stages > 0) { // no tap reaches some phases
    loader.fetch();
    if constexpr (P == Pass::kInputGrad)
      saturate = stage_input(place, shared, thread);
  }
  lanes.update_totals(shared, [&](int i, int j, float input) {
    if constexpr (P == Pass::kInputGrad)
      x[i][j] = fmaf(input, saturate ? 0.5f : 1.f, saturate ? -0.5f : 0.f);
    return 0.f;
  });

#pragma unroll 1
  while (stages > 0) {
    Registers sums = {};
    const int later_stages = held(stages - lesser(stages, kSegmentTerms / kDepth));
#pragma unroll 1
    do {
      auto &stage = shared.stages[stages & 1];
      const int depth = lesser(loader.remaining(), kDepth);
      loader.stash(stage);
      __syncthreads();
      loader.advance();
      if (--stages > 0)
        loader.fetch();
      if constexpr (P == Pass::kForward)
        lanes.template for_terms<4>(
            stage, depth, [&](int i, int j, float input, float w) { sums[i][j] += fabsf(input - w); });
      else if (saturate)
        lanes.template for_terms<4>(stage, depth, [&](int i, int j, float grad, float w) {
          sums[i][j] = fmaf(grad, __saturatef(fmaf(w, 0.5f, -x[i][j])), sums[i][j]);
        });
      else
        lanes.template for_terms<2>(stage, depth, [&](int i, int j, float grad, float w) {
          sums[i][j] = fmaf(grad, slope(w - x[i][j], place.g.knee), sums[i][j]);
        });
    } while (stages > later_stages);

    if constexpr (P == Pass::kInputGrad) {
      if (saturate) {
        loader.publish_sums(shared.source_sums);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kThreadTile; ++i) {
          const float grad_sum = shared.source_sums[lanes.pixel + i * T::kPixelLanes];
#pragma unroll
          for (float &sum : sums[i])
            sum = fmaf(2.f, sum, -grad_sum);
        }
      }
    }
    lanes.update_totals(shared, [&](int i, int j, float total) { return total + sums[i][j]; });
  }
  __syncthreads();
  write_result(place, slices, slice, thread, params.part_bytes);
}

template <class T> int64_t pixel_tiles(const Gather &g) {
  return ceil_div(g.batch * g.rows.positions.value * g.columns.positions.value, T::kPixels);
}

template <class T> int64_t tiles(const Gather &g) {
  return g.groups * g.rows.phases.value * g.columns.phases.value * pixel_tiles<T>(g) *
         ceil_div(g.result_channels, T::kChannels);
}

// Whole stages for every slice.
template <class T> int64_t split_channels(const Gather &g, int64_t splits) {
  constexpr int kStep = kDepth * T::kSlices;
  return ceil_div(g.source_channels, splits * kStep) * kStep;
}

template <Pass P, class T>
void launch_tiled(Launcher &launcher, const Gather &g, int64_t splits, uint64_t part_bytes) {
  launcher.launch(adder_tiled<P, T>,
                  {tiles<T>(g) * splits, T::kThreads, T::kSlices * sizeof(typename T::Shared)},
                  TiledParams{g, ceil_div(g.result_channels, T::kChannels), pixel_tiles<T>(g), g.groups,
                              split_channels<T>(g, splits), part_bytes});
}

} // namespace adderops
