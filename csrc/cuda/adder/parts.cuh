// A reduction with too few results to fill the card is split among blocks. Each split writes a float32 part,
// laid out as the result, and a second launch adds the parts in order.
#pragma once

#include "../divisor.cuh"
#include "epilogue.cuh"
#include "terms.cuh"

namespace adderops {

constexpr int64_t kMaxSplits = kSegmentTerms;

__host__ __device__ constexpr int64_t elements(const adderops_layout &layout) {
  return layout.sizes[0] * layout.sizes[1] * layout.sizes[2] * layout.sizes[3];
}

constexpr int64_t parts_bytes(int64_t splits, const adderops_layout &result) {
  return splits > 1 ? splits * elements(result) * int64_t{sizeof(float)} : 0;
}

struct Parts {
  Parts(const void *workspace, int64_t count, const adderops_layout &layout, const View &view,
        const float *channel_bias = nullptr, const Epilogue &fused = {})
      : data(static_cast<const float *>(workspace)), splits(int(count)), size(elements(layout)),
        result(view.data), dtype(view.format.dtype), channel_stride(std::max<int64_t>(layout.strides[1], 1)),
        channels(layout.sizes[1]), bias(channel_bias), epilogue(fused) {}

  const float *data;
  int splits;
  int64_t size;
  Address result;
  int dtype;
  Divisor channel_stride, channels;
  const float *bias;
  Epilogue epilogue;
};

constexpr int kPartsThreads = 256;

static __global__ void __launch_bounds__(kPartsThreads) adder_add_parts(const Parts p, int64_t first_block) {
  const int64_t index = (first_block + blockIdx.x) * kPartsThreads + threadIdx.x;
  if (index >= p.size)
    return;
  float sum[1] = {};
#pragma unroll 8
  for (int split = 0; split < p.splits; ++split)
    sum[0] += __ldg(p.data + split * p.size + index);
  int64_t plane = p.channel_stride.quotient(index);
  const int64_t channel = p.channels.peel(plane);
  if (p.bias)
    sum[0] += __ldg(p.bias + channel);
  const Format format{p.dtype, false};
  const uint64_t offset = index * (format.is_16_bit() ? 2 : 4);
  p.epilogue.apply<0>(sum, channel, offset, 0, 1, format);
  store_run(sum, p.result + offset, 0, 1, format);
}

static inline void add_parts(Launcher &launcher, const Parts &parts) {
  launcher.launch(adder_add_parts, {ceil_div(parts.size, kPartsThreads), kPartsThreads}, parts);
}

} // namespace adderops
