// The sign weight gradient, Σ g·sign(x - w) over the output's pixels. The full one is a convolution's.
//
// A block owns Edge filters × Edge input channels of one tap. Every thread holds those weights and takes its
// share of the pixels, and the block then adds up its threads' sums.
#include "../divisor.cuh"
#include "../reduce.cuh"
#include "../view.cuh"
#include "terms.cuh"

namespace adderops {
namespace {

constexpr int kMaxThreads = 256;

struct Params {
  adderops_conv conv;
  View input, weight, grad;
  Address result;
  int64_t filters;                                            // in each group
  Divisor width, height;                                      // of the output
  Divisor tap_columns, tap_rows, channel_tiles, filter_tiles; // a block's index, which ends with its group
};

template <int Edge>
__global__ void __launch_bounds__(kMaxThreads) adder_sign_weight_grad(const Params p, int64_t first_block) {
  const adderops_conv &conv = p.conv;
  int64_t group = first_block + blockIdx.x;
  const int64_t tap_column = p.tap_columns.peel(group), tap_row = p.tap_rows.peel(group);
  const int64_t channel = p.channel_tiles.peel(group) * Edge, filter = p.filter_tiles.peel(group) * Edge;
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
  for (int64_t pixel = threadIdx.x; pixel < pixels;) {
    float sums[Edge * Edge] = {};
#pragma unroll 1
    for (int term = 0; term < kSegmentTerms && pixel < pixels; ++term, pixel += blockDim.x) {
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

  const float total = block_sums<kMaxThreads>(totals);
  const int i = threadIdx.x / Edge, j = threadIdx.x % Edge;
  if (i < filters && j < channels)
    write(p.result + (corner - p.weight.data) + i * p.weight.sample + j * p.weight.channel, total);
}

template <int Edge>
void launch_sign_weight_grad(Launcher &launcher, const adderops_conv &conv,
                             const adderops_conv_tensors &tensors) {
  const int64_t *sizes = conv.weight.sizes, filters = sizes[0] / conv.groups;
  const int64_t channel_tiles = ceil_div(sizes[1], Edge), filter_tiles = ceil_div(filters, Edge);
  // Enough pixels for each thread to outweigh the sum across threads.
  const int64_t pixels = conv.output.sizes[0] * conv.output.sizes[2] * conv.output.sizes[3];
  const int threads = int(lesser<int64_t>(kMaxThreads, ceil_div(pixels, 8 * kWarp) * kWarp));
  launcher.launch(adder_sign_weight_grad<Edge>,
                  {conv.groups * filter_tiles * channel_tiles * sizes[2] * sizes[3], threads},
                  Params{conv, View(tensors.input, conv.input, conv.dtype, conv.groups),
                         View(tensors.weight, conv.weight, ADDEROPS_FLOAT32, 1),
                         View(tensors.operand, conv.output, ADDEROPS_FLOAT32, conv.groups),
                         Address(tensors.result), filters, conv.output.sizes[3], conv.output.sizes[2],
                         sizes[3], sizes[2], channel_tiles, filter_tiles});
}

} // namespace
} // namespace adderops

const char *adderops_adder_conv_weight_grad(const adderops_conv *conv, const adderops_conv_tensors *tensors,
                                            const adderops_runtime *runtime) {
  using namespace adderops;
  if (conv->dtype == ADDEROPS_FLOAT64)
    return kNoFloat64;
  if (!conv->sign)
    return "the CUDA kernels compute only the sign form of the weight gradient";
  Launcher launcher(*runtime);
  const bool depthwise = conv->weight.sizes[0] / conv->groups * conv->weight.sizes[1] < 4;
  (depthwise ? launch_sign_weight_grad<1> : launch_sign_weight_grad<4>)(launcher, *conv, *tensors);
  return launcher.error();
}
