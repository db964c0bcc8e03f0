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

  ADDEROPS_INLINE unsigned pixel_of(int i) const { return pixel + i * T::kPixelLanes; }
  ADDEROPS_INLINE unsigned quad_of(int half) const { return channel + half * T::kChannelLanes; }

  // The first segment finds no totals.
  ADDEROPS_INLINE void add_to_totals(typename T::Shared &shared, Registers &sums, bool first) const {
    const auto each = [&](auto body) {
      unrolled<kThreadTile>([&](int i) {
        unrolled<2>([&](int half) { body(shared.total(quad_of(half), pixel_of(i)), sums[i] + 4 * half); });
      });
    };
    if (!first)
      each([](float4 total, float *sum) {
        sum[0] += total.x, sum[1] += total.y, sum[2] += total.z, sum[3] += total.w;
      });
    each([](float4 &total, float *sum) { total = pack(sum); });
  }
};

// Loads the thread's x, and returns whether the saturating form is accurate enough for the whole tile. That
// form errs by about 2e-6 times the norm of g however small w - x is, and by half a step of x. It also
// swallows NaN.
template <class T>
ADDEROPS_INLINE bool load_input(Registers &x, const Place<Pass::kInputGrad, T> &place,
                                const typename T::Shared &shared, const Lanes<T> &lanes, int thread) {
  constexpr float kLargestInput = 128, kTypicalDifference = 0.25f;
  const Gather &g = place.g;
  // Each thread samples one term: one of its pixels in its first channel, against a filter of its own.
  const int first_channel = 4 * lanes.quad_of(0), sampled_pixel = thread / 2 % kThreadTile;
  const bool sampled = first_channel < place.channels && shared.offsets[lanes.pixel_of(sampled_pixel)] >= 0;
  const Address filter =
      g.weight_at(place.group, place.first_channel + first_channel, place.row, place.column) +
      thread % unsigned(g.source_channels) * g.weight.channel;
  const float weight = read<float>(zeros_unless(sampled, filter));

  const bool halved = g.input.format.dtype != g.result.format.dtype; // a split's result is float32
  float quads[2][kThreadTile][4];
  unrolled<2>([&](int half) {
    const int channel = 4 * lanes.quad_of(half), count = place.channels - channel;
    Address starts[kThreadTile];
    bool present[kThreadTile];
    unrolled<kThreadTile>([&](int i) {
      const int64_t offset = shared.offsets[lanes.pixel_of(i)];
      starts[i] = g.input.data + (offset >> halved) + channel * g.input.channel;
      present[i] = offset >= 0 && count > 0;
    });
    fetch_runs(quads[half], starts, present, unsigned(g.input.channel), count > 0 ? count : 4,
               g.input.format);
  });
  unrolled<2>([&](int half) { widen(quads[half], g.input.format); });
  bool outside = false, typical = false;
  unrolled<kThreadTile>([&](int i) {
    unrolled<kThreadTile>([&](int j) {
      x[i][j] = quads[j / 4][i][j % 4];
      outside |= !(fabsf(x[i][j]) <= kLargestInput);
    });
    typical |= i == sampled_pixel && fabsf(weight - x[i][0]) >= kTypicalDifference;
  });
  const int too_large = __syncthreads_count(outside);
  const int samples = __syncthreads_count(sampled), typical_samples = __syncthreads_count(sampled && typical);
  return g.knee == 1 && !too_large && 4 * typical_samples > samples;
}

template <Pass P, class T>
ADDEROPS_INLINE void write_result(const Place<P, T> &place, typename T::Shared *shared, int slice, int thread,
                                  uint64_t part_bytes) {
  const Gather &g = place.g;
  const int64_t first_channel = place.group * g.result_channels + place.first_channel;
  const Address result = g.result.data + place.split * part_bytes;
  const auto load_bias = [&](auto &bias, int channel, int count) {
    if (P == Pass::kForward && g.bias)
      load_run(bias, Address(g.bias + first_channel + channel), 4u, count, Format{});
  };
  // `values` starts as the bias.
  const auto write_run = [&](auto &values, int pixel, int channel, int count, Format format) {
    const int64_t offset = shared[0].offsets[pixel];
    unrolled<T::kSlices>([&](int from) {
      unrolled<sizeof(values) / sizeof(float) / 4>([&](int quad) {
        float totals[4];
        unpack(shared[from].total(channel / 4 + quad, pixel), totals);
        unrolled<4>([&](int j) { values[4 * quad + j] += P == Pass::kForward ? -totals[j] : totals[j]; });
      });
    });
    if (offset < 0)
      return;
    const uint64_t at = offset + channel * g.result.channel;
    if constexpr (P == Pass::kForward)
      g.epilogue.apply<1>(values, first_channel + channel, at, g.result.channel, count, format);
    store_run(values, result + at, g.result.channel, count, format);
  };

  if (g.result.format.quads && place.channels % 4 == 0) { // a warp writes whole lines of a few pixels
    const int channel = threadIdx.x % T::kQuads * 4;
    if (channel >= place.channels)
      return;
    float bias[4] = {};
    load_bias(bias, channel, 4);
#pragma unroll 4
    for (int i = 0; i < T::kPixels; i += T::kThreads / T::kQuads) {
      float values[4] = {bias[0], bias[1], bias[2], bias[3]};
      write_run(values, i + threadIdx.x / T::kQuads, channel, 4, {ADDEROPS_FLOAT32, true});
    }
    return;
  }
  constexpr int kRun = 8;
#pragma unroll 1
  for (int pixel = thread; pixel < T::kPixels; pixel += T::kSliceThreads)
#pragma unroll 1
    for (int channel = slice * kRun; channel < place.channels; channel += T::kSlices * kRun) {
      float values[kRun] = {};
      load_bias(values, channel, place.channels - channel);
      write_run(values, pixel, channel, place.channels - channel, {g.result.format.dtype, false});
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
  const bool reached = P == Pass::kForward || stages > 0; // no tap reaches some phases
  if (reached)
    loader.fetch();
  unrolled<T::kMovedPixels>([&](int i) {
    shared.offsets[thread + i * T::kSliceThreads] = place.offset(thread + i * T::kSliceThreads);
  });
  if constexpr (P == Pass::kInputGrad) {
    if (reached) {
      __syncthreads();
      saturate = load_input(x, place, shared, lanes, thread);
      const float scale = saturate ? 0.5f : 1.f, shift = saturate ? -0.5f : 0.f;
      unrolled<kThreadTile * kThreadTile>(
          [&](int i) { x[i / 8][i % 8] = fmaf(x[i / 8][i % 8], scale, shift); });
    } else {
      Registers zeros = {};
      lanes.add_to_totals(shared, zeros, true);
    }
  }

#pragma unroll 1
  for (bool first = true; stages > 0; first = false) {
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
          const float grad_sum = shared.source_sums[lanes.pixel_of(i)];
#pragma unroll
          for (float &sum : sums[i])
            sum = fmaf(2.f, sum, -grad_sum);
        }
      }
    }
    lanes.add_to_totals(shared, sums, first);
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
