// Norms, and the sums over the batch that they need.
//
// A kernel leaves two sums for each channel and block, in float64. Each block of the next kernel adds up
// those of its own channels, in a fixed order, so a reduction takes neither atomics nor a launch of its own.
#pragma once

#include "patch.cuh"

namespace adderops::ghost {

struct alignas(16) Pair {
  double first, second;
};

struct Norm {
  adderops_norm values;
  adderops_norm_grad grads;
  adderops_running running;
  adderops_tracking tracking;
  int64_t channels, filters; // its channel is the input's channel × filters + the filter
  double share;              // of one value in a channel's mean
  float eps;
  bool batch;
  float *sample_means; // [sample][channel]
  Pair *sums;          // [part][channel]: Σ v and Σ v², or in the backward pass Σ g·v̂ and Σ g
  int64_t parts;       // that are waiting in `sums`
};

struct WeightSums {
  float *sums; // [element of the weight][part]
  float *grad;
  int64_t size, parts;
};

struct Statistics {
  ADDEROPS_INLINE Statistics(Pair sums, const Norm &norm) {
    const double average = sums.first * norm.share, spread = sums.second * norm.share - average * average;
    mean = float(average), var = spread < 0 ? 0 : float(spread);
  }
  float mean, var;
};

constexpr int kTableChannels = kMaxQuads * kEdge;

// A norm's constants for a block's channels. v̂ = (v - mean) · inverse is the standardised value.
struct alignas(16) NormTable {
  float mean[kTableChannels], inverse[kTableChannels], scale[kTableChannels], bias[kTableChannels];
  // The gradient of v is g · scale - offset - (v - mean) · slope.
  float offset[kTableChannels], slope[kTableChannels];
};

// A thread's channels of one of those constants, indexed as a patch is.
struct Constant {
  ADDEROPS_INLINE Constant(const float *table, const Share &s) {
    unpack(reinterpret_cast<const float4 *>(table)[s.quad], values);
  }
  ADDEROPS_INLINE float operator[](int i) const { return values[i % kEdge]; }
  float values[kEdge];
};

// Thread c < columns gets the sum of column c, whose rows are `pitch` apart and start at c × `step`.
// `scratch` has room for every thread, and needs a barrier before its next use.
ADDEROPS_INLINE Pair column_sums(const Pair *table, int64_t rows, int64_t pitch, int64_t step, int columns,
                                 Pair *scratch) {
  const int groups = int(lesser<int64_t>(lesser<int>(blockDim.x / columns, kWarp), rows)),
            group = threadIdx.x / columns;
  const auto sum = [](const Pair *column, int count, int64_t stride) {
    Pair total{};
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const Pair pair = column[i * stride];
      total.first += pair.first, total.second += pair.second;
    }
    return total;
  };
  if (group < groups)
    scratch[threadIdx.x] = sum(table + group * pitch + (threadIdx.x - group * columns) * step,
                               int(rows - group + groups - 1) / groups, groups * pitch);
  __syncthreads();
  return sum(scratch + threadIdx.x, group == 0 ? groups : 0, columns);
}

// Fills the table, from any sums that are waiting, and ends with a barrier. In the backward pass those are
// the norm's gradients, which the first part also writes.
template <bool Backward>
ADDEROPS_INLINE void prepare(NormTable &table, const Norm &norm, const Share &s, int filter, Pair *scratch) {
  const int c = threadIdx.x;
  const int64_t first = s.first_channel * norm.filters + filter,
                channel = first + lesser(c, s.channels - 1) * norm.filters;
  const auto get = [&](const void *values, float absent) {
    return values && c < kTableChannels ? static_cast<const float *>(values)[channel] : absent;
  };
  const bool measured = !Backward && norm.parts;
  const float weight = get(norm.values.weight, 1), bias = get(norm.values.bias, 0);
  float mean = get(measured ? nullptr : norm.values.mean, 0),
        var = get(measured ? nullptr : norm.values.var, 1);
  Pair sums{};
  if (norm.parts)
    sums = column_sums(norm.sums + first, norm.parts, norm.channels, norm.filters, s.channels, scratch);
  if (c < kTableChannels) {
    if (measured && c < s.channels) {
      const Statistics batch(sums, norm);
      mean = batch.mean, var = batch.var;
    }
    const float inverse = norm.values.var ? rsqrtf(var + norm.eps) : 1, scale = inverse * weight;
    table.mean[c] = mean, table.inverse[c] = inverse, table.scale[c] = scale, table.bias[c] = bias;
    if (Backward) {
      table.offset[c] = scale * float(sums.second * norm.share);
      table.slope[c] = scale * float(sums.first * norm.share) * inverse;
      if (norm.parts && s.part == 0 && c < s.channels) {
        static_cast<float *>(norm.grads.weight)[channel] = float(sums.first);
        static_cast<float *>(norm.grads.bias)[channel] = float(sums.second);
      }
    }
  }
  __syncthreads();
}

// Leaves the block's sums of `pair(c)`, over its first `rows` rows of threads, for the next kernel. `memory`
// holds every thread's pairs, and needs a barrier on each side.
template <class Pairs>
ADDEROPS_INLINE void deposit(const Norm &norm, const Share &s, int filter, int rows, void *memory,
                             Pair *scratch, Pairs pair) {
  Pair *const table = static_cast<Pair *>(memory);
  unrolled<kEdge>([&](int c) { table[threadIdx.x * kEdge + c] = pair(c); });
  __syncthreads();
  const Pair sums = column_sums(table, rows, s.quads * kEdge, 1, s.channels, scratch);
  if (int(threadIdx.x) < s.channels)
    norm.sums[s.part * norm.channels + (s.first_channel + threadIdx.x) * norm.filters + filter] = sums;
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
  ADDEROPS_INLINE void add(const Patch &grad, const Patch &centred, const NormTable &table, const Share &s) {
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

ADDEROPS_INLINE void centre(Patch &values, const NormTable &table, const Share &s) {
  const Constant mean(table.mean, s);
  unrolled<kPatch>([&](int i) { values[i] -= mean[i]; });
}

// After `centre`: the rest of the norm, and the activation.
ADDEROPS_INLINE void finish(Patch &values, const NormTable &table, const Share &s, int activation) {
  const Constant scale(table.scale, s), bias(table.bias, s);
  unrolled<kPatch>([&](int i) { values[i] = fmaf(values[i], scale[i], bias[i]); });
  activate(values, activation);
}

// From the gradient of what `finish` gives to g, that of the norm's output.
ADDEROPS_INLINE void through_activation(Patch &grad, const Patch &centred, const NormTable &table,
                                        const Share &s, int activation) {
  const Constant scale(table.scale, s), bias(table.bias, s);
  chain(grad, activation, [&](int i) { return fmaf(centred[i], scale[i], bias[i]); });
}

ADDEROPS_INLINE void through_scale(Patch &grad, const NormTable &table, const Share &s) {
  const Constant scale(table.scale, s);
  unrolled<kPatch>([&](int i) { grad[i] *= scale[i]; });
}

ADDEROPS_INLINE void through_statistics(Patch &grad, const Patch &centred, const NormTable &table,
                                        const Share &s) {
  const Constant offset(table.offset, s), slope(table.slope, s);
  unrolled<kPatch>([&](int i) { grad[i] -= fmaf(centred[i], slope[i], offset[i]); });
}

} // namespace adderops::ghost
