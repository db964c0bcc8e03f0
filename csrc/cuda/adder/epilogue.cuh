// What a fused layer does to the adder output y on its way out: activation(y * scale + shift + residual).
#pragma once

#include "../activation.cuh"
#include "../view.cuh"

namespace adderops {

struct Epilogue {
  const float *scale = nullptr, *shift = nullptr; // null unless the layer is fused
  Address residual = 0;                           // laid out as the result, or 0
  int activation = ADDEROPS_IDENTITY;

  // Finishes a run that lies `offset` bytes into the result. Its channel advances by `ChannelStep`.
  template <int ChannelStep, int N>
  ADDEROPS_INLINE void apply(float (&values)[N], int64_t channel, uint64_t offset, uint64_t stride, int count,
                             Format format) const {
    if (!scale)
      return;
    unrolled<N>([&](int i) {
      const int64_t c = channel + ChannelStep * lesser(i, count - 1);
      values[i] = fmaf(values[i], __ldg(scale + c), __ldg(shift + c));
    });
    if (residual) {
      float added[N];
      load_run(added, residual + offset, stride, count,
               Format{format.dtype, format.quads && residual % 16 == 0});
      unrolled<N>([&](int i) { values[i] += added[i]; });
    }
    activate(values, activation);
  }
};

} // namespace adderops
