// Norms, and the sums over the batch that they need.
//
// A kernel leaves two sums for each channel and block, in float64. Each block of the next kernel adds up
// those of its own channels, in a fixed order, so a reduction takes neither atomics nor a launch of its own.
#pragma once

#include "sweep.cuh"

namespace adderops::ghost {

struct Norm {
  adderops_norm values;
  adderops_norm_grad grads;
  int64_t filters; // its channel is the input's channel × filters + the filter
  double share;    // of one value in a channel's mean
  float eps;
  bool batch;
  double *sums;  // [part][filter][input channel][2]: Σ v and Σ v², or in the backward pass Σ g·v̂ and Σ g
  int64_t parts; // that are waiting in `sums`
};

// A norm's constants for a block's channels. v̂ = (v - mean) · inverse is the standardised value.
struct alignas(16) NormTable {
  float mean[kMaxChannels], inverse[kMaxChannels], scale[kMaxChannels], bias[kMaxChannels];
  // The gradient of v is g · scale - offset - (v - mean) · slope.
  float offset[kMaxChannels], slope[kMaxChannels];
};

// A thread's channels of one of those constants, indexed as a patch is.
struct Constant {
  ADDEROPS_INLINE Constant(const float *table, const Sweep &sweep) {
    unpack(reinterpret_cast<const float4 *>(table)[sweep.quad], values);
  }
  ADDEROPS_INLINE float operator[](int i) const { return values[i % kEdge]; }
  float values[kEdge];
};

struct Pair {
  double first, second;
};

// Thread c < channels gets the sums of columns 2c and 2c + 1. `scratch` has room for every thread, and needs
// a barrier before its next use.
ADDEROPS_INLINE Pair column_sums(const double *table, int64_t rows, int64_t pitch, int channels,
                                 double *scratch) {
  const int width = 2 * channels, groups = lesser<int>(blockDim.x / width, kWarp),
            group = threadIdx.x / width;
  double sum = 0;
  if (group < groups) {
#pragma unroll 8
    for (int64_t row = group; row < rows; row += groups)
      sum += table[row * pitch + (threadIdx.x - group * width)];
  }
  scratch[threadIdx.x] = sum;
  __syncthreads();
  Pair sums{};
  if (int(threadIdx.x) < channels) {
#pragma unroll 4
    for (int i = 2 * threadIdx.x; i < groups * width; i += width)
      sums.first += scratch[i], sums.second += scratch[i + 1];
  }
  return sums;
}

// Fills the table, from any sums that are waiting, and ends with a barrier. The first part also writes what
// those sums give: the batch statistics, or the norm's gradients.
template <bool Backward>
ADDEROPS_INLINE void prepare(NormTable &table, const Norm &norm, const Sweep &s, int filter,
                             double *scratch) {
  Pair sums{};
  if (norm.parts)
    sums = column_sums(norm.sums + 2 * (filter * s.t.channels + s.first_channel), norm.parts,
                       2 * norm.filters * s.t.channels, s.channels, scratch);
  if (const int c = threadIdx.x; c < kMaxChannels) {
    const int64_t channel = (s.first_channel + lesser(c, s.channels - 1)) * norm.filters + filter;
    const auto get = [&](const void *values, float absent) {
      return values ? static_cast<const float *>(values)[channel] : absent;
    };
    const auto publish = [&](void *values, double value) {
      if (values && norm.parts && s.part == 0 && c < s.channels)
        static_cast<float *>(values)[channel] = float(value);
    };
    const double first = sums.first * norm.share, second = sums.second * norm.share;
    float mean, var;
    if (!Backward && norm.parts) {
      const double spread = second - first * first;
      mean = float(first), var = spread < 0 ? 0 : float(spread);
      publish(norm.values.mean, mean), publish(norm.values.var, var);
    } else {
      mean = get(norm.values.mean, 0), var = get(norm.values.var, 1);
    }
    const float inverse = norm.values.var ? rsqrtf(var + norm.eps) : 1;
    const float scale = inverse * get(norm.values.weight, 1);
    table.mean[c] = mean, table.inverse[c] = inverse, table.scale[c] = scale;
    table.bias[c] = get(norm.values.bias, 0);
    if (Backward) {
      publish(norm.grads.weight, sums.first), publish(norm.grads.bias, sums.second);
      table.offset[c] = scale * float(second), table.slope[c] = scale * float(first) * inverse;
    }
  }
  __syncthreads();
}

// Leaves the block's sums of every thread's `pair(c)` for the next kernel. `memory` holds those pairs, and
// needs a barrier on each side.
template <class Pairs>
ADDEROPS_INLINE void deposit(const Norm &norm, const Sweep &s, int filter, void *memory, double *scratch,
                             Pairs pair) {
  double *const table = static_cast<double *>(memory);
  unrolled<kEdge>([&](int c) {
    const Pair sums = pair(c);
    table[2 * (threadIdx.x * kEdge + c)] = sums.first, table[2 * (threadIdx.x * kEdge + c) + 1] = sums.second;
  });
  __syncthreads();
  const Pair sums = column_sums(table, s.t.step_rows * s.t.line, 2 * kEdge * s.t.quads, s.channels, scratch);
  if (int(threadIdx.x) < s.channels) {
    double *const target =
        norm.sums + 2 * ((s.part * norm.filters + filter) * s.t.channels + s.first_channel + threadIdx.x);
    target[0] = sums.first, target[1] = sums.second;
  }
}

// A thread's Σ v and Σ v². It sums differences from its first value, which cancels any large mean, and puts
// that value back in float64.
class Moments {
public:
  ADDEROPS_INLINE void add(Patch &values, int columns) {
    unrolled<kEdge>([&](int c) { origin_[c] = count_ ? origin_[c] : values[c]; });
    count_ += columns;
    unrolled<kPatch>([&](int i) { values[i] -= origin_[i % kEdge]; });
    clear_beyond(values, columns);
    unrolled<kEdge>([&](int c) {
      const float v0 = values[c], v1 = values[kEdge + c], v2 = values[2 * kEdge + c],
                  v3 = values[3 * kEdge + c];
      sums_[c] += v0 + v1 + v2 + v3, squares_[c] += v0 * v0 + v1 * v1 + v2 * v2 + v3 * v3;
    });
  }

  ADDEROPS_INLINE Pair operator()(int c) const {
    const double origin = origin_[c], sum = sums_[c] + count_ * origin;
    return {sum, squares_[c] + origin * (sums_[c] + sum)};
  }

private:
  float origin_[kEdge] = {}, sums_[kEdge] = {}, squares_[kEdge] = {};
  int count_ = 0;
};

// A thread's Σ g·v̂ and Σ g.
class GradientSums {
public:
  // `grad` is 0 outside the maps.
  ADDEROPS_INLINE void add(const Patch &grad, const Patch &centred, const NormTable &table, const Sweep &s) {
    const Constant inverse(table.inverse, s);
    unrolled<kEdge>([&](int c) {
      float along = 0, total = 0;
      unrolled<kEdge>([&](int j) {
        along = fmaf(grad[j * kEdge + c], centred[j * kEdge + c], along), total += grad[j * kEdge + c];
      });
      along_[c] = fmaf(along, inverse[c], along_[c]), total_[c] += total;
    });
  }

  ADDEROPS_INLINE Pair operator()(int c) const { return {along_[c], total_[c]}; }

private:
  float along_[kEdge] = {}, total_[kEdge] = {};
};

ADDEROPS_INLINE void centre(Patch &values, const NormTable &table, const Sweep &s) {
  const Constant mean(table.mean, s);
  unrolled<kPatch>([&](int i) { values[i] -= mean[i]; });
}

// After `centre`: the rest of the norm, and the activation.
ADDEROPS_INLINE void finish(Patch &values, const NormTable &table, const Sweep &s, int activation) {
  const Constant scale(table.scale, s), bias(table.bias, s);
  unrolled<kPatch>([&](int i) { values[i] = fmaf(values[i], scale[i], bias[i]); });
  activate(values, activation);
}

// From the gradient of what `finish` gives to g, that of the norm's output.
ADDEROPS_INLINE void through_activation(Patch &grad, const Patch &centred, const NormTable &table,
                                        const Sweep &s, int activation) {
  const Constant scale(table.scale, s), bias(table.bias, s);
  chain(grad, activation, [&](int i) { return fmaf(centred[i], scale[i], bias[i]); });
}

ADDEROPS_INLINE void through_scale(Patch &grad, const NormTable &table, const Sweep &s) {
  const Constant scale(table.scale, s);
  unrolled<kPatch>([&](int i) { grad[i] *= scale[i]; });
}

ADDEROPS_INLINE void through_statistics(Patch &grad, const Patch &centred, const NormTable &table,
                                        const Sweep &s) {
  const Constant offset(table.offset, s), slope(table.slope, s);
  unrolled<kPatch>([&](int i) { grad[i] -= fmaf(centred[i], slope[i], offset[i]); });
}

} // namespace adderops::ghost
