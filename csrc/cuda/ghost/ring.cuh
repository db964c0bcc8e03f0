// The depthwise window, over a ring of rows in shared memory.
//
// Each step adds its rows to the ring and then computes as many, half a window further up. So a row is staged
// once, and the zeros around it make bounds checks needless.
#pragma once

#include "sweep.cuh"

namespace adderops::ghost {

// Patches as four planes, one for each column, so that neighbouring threads touch neighbouring banks.
struct Slots {
  float4 *data;
  int count;

  ADDEROPS_INLINE void put(int slot, const Patch &patch) const {
    unrolled<kEdge>([&](int j) { data[j * count + slot] = pack(patch + j * kEdge); });
  }
  ADDEROPS_INLINE void get(int slot, int column, float *channels) const {
    unpack(data[column * count + slot], channels);
  }
  ADDEROPS_INLINE void get(int slot, float *patch) const {
    unrolled<kEdge>([&](int j) { get(slot, j, patch + j * kEdge); });
  }
};

// One filter of each of a block's channels, centred among the columns.
struct Taps {
  alignas(16) float at[kMaxTaps][kMaxTaps][kMaxChannels];
};

class Ring {
public:
  // Needs a barrier on each side.
  ADDEROPS_INLINE Ring(const Sweep &sweep, float4 *memory)
      : s_(sweep), t_(sweep.t), slots_{memory, t_.ring_slots()} {
#pragma unroll 1
    for (int i = threadIdx.x; i < kEdge * slots_.count; i += blockDim.x)
      memory[i] = {};
  }

  // Needs a barrier on each side.
  ADDEROPS_INLINE void push(const Patch &patch) {
    if (s_.active())
      slots_.put(slot(s_.row, s_.patch), patch);
    oldest_ = wrapped(oldest_ + t_.step_rows);
  }

  // Calls tap(k, window) for each tap column k of one row, which counts from the oldest. Element i of the
  // window is what that tap pairs with element i of the patch.
  template <class Tap> ADDEROPS_INLINE void for_taps(int row, int patch, Tap tap) const {
    constexpr int kMiddle = kMaxTaps / 2;
    const int own = slot(row, patch);
    float columns[(kEdge + 2 * kMiddle) * kEdge], *const middle = columns + kMiddle * kEdge;
    slots_.get(own, middle);
    tap(kMiddle, middle);
#pragma unroll
    for (int d = 1; d <= kMiddle; ++d) {
      if (d > t_.pad_columns)
        break;
      slots_.get(own - t_.quads, kEdge - d, middle - d * kEdge);
      tap(kMiddle - d, middle - d * kEdge);
      slots_.get(own + t_.quads, d - 1, middle + (kEdge - 1 + d) * kEdge);
      tap(kMiddle + d, middle + d * kEdge);
    }
  }

  // Adds the thread's windows to `sums`, taking tap rows `first`, `first + step`, ...
  ADDEROPS_INLINE void convolve(Patch &sums, const Taps &taps, int first = 0, int step = 1) const {
#pragma unroll 1
    for (int i = first; i <= 2 * t_.pad_rows; i += step)
      for_taps(s_.row + i, s_.patch, [&](int k, const float *window) {
        float weights[kEdge];
        unpack(reinterpret_cast<const float4 *>(taps.at[i][k])[s_.quad], weights);
        unrolled<kPatch>([&](int j) { sums[j] = fmaf(window[j], weights[j % kEdge], sums[j]); });
      });
  }

private:
  ADDEROPS_INLINE int wrapped(int row) const { return row < t_.ring_rows ? row : row - t_.ring_rows; }
  ADDEROPS_INLINE int slot(int row, int patch) const {
    return wrapped(oldest_ + row) * t_.pitch + (patch + 1) * t_.quads + s_.quad;
  }

  const Sweep &s_;
  const Tiling &t_;
  const Slots slots_;
  int oldest_ = 0;
};

} // namespace adderops::ghost
