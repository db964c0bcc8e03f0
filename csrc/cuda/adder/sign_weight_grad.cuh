// The sign weight gradient, Σ g·sign(x - w) over the output's pixels. The full one is a convolution's.
//
// A block owns Edge filters × Edge input channels of one tap. Every thread holds those weights and takes its
// share of the pixels, and the block then adds up its threads' sums. Where weights are few, several blocks
// share their pixels.
#pragma once

#include "../reduce.cuh"
#include "parts.cuh"

namespace adderops {

constexpr int kSignThreads = 256;

struct SignParams {
  adderops_conv conv;
  View input, weight, grad;
  Address result;
  int64_t filters;       // in each group
  Divisor width, height; // of the output
  Divisor tap_columns, tap_rows, channel_tiles, filter_tiles,
      groups; // a block's index, which ends with its split
  int64_t splits;
};

template <int Edge>
__global__ void __launch_bounds__(kSignThreads)
    adder_sign_weight_grad(const SignParams p, int64_t first_block) {
  const adderops_conv &conv = p.conv;
  int64_t split = first_block + blockIdx.x;
  const int64_t tap_column = p.tap_columns.peel(split), tap_row = p.tap_rows.peel(split);
  const int64_t channel = p.channel_tiles.peel(split) * Edge, filter = p.filter_tiles.peel(split) * Edge;
  const int64_t group = p.groups.peel(split);
  const int channels = int(lesser<int64_t>(Edge, conv.weight.sizes[1] - channel));
  const int filters = int(lesser<int64_t>(Edge, p.filters - filter));
  const int64_t first_input = group * conv.weight.sizes[1] + channel,
                first_filter = group * p.filters + filter;
  const Address corner = p.weight.at(first_filter, channel, tap_row, tap_column);

  float weights[Edge][Edge], totals[Edge * Edge] = {};
#pragma unroll
  for (int i = 0; i < Edge; ++i)
    load_run(weights[i], corner + i * p.weight.sample, p.weight.channel, channels, Format{}, i < filters);

  const int64_t pixels = conv.output.sizes[0] * p.height.value * p.width.value;
  for (int64_t pixel = split * blockDim.x + threadIdx.x; pixel < pixels;) {
    float sums[Edge * Edge] = {};
#pragma unroll 1
    for (int term = 0; term < kSegmentTerms && pixel < pixels; ++term, pixel += p.splits * blockDim.x) {
      int64_t sample = pixel;
      const int64_t w = p.width.peel(sample), h = p.height.peel(sample);
      const uint64_t row = h * conv.stride[0] + tap_row * conv.dilation[0] - conv.padding[0];
      const uint64_t column = w * conv.stride[1] + tap_column * conv.dilation[1] - conv.padding[1];
      const bool inside = row < uint64_t(conv.input.sizes[2]) && column < uint64_t(conv.input.sizes[3]);
      float x[Edge], g[Edge];
      load_run(g, p.grad.at(sample, first_filter, h, w), p.grad.channel, filters,
               Format{ADDEROPS_FLOAT32, p.grad.format.quads});
      load_run(x, p.input.at(sample, first_input, row, column), p.input.channel, channels, p.input.format,
               inside);
#pragma unroll
      for (int i = 0; i < Edge * Edge; ++i)
        sums[i] = fmaf(g[i / Edge], slope(x[i % Edge] - weights[i / Edge][i % Edge], 0), sums[i]);
    }
#pragma unroll
    for (int i = 0; i < Edge * Edge; ++i)
      totals[i] += sums[i];
  }

  const float total = block_sums<kSignThreads>(totals);
  const int i = threadIdx.x / Edge, j = threadIdx.x % Edge;
  const Address part = p.result + split * elements(conv.weight) * sizeof(float);
  if (i < filters && j < channels)
    write(part + (corner - p.weight.data) + i * p.weight.sample + j * p.weight.channel, total);
}

struct SignPlan {
  SignPlan(const adderops_conv &conv, int64_t multiprocessors) {
    // Pixels for each thread that outweigh the sum across threads, and twice as many a second launch.
    constexpr int64_t kRun = 8;
    // On each multiprocessor, to hide the loads that every pixel waits for.
    constexpr int64_t kResident = 3 * kSignThreads;
    const int64_t *sizes = conv.weight.sizes, pixels = elements(conv.output) / sizes[0];
    filters = sizes[0] / conv.groups;
    edge = filters * sizes[1] < 4 ? 1 : 4;
    channel_tiles = ceil_div(sizes[1], edge), filter_tiles = ceil_div(filters, edge);
    tiles = conv.groups * filter_tiles * channel_tiles * sizes[2] * sizes[3];
    threads = int(lesser<int64_t>(kSignThreads, ceil_div(pixels, kRun * kWarp) * kWarp));
    const int64_t fitting = multiprocessors * kResident / (tiles * threads);
    splits = std::clamp<int64_t>(lesser(fitting, pixels / (2 * kRun * threads)), 1, kMaxSplits);
  }

  int64_t filters, channel_tiles, filter_tiles, tiles, splits;
  int edge, threads;
};

static inline void sign_weight_grad(Launcher &launcher, const adderops_conv &conv,
                                    const adderops_cuda_conv_tensors &all) {
  const SignPlan plan(conv, launcher.multiprocessors());
  const adderops_conv_tensors &tensors = all.conv;
  launcher.launch(plan.edge == 1 ? adder_sign_weight_grad<1> : adder_sign_weight_grad<4>,
                  {plan.tiles * plan.splits, plan.threads},
                  SignParams{conv, View(tensors.input, conv.input, conv.dtype, conv.groups),
                             View(tensors.weight, conv.weight, ADDEROPS_FLOAT32, 1),
                             View(tensors.operand, conv.output, ADDEROPS_FLOAT32, conv.groups),
                             Address(plan.splits > 1 ? all.workspace : tensors.result), plan.filters,
                             conv.output.sizes[3], conv.output.sizes[2], conv.weight.sizes[3],
                             conv.weight.sizes[2], plan.channel_tiles, plan.filter_tiles, conv.groups,
                             plan.splits});
  if (plan.splits > 1)
    add_parts(launcher, {all.workspace, plan.splits, conv.weight,
                         View(tensors.result, conv.weight, ADDEROPS_FLOAT32, 1)});
}

} // namespace adderops
