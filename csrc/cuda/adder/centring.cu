// The kernels around cuDNN's weight gradient: Σ g·(x - w) = Σ g·(x - c) + (c - w)·Σ g.
//
// One launch writes the padded x - c that cuDNN reads, and sums g in parts. A second adds up those parts and
// the last term. Both are bound by memory. A thread holds 4 channels and takes every so many pixels.
#include "../divisor.cuh"
#include "../reduce.cuh"
#include "../view.cuh"

namespace adderops {
namespace {

constexpr int kThreads = 256, kQuad = 4;
constexpr int kMaxLanes = 8;      // quads side by side in channels-last maps: one cache line
constexpr int kInFlight = 4;      // pixels that a thread loads at a time
constexpr int kThreadPixels = 16; // enough to repay finding the centres
constexpr int kMeans = 3, kValuesInMean = 8;

bool is_channels_last(const adderops_layout &layout) { return layout.sizes[1] > 1 && layout.strides[1] == 1; }

// How blocks divide one tensor: a block takes one set of channels and one part of the pixels.
struct Division {
  Division(const adderops_layout &layout, int64_t max_parts)
      : channels(layout.sizes[1]), height(layout.sizes[2]), width(layout.sizes[3]),
        pixels(layout.sizes[0] * height.value * width.value) {
    const int64_t quads = ceil_div(channels, kQuad);
    lanes = is_channels_last(layout) ? int(lesser<int64_t>(quads, kMaxLanes)) : 1;
    rows = kThreads / lanes, sets = ceil_div(quads, lanes);
    parts = lesser(ceil_div(pixels, rows * kThreadPixels), max_parts);
    part_pixels = ceil_div(pixels, parts);
  }

  __host__ __device__ int64_t blocks() const { return sets.value * parts; }

  int64_t channels;
  Divisor height, width;
  int64_t pixels;
  int lanes, rows;
  Divisor sets;
  int64_t parts, part_pixels;
};

struct Pixel {
  ADDEROPS_INLINE Pixel(int64_t index, const Divisor &height, const Divisor &width)
      : column(width.peel(index)), row(height.peel(index)), sample(index) {}
  const int64_t column, row, sample;
};

// A thread's place in a `Division`.
struct Place {
  ADDEROPS_INLINE Place(const Division &d, int64_t block)
      : first_channel(d.sets.peel(block) * d.lanes * kQuad), part(block), row(threadIdx.x / d.lanes),
        lane(threadIdx.x - row * d.lanes), channel(first_channel + lane * kQuad),
        channels(int(lesser<int64_t>(d.lanes * kQuad, d.channels - first_channel))),
        own_channels(channels - lane * kQuad), begin(part * d.part_pixels + row),
        end(row < d.rows && own_channels > 0 ? lesser(d.pixels, (part + 1) * d.part_pixels) : 0) {}

  const int64_t first_channel, part;
  const int row, lane;
  const int64_t channel;
  const int channels, own_channels;
  const int64_t begin, end; // its pixels, a step of `rows` apart
};

struct Centring {
  Centring(const adderops_centring &c, const adderops_centring_tensors &t)
      : input(t.input, c.input, c.dtype, 1), grad(t.grad, c.grad, ADDEROPS_FLOAT32, 1),
        centred(t.centred, c.centred, ADDEROPS_FLOAT32, 1), summed(c.grad, kThreads),
        copied(c.centred, INT64_MAX), height(c.input.sizes[2]), width(c.input.sizes[3]),
        input_pixels(c.input.sizes[0] * height.value * width.value), top(c.padding[0]), left(c.padding[1]),
        summary(static_cast<float *>(t.summary)) {}

  int64_t summary_size() const { return copied.channels + summed.channels * summed.parts; }

  View input, grad, centred;
  Division summed, copied;
  Divisor height, width; // of the input
  int64_t input_pixels, top, left;
  float *summary; // c of each input channel, and then [output channel][part] of Σ g
};

ADDEROPS_INLINE void sum_gradient(const Centring &p, int64_t block) {
  const Division &d = p.summed;
  const Place place(d, block);
  double sums[kQuad] = {};
#pragma unroll 1
  for (int64_t first = place.begin; first < place.end; first += kInFlight * d.rows) {
    Address starts[kInFlight];
    bool present[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Pixel at(first + i * d.rows, d.height, d.width);
      starts[i] = p.grad.at(at.sample, place.channel, at.row, at.column);
      present[i] = first + i * d.rows < place.end;
    }
    float g[kInFlight][kQuad];
    fetch_runs(g, starts, present, p.grad.channel, place.own_channels,
               {ADDEROPS_FLOAT32, p.grad.format.quads});
#pragma unroll
    for (int c = 0; c < kQuad; ++c)
      sums[c] += (g[0][c] + g[1][c]) + (g[2][c] + g[3][c]);
  }
  __shared__ float table[kThreads * kQuad];
#pragma unroll
  for (int c = 0; c < kQuad; ++c)
    table[threadIdx.x * kQuad + c] = float(sums[c]);
  __syncthreads();
  for (int c = threadIdx.x / kWarp; c < place.channels; c += kThreads / kWarp) {
    float sum[1] = {};
    for (int row = threadIdx.x % kWarp; row < d.rows; row += kWarp)
      sum[0] += table[row * d.lanes * kQuad + c];
    warp_sums(sum, p.summary + p.copied.channels + (place.first_channel + c) * d.parts + place.part);
  }
}

// Every block finds the same centres for its channels, which saves a launch.
ADDEROPS_INLINE void find_centres(float (&centres)[kQuad], const Centring &p, const Place &place) {
  __shared__ float means[kMeans][kMaxLanes * kQuad];
  if (const int mean = threadIdx.x / kWarp, c = threadIdx.x % kWarp; mean < kMeans) {
    Address starts[kValuesInMean];
    bool present[kValuesInMean];
#pragma unroll
    for (int i = 0; i < kValuesInMean; ++i) {
      constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15; // its multiples are spread evenly, in no pattern
      const uint64_t fraction = (mean * kValuesInMean + i + 1) * kGoldenRatio;
      const Pixel at(__umul64hi(fraction, p.input_pixels), p.height, p.width);
      starts[i] = p.input.at(at.sample, place.first_channel + c, at.row, at.column);
      present[i] = c < place.channels;
    }
    float values[kValuesInMean][1], sum = 0;
    fetch_runs(values, starts, present, 0u, 1, p.input.format);
    widen(values, p.input.format);
#pragma unroll
    for (int i = 0; i < kValuesInMean; ++i)
      sum += values[i][0];
    means[mean][c] = sum / kValuesInMean;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    const int c = place.lane * kQuad + i;
    const float a = means[0][c], b = means[1][c],
                median = fmaxf(fminf(a, b), fminf(fmaxf(a, b), means[2][c]));
    centres[i] = fabsf(median) < INFINITY ? median : 0;
    if (place.part == 0 && place.row == 0 && i < place.own_channels)
      p.summary[place.channel + i] = centres[i];
  }
}

ADDEROPS_INLINE void copy_input(const Centring &p, int64_t block) {
  const Division &d = p.copied;
  const Place place(d, block);
  float centres[kQuad];
  find_centres(centres, p, place);
#pragma unroll 1
  for (int64_t first = place.begin; first < place.end; first += kInFlight * d.rows) {
    Address sources[kInFlight], targets[kInFlight];
    bool inside[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Pixel at(first + i * d.rows, d.height, d.width);
      const uint64_t row = at.row - p.top, column = at.column - p.left;
      sources[i] = p.input.at(at.sample, place.channel, row, column);
      targets[i] = p.centred.at(at.sample, place.channel, at.row, at.column);
      inside[i] = first + i * d.rows < place.end && row < uint64_t(p.height.value) &&
                  column < uint64_t(p.width.value);
    }
    float x[kInFlight][kQuad];
    fetch_runs(x, sources, inside, p.input.channel, place.own_channels, p.input.format);
    widen(x, p.input.format);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int c = 0; c < kQuad; ++c)
        x[i][c] -= centres[c];
      if (first + i * d.rows < place.end)
        store_run(x[i], targets[i], p.centred.channel, place.own_channels,
                  {ADDEROPS_FLOAT32, p.centred.format.quads});
    }
  }
}

// The sums come first, because their blocks may take longer.
__global__ void __launch_bounds__(kThreads, 3) adder_centre(const Centring p, int64_t first_block) {
  const int64_t block = first_block + blockIdx.x;
  if (block < p.summed.blocks())
    sum_gradient(p, block);
  else
    copy_input(p, block - p.summed.blocks());
}

// A block takes a stretch of one filter, in the order of the weight's memory.
struct Correction {
  static constexpr int kStretch = 4 * kThreads;

  Correction(const adderops_correction &c, const adderops_correction_tensors &t)
      : products(static_cast<const float *>(t.products)), weight(static_cast<const float *>(t.weight)),
        centres(static_cast<const float *>(t.summary)), sums(centres + c.centring.input.sizes[1]),
        result(static_cast<float *>(t.result)), parts(Division(c.centring.grad, kThreads).parts),
        channels(c.weight.sizes[1]), taps(c.weight.sizes[2] * c.weight.sizes[3]),
        stretches(ceil_div(channels.value * taps.value, kStretch)),
        group_filters(c.weight.sizes[0] / (c.centring.input.sizes[1] / channels.value)),
        weight_last(is_channels_last(c.weight)), products_last(is_channels_last(c.products)) {}

  const float *products, *weight, *centres, *sums;
  float *result;
  int64_t parts;
  Divisor channels, taps, stretches, group_filters;
  bool weight_last, products_last;
};

__global__ void __launch_bounds__(kThreads) adder_correct(const Correction p, int64_t first_block) {
  int64_t filter = first_block + blockIdx.x;
  const int64_t first = p.stretches.peel(filter) * p.kStretch, window = p.channels.value * p.taps.value;
  __shared__ float total;
  const float part[1] = {threadIdx.x < p.parts ? p.sums[filter * p.parts + threadIdx.x] : 0};
  const float sum = block_sums<kThreads>(part);
  if (threadIdx.x == 0)
    total = sum;
  __syncthreads();
  const float *centres = p.centres + p.group_filters.quotient(filter) * p.channels.value;
#pragma unroll
  for (int i = 0; i < p.kStretch; i += kThreads) {
    const int64_t index = first + i + threadIdx.x;
    if (index >= window)
      break;
    int64_t outer = index;
    const int64_t inner = p.weight_last ? p.channels.peel(outer) : p.taps.peel(outer);
    const int64_t channel = p.weight_last ? inner : outer, tap = p.weight_last ? outer : inner;
    const int64_t from = p.products_last ? tap * p.channels.value + channel : channel * p.taps.value + tap;
    p.result[filter * window + index] =
        fmaf(__ldg(centres + channel) - __ldg(p.weight + filter * window + index), total,
             __ldg(p.products + filter * window + from));
  }
}

} // namespace
} // namespace adderops

using namespace adderops;

const char *adderops_cuda_centre_workspace(const adderops_centring *centring,
                                           const adderops_workspace_tensors *tensors,
                                           const adderops_runtime *) {
  tensors->bytes[0] = Centring(*centring, {}).summary_size() * sizeof(float);
  return nullptr;
}

const char *adderops_cuda_centre(const adderops_centring *centring, const adderops_centring_tensors *tensors,
                                 const adderops_runtime *runtime) {
  Launcher launcher(*runtime);
  const Centring p(*centring, *tensors);
  launcher.launch(adder_centre, {p.summed.blocks() + p.copied.blocks(), kThreads}, p);
  return launcher.error();
}

const char *adderops_cuda_correct(const adderops_correction *correction,
                                  const adderops_correction_tensors *tensors,
                                  const adderops_runtime *runtime) {
  Launcher launcher(*runtime);
  const Correction p(*correction, *tensors);
  launcher.launch(adder_correct, {correction->weight.sizes[0] * p.stretches.value, kThreads}, p);
  return launcher.error();
}
