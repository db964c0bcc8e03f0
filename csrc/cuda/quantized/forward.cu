// Quantized adder convolution: out = act((bias - sum(abs(level(x) - w)) / gain) * scale + shift + residual).
//
// A word holds the levels of four channels, and one instruction sums the distances of two words. A block
// computes 128 pixels by 16, 32 or 64 channels. Each stage is one tap of 16 input channels, which are rounded
// on their way to shared memory while the stage before is computed. Narrow groups take a thread an output.
#include "../activation.cuh"
#include "../divisor.cuh"
#include "../view.cuh"

namespace adderops::quantized {
namespace {

constexpr int kThreads = 128, kPixels = 128;
constexpr int kChannelLanes = 8, kPixelLanes = kThreads / kChannelLanes,
              kThreadPixels = kPixels / kPixelLanes;
constexpr int kStageChannels = 16, kRuns = kPixels * 4 / kThreads;

struct Params {
  View input, residual, output;
  const uint8_t *weight; // (out_channels, kH, kW, depth)
  const float *grid, *bias, *scale, *shift;
  int64_t size[2], stride[2], padding[2], dilation[2];
  int64_t pixels, group_out;
  int kernel[2], group_in, depth, activation;
  bool planar; // the output
  Divisor rows, columns, channels, outputs_of_group, channel_tiles, pixel_tiles;
};

class Levels {
public:
  ADDEROPS_INLINE explicit Levels(const float *grid) {
    gain_ = grid[0], low_ = -grid[1], high_ = grid[2] - grid[1];
    zero_point_ = __float_as_uint(grid[1] + kRound);
  }

  // fmaxf drops NaN.
  ADDEROPS_INLINE unsigned operator()(float x) const {
    return (__float_as_uint(fminf(fmaxf(x * gain_, low_), high_) + kRound) + zero_point_) & 255;
  }

private:
  static constexpr float kRound = 3 << 22; // adding it leaves the nearest integer in the low bits
  float gain_, low_, high_;
  unsigned zero_point_;
};

ADDEROPS_INLINE unsigned add_distances(unsigned sum, unsigned x, unsigned w) {
#ifdef __CUDA_ARCH__
  asm("vabsdiff4.u32.u32.u32.add %0, %1, %2, %0;" : "+r"(sum) : "r"(x), "r"(w));
#else
  for (int i = 0; i < 32; i += 8)
    sum += __builtin_abs(int(x >> i & 255) - int(w >> i & 255));
#endif
  return sum;
}

// Writes `count` neighbouring channels of a pixel. Without a scale, the output is the sums' own bits.
template <int N> class Finisher {
public:
  ADDEROPS_INLINE Finisher(const Params &p, int64_t channel, int count)
      : p_(p), channel_(channel), count_(count) {
    const float step = 1 / p.grid[0];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool scaled = p.scale && i < count;
      scale_[i] = scaled ? -step * p.scale[channel + i] : 0;
      shift_[i] = scaled ? p.bias[channel + i] * p.scale[channel + i] + p.shift[channel + i] : 0;
    }
  }

  ADDEROPS_INLINE void operator()(const unsigned (&sums)[N], int64_t n, int64_t row, int64_t column) const {
    float y[N] = {};
    if (p_.residual.data)
      load_run(y, p_.residual.at(n, channel_, row, column), p_.residual.channel, count_, p_.residual.format);
#pragma unroll
    for (int i = 0; i < N; ++i)
      y[i] = p_.scale ? sums[i] * scale_[i] + shift_[i] + y[i] : __uint_as_float(sums[i]);
    if (p_.scale)
      activate(y, p_.activation);
    store_run(y, p_.output.at(n, channel_, row, column), p_.output.channel, count_, p_.output.format);
  }

private:
  const Params &p_;
  const int64_t channel_;
  const int count_;
  float scale_[N], shift_[N];
};

ADDEROPS_INLINE bool inside(const Params &p, int64_t row, int64_t column) {
  return uint64_t(row) < uint64_t(p.size[0]) && uint64_t(column) < uint64_t(p.size[1]);
}

struct alignas(16) Words {
  unsigned at[4];
};

template <int Channels> // of a thread
__global__ __launch_bounds__(kThreads, 3) void quantized_tiled(const Params p, int64_t first_block) {
  __shared__ Words inputs[2][kPixels], weights[2][Channels * kChannelLanes];
  int64_t group = first_block + blockIdx.x;
  const int64_t first_channel = p.channel_tiles.peel(group) * Channels * kChannelLanes;
  const int64_t first_pixel = p.pixel_tiles.peel(group) * kPixels;
  const int thread = threadIdx.x, word = thread % 4;

  // A warp stages eight pixels at a time, which fills whole sectors in either layout.
  Address corner[kRuns];
  int64_t top[kRuns], left[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    int64_t n = lesser(first_pixel + run * kThreads / 4 + thread / 4, p.pixels - 1);
    left[run] = p.columns.peel(n) * p.stride[1] - p.padding[1];
    top[run] = p.rows.peel(n) * p.stride[0] - p.padding[0];
    corner[run] = p.input.at(n, group * p.group_in + 4 * word, top[run], left[run]);
  }
  // Slot `thread` holds a channel of lane `thread % kChannelLanes`, so that lanes read different banks.
  const bool stages_weights = thread < Channels * kChannelLanes;
  const int64_t filter =
      lesser(first_channel + thread % kChannelLanes * Channels + thread / kChannelLanes, p.group_out - 1);
  const Words *next_weights = reinterpret_cast<const Words *>(
      p.weight + (group * p.group_out + filter) * p.kernel[0] * p.kernel[1] * p.depth);

  const Levels level(p.grid);
  float fetched[kRuns][4];
  Words fetched_weights{};
  int i = 0, j = 0, c = 0, count = 0;
  const auto fetch = [&] {
    const int64_t down = i * p.dilation[0], right = j * p.dilation[1];
    const uint64_t offset = c * p.input.channel + down * p.input.row + right * p.input.column;
    Address starts[kRuns];
    bool present[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      starts[run] = corner[run] + offset, present[run] = inside(p, top[run] + down, left[run] + right);
    count = p.group_in - c - 4 * word;
    fetch_runs(fetched, starts, present, p.input.channel, count, p.input.format);
    if (stages_weights)
      fetched_weights = *next_weights++;
    if ((c += kStageChannels) == p.depth)
      if (c = 0; ++j == p.kernel[1])
        j = 0, ++i;
  };

  // Neighbouring threads store neighbouring elements.
  const int pixel_lane = p.planar ? thread % kPixelLanes : thread / kChannelLanes;
  const int channel_lane = p.planar ? thread / kPixelLanes : thread % kChannelLanes;
  unsigned sums[kThreadPixels][Channels] = {};
  fetch();
  for (int buffer = 0, more = true; more; buffer ^= 1) {
    widen(fetched, p.input.format);
    // Channels past the group's end are level 0, as the weights' padding is.
    const unsigned wanted = count >= 4 ? ~0u : count > 0 ? (1u << 8 * count) - 1 : 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const float *x = fetched[run];
      inputs[buffer][run * kThreads / 4 + thread / 4].at[word] =
          (level(x[0]) | level(x[1]) << 8 | level(x[2]) << 16 | level(x[3]) << 24) & wanted;
    }
    if (stages_weights)
      weights[buffer][thread] = fetched_weights;
    __syncthreads();
    if ((more = i < p.kernel[0]))
      fetch();

    Words w[Channels];
#pragma unroll
    for (int k = 0; k < Channels; ++k)
      w[k] = weights[buffer][k * kChannelLanes + channel_lane];
#pragma unroll
    for (int q = 0; q < kThreadPixels; ++q) {
      const Words x = inputs[buffer][q * kPixelLanes + pixel_lane];
#pragma unroll
      for (int t = 0; t < 4 * Channels; ++t)
        sums[q][t % Channels] =
            add_distances(sums[q][t % Channels], x.at[t / Channels], w[t % Channels].at[t / Channels]);
    }
  }

  const int64_t channel = first_channel + channel_lane * Channels;
  if (channel >= p.group_out)
    return;
  const Finisher<Channels> finish(p, group * p.group_out + channel,
                                  int(lesser<int64_t>(Channels, p.group_out - channel)));
  // Moving the sums up, where unrolling would index them, keeps the code an eighth as long.
#pragma unroll 1
  for (int64_t pixel = first_pixel + pixel_lane; pixel < lesser(first_pixel + kPixels, p.pixels);
       pixel += kPixelLanes) {
    int64_t n = pixel;
    const int64_t column = p.columns.peel(n), row = p.rows.peel(n);
    finish(sums[0], n, row, column);
#pragma unroll
    for (int t = Channels; t < kThreadPixels * Channels; ++t)
      sums[t / Channels - 1][t % Channels] = sums[t / Channels][t % Channels];
  }
}

// Threads follow the output's order in memory.
__global__ __launch_bounds__(kThreads) void quantized_direct(const Params p, int64_t first_block) {
  int64_t n = (first_block + blockIdx.x) * kThreads + threadIdx.x;
  if (n >= p.pixels * p.channels.value)
    return;
  int64_t channel = p.planar ? 0 : p.channels.peel(n);
  const int64_t column = p.columns.peel(n), row = p.rows.peel(n);
  channel = p.planar ? p.channels.peel(n) : channel;
  const Levels level(p.grid);
  const uint8_t *w = p.weight + channel * p.kernel[0] * p.kernel[1] * p.depth;
  const int64_t top = row * p.stride[0] - p.padding[0], left = column * p.stride[1] - p.padding[1];
  Address line = p.input.at(n, p.outputs_of_group.quotient(channel) * p.group_in, top, left);
  unsigned sum[1] = {};
  for (int64_t i = 0, y = top; i < p.kernel[0];
       ++i, y += p.dilation[0], line += p.dilation[0] * p.input.row) {
    Address tap = line;
    for (int64_t j = 0, x = left; j < p.kernel[1];
         ++j, x += p.dilation[1], tap += p.dilation[1] * p.input.column) {
#pragma unroll 1
      for (int c = 0; c < p.group_in; ++c) {
        float value[1];
        load_run(value, tap + c * p.input.channel, 0, 1, p.input.format, inside(p, y, x));
        sum[0] = add_distances(sum[0], level(value[0]), w[c]);
      }
      w += p.depth;
    }
  }
  Finisher<1>(p, channel, 1)(sum, n, row, column);
}

template <int Channels> void launch_tiled(Launcher &launcher, Params p, int64_t groups) {
  p.channel_tiles = ceil_div(p.group_out, Channels * kChannelLanes);
  launcher.launch(quantized_tiled<Channels>, {groups * p.pixel_tiles.value * p.channel_tiles.value, kThreads},
                  p);
}

} // namespace
} // namespace adderops::quantized

// Here the packed weight is channels-last, with each tap's channels padded with zeros to a multiple of 16.
const char *adderops_quantized_forward(const adderops_conv *params, const adderops_quantized_tensors *tensors,
                                       const adderops_runtime *runtime) {
  using namespace adderops;
  using namespace adderops::quantized;
  const adderops_conv &conv = *params;
  const adderops_quantized_weights &state = tensors->weights;
  const int64_t *weight = conv.weight.sizes, *output = conv.output.sizes;
  const int64_t pixels = output[0] * output[2] * output[3], group_out = weight[0] / conv.groups;
  const int64_t depth = ceil_div(weight[1], kStageChannels) * kStageChannels;
  const Params p{
      {tensors->input, conv.input, conv.dtype, conv.groups},
      {tensors->residual, conv.output, conv.dtype, conv.groups},
      {tensors->output, conv.output, state.scale ? conv.dtype : int64_t{ADDEROPS_FLOAT32}, conv.groups},
      state.packed,
      state.grid,
      state.bias,
      state.scale,
      state.shift,
      {conv.input.sizes[2], conv.input.sizes[3]},
      {conv.stride[0], conv.stride[1]},
      {conv.padding[0], conv.padding[1]},
      {conv.dilation[0], conv.dilation[1]},
      pixels,
      group_out,
      {int(weight[2]), int(weight[3])},
      int(weight[1]),
      int(depth),
      int(conv.activation),
      conv.output.strides[1] != 1,
      output[2],
      output[3],
      output[1],
      group_out,
      1,
      ceil_div(pixels, kPixels)};

  Launcher launcher(*runtime);
  // Wider tiles round each input fewer times, but must neither be half empty nor leave multiprocessors idle.
  const auto suits = [&](int64_t width) {
    const int64_t tiles = ceil_div(group_out, width);
    return tiles * width - group_out < width / 2 &&
           conv.groups * p.pixel_tiles.value * tiles >= launcher.multiprocessors();
  };
  // A term of the direct kernel costs about as much as 16 of a tile's, padded ones included.
  if (depth * ceil_div(group_out, 16) > weight[1] * group_out)
    launcher.launch(quantized_direct, {ceil_div(pixels * output[1], kThreads), kThreads}, p);
  else if (suits(64))
    launch_tiled<8>(launcher, p, conv.groups);
  else if (suits(32))
    launch_tiled<4>(launcher, p, conv.groups);
  else
    launch_tiled<2>(launcher, p, conv.groups);
  return launcher.error();
}
