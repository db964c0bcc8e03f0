// The gather of gather.cuh for groups too small to fill a tile, above all depthwise layers.
//
// Such layers are bound by memory, so lanes follow the result's innermost dimension and the L1 cache serves
// overlapping windows. A thread computes one element of several samples, which share the weights, the bounds
// checks and the index arithmetic. Every coordinate is 64-bit.
#pragma once

#include "gather.cuh"

namespace adderops {

struct DirectParams {
  Gather gather;
  // A thread's index, innermost first, ends with its samples. `lanes` channels lie side by side.
  Divisor lanes, width, height, lane_sets;
  Divisor group_channels;
};

constexpr int kDirectThreads = 256;

template <Pass P, int Samples>
__global__ void __launch_bounds__(kDirectThreads, 2)
    adder_direct(const DirectParams params, int64_t first_block) {
  constexpr bool kForward = P == Pass::kForward;
  const Gather &g = params.gather;
  int64_t index = (first_block + blockIdx.x) * kDirectThreads + threadIdx.x;
  const int64_t lane = params.lanes.peel(index), w = params.width.peel(index), h = params.height.peel(index);
  const int64_t channel = params.lane_sets.peel(index) * params.lanes.value + lane, sample = index * Samples;
  if (sample >= g.batch || channel >= g.groups * g.result_channels)
    return;
  const int samples = int(lesser<int64_t>(Samples, g.batch - sample));
  int64_t group = channel, row_position = h, column_position = w;
  const int64_t group_channel = params.group_channels.peel(group);
  const Walk row = g.rows.walk<P>(g.rows.peel_phase<P>(row_position));
  const Walk column = g.columns.walk<P>(g.columns.peel_phase<P>(column_position));
  const int64_t top = row.source_origin + row_position * row.source_step;
  const int64_t left = column.source_origin + column_position * column.source_step;
  const Format source_format{format_of<kForward>(g.source).dtype, false};
  const Format result_format{g.result.format.dtype, false};

  float x[Samples] = {}, sums[Samples] = {}, totals[Samples] = {};
  if (!kForward)
    load_run(x, g.input.at(sample, channel, h, w), g.input.sample, samples, result_format);

  Address window = g.source.at(sample, group * g.source_channels, top, left);
  Address filter = g.weight_at(group, group_channel, row, column);
  int terms = 0;
#pragma unroll 1
  for (int64_t k = g.source_channels; k > 0; --k, window += g.source.channel, filter += g.weight.channel) {
    Address window_row = window, filter_row = filter;
    uint64_t source_row = top;
#pragma unroll 1
    for (int i = int(row.taps); i > 0; --i) {
      // A row of padding has no columns inside.
      const uint64_t width = source_row < uint64_t(g.rows.source_size) ? g.columns.source_size : 0;
      Address source = window_row, weight = filter_row;
      uint64_t source_column = left;
#pragma unroll 1
      for (int j = int(column.taps); j > 0; --j) {
        const float tap = read<float>(weight);
        float values[Samples];
        load_run(values, source, g.source.sample, samples, source_format, source_column < width);
#pragma unroll
        for (int n = 0; n < Samples; ++n)
          sums[n] += kForward ? fabsf(values[n] - tap) : values[n] * slope(tap - x[n], g.knee);
        if (++terms == kSegmentTerms) {
          terms = 0;
#pragma unroll
          for (int n = 0; n < Samples; ++n)
            totals[n] += sums[n], sums[n] = 0;
        }
        source_column += column.source_tap_step;
        source += column.source_tap_step * g.source.column, weight += column.tap_step * g.weight.column;
      }
      source_row += row.source_tap_step;
      window_row += row.source_tap_step * g.source.row, filter_row += row.tap_step * g.weight.row;
    }
  }

  const float bias = kForward && g.bias ? __ldg(g.bias + channel) : 0;
#pragma unroll
  for (int n = 0; n < Samples; ++n)
    totals[n] = kForward ? bias - (totals[n] + sums[n]) : totals[n] + sums[n];
  const Address at = g.result.at(sample, channel, h, w);
  if constexpr (kForward)
    g.epilogue.apply<0>(totals, channel, at - g.result.data, g.result.sample, samples, result_format);
  store_run(totals, at, g.result.sample, samples, result_format);
}

template <Pass P, int Samples> void launch_direct(Launcher &launcher, const Gather &g) {
  const int64_t channels = g.groups * g.result_channels, height = g.rows.result_size,
                width = g.columns.result_size;
  // Channels-last: up to a warp of channels, so that a block also spans neighbouring pixels.
  const bool channels_last = g.result.channel == (g.result.format.is_16_bit() ? 2 : 4);
  const int64_t lanes = channels_last ? lesser<int64_t>(channels, kWarp) : 1,
                lane_sets = ceil_div(channels, lanes);
  const int64_t threads = lanes * width * height * lane_sets * ceil_div(g.batch, Samples);
  launcher.launch(adder_direct<P, Samples>, {ceil_div(threads, kDirectThreads), kDirectThreads},
                  DirectParams{g, lanes, width, height, lane_sets, g.result_channels});
}

} // namespace adderops
