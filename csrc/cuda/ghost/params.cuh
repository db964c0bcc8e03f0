// What every kernel with a window is given, and its shared memory.
#pragma once

#include "norm.cuh"
#include "ring.cuh"

namespace adderops::ghost {

struct Halves {
  Maps primary, cheap;
};

struct Problem {
  Maps input;
  Halves output, residual; // backward: `output` is its gradient
  const float *weight;
  Norm first, second;
  int64_t cheap_channels;           // that the output has room for
  int activation, first_activation; // without a primary half, the first is the identity
  bool keep;

  // Backward only.
  Maps centred;       // float32: the depthwise convolution's result, less its mean
  Maps pending;       // the input's gradient, but for the first norm's statistics
  float *weight_sums; // as in `WeightSums`

  __host__ __device__ bool has_sums() const { return first.parts || second.parts; }

  // How many of a thread's channels have their result from this filter in the output.
  ADDEROPS_INLINE int uncut(const Sweep &s, int filter) const {
    int count = 0;
    unrolled<kEdge>([&](int c) { count += (s.channel() + c) * second.filters + filter < cheap_channels; });
    return count;
  }
};

struct Params {
  Problem problem;
  Tiling tiling;
};

struct Shared {
  NormTable first, second;
  Pair scratch[kMaxThreads];
  Taps taps;

  // What follows in memory: the ring, and then the block's sums.
  ADDEROPS_INLINE float4 *rest() { return reinterpret_cast<float4 *>(this + 1); }
};

// Calls body(channel, tap row, tap column, index in the weight) for one filter of each of a block's channels,
// spread over its threads. Tap columns are centred, as in `Taps`.
template <class Body>
ADDEROPS_INLINE void for_weights(const Problem &p, const Sweep &s, int filter, bool flipped, Body body) {
  const unsigned columns = 2 * s.t.pad_columns + 1, taps = (2 * s.t.pad_rows + 1) * columns;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < s.channels * taps; i += blockDim.x) {
    const unsigned c = i / taps, tap = i - c * taps, place = flipped ? taps - 1 - tap : tap;
    body(c, place / columns, place % columns + kMaxTaps / 2 - s.t.pad_columns,
         ((s.first_channel + c) * p.second.filters + filter) * taps + tap);
  }
}

ADDEROPS_INLINE void load_taps(Taps &taps, const Problem &p, const Sweep &s, int filter, bool flipped) {
  for_weights(p, s, filter, flipped, [&](int c, int row, int column, int64_t index) {
    taps.at[row][column][c] = __ldg(p.weight + index);
  });
}

} // namespace adderops::ghost
