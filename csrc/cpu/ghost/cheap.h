// The Ghost operator: y = act(first(x)), z = act(second(depthwise(y))), out = cat(y, z) + residual.
//
// A block is a vector of input channels, and a filter is one of the `multiplier` vectors of cheap channels
// that read it. A tile is a band of rows of one block of one sample. Walking down a tile, rows of y enter a
// window in L1 and rows of the convolution come out, so neither crosses memory. Every pass recomputes them.
#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "cpu/activation.h"
#include "cpu/ghost/depthwise.h"
#include "cpu/ghost/maps.h"
#include "cpu/ghost/memory.h"

namespace adderops::ghost {

template <class T> struct Affine {
  Vec<T> mean, scale, bias;
  ADDEROPS_INLINE Vec<T> operator()(Vec<T> value) const { return (value - mean) * scale + bias; }
};

// The geometry, and the parameters packed by lanes: each block's first norm, then for each of its filters the
// second norm and the taps.
template <class T> class Cheap : public adderops_ghost {
public:
  Cheap(const adderops_ghost &geometry, T *packed) : adderops_ghost(geometry), packed_(packed) {}
  Cheap(const adderops_ghost &geometry, Scratch &scratch)
      : adderops_ghost(geometry), packed_(scratch.get<T>(packed_size())) {}

  int64_t blocks() const { return ceil_div(input[1], kLanes<T>); }
  int64_t taps() const { return kernel[0] * kernel[1]; }
  int64_t packed_size() const { return blocks() * block_size(); }

  ADDEROPS_INLINE Affine<T> first(int64_t block) const { return affine(packed_ + block * block_size()); }
  ADDEROPS_INLINE Affine<T> second(int64_t block, int64_t filter) const {
    return affine(weights(block, filter) - kAffine);
  }
  T *weights(int64_t block, int64_t filter) const {
    return packed_ + block * block_size() + 2 * kAffine + filter * (kAffine + taps() * kLanes<T>);
  }

  // Among the input's channels, the cheap channels, and the output's channels.
  Lanes primary(int64_t block) const {
    return {block * kLanes<T>, 1, std::min<int64_t>(kLanes<T>, input[1] - block * kLanes<T>)};
  }
  Lanes cheap(int64_t block, int64_t filter) const {
    return {block * kLanes<T> * multiplier + filter, multiplier, primary(block).count};
  }
  Lanes cheap_output(int64_t block, int64_t filter) const {
    const int64_t start = (keep ? input[1] : 0) + cheap(block, filter).first, left = output[1] - start;
    return {start, multiplier,
            std::min(primary(block).count, multiplier == 1 ? left : ceil_div(left, multiplier))};
  }

  // The input rows that some output rows read.
  Range reach(Range rows) const {
    const int64_t padding = kernel[0] / 2;
    return {std::max<int64_t>(0, rows.begin * stride - padding),
            std::min(input[2], (rows.end - 1) * stride + padding + 1)};
  }

  // With the norms' statistics as they are.
  void pack(const adderops_ghost_tensors &tensors) const {
    pack_weights(static_cast<const T *>(tensors.weight));
    for (int which : {0, 1})
      pack_norm(which, tensors.norm[which]);
  }
  void pack_weights(const T *weight) const;
  void pack_norm(int which, const adderops_norm &norm) const;

private:
  static constexpr int64_t kAffine = 3 * kLanes<T>;
  ADDEROPS_INLINE static Affine<T> affine(const T *from) {
    return {load(from), load(from + kLanes<T>), load(from + 2 * kLanes<T>)};
  }
  int64_t block_size() const { return kAffine + multiplier * (kAffine + taps() * kLanes<T>); }
  T *packed_;
};

struct Tile {
  int64_t sample, block;
  Range rows;
  bool first = false; // of its band's that this thread takes
};

// One thread's buffers for a run of tiles. A thread has one of these at a time.
template <class T> struct Workspace {
  explicit Workspace(const Cheap<T> &cheap);
  // A second window, for the backward pass.
  Window<T> &spread(const Cheap<T> &cheap);

  Scratch *staging; // five, for the strips of a tile
  RowKernels<T> kernels;
  Window<T> window;
  Vec<T> *row;
  Traffic traffic;

private:
  std::optional<Window<T>> spread_;
};

// Produces the rows of a tile's convolution in order, drawing rows of y into the window as they are needed.
template <class T> class Convolver {
public:
  using V = Vec<T>;

  Convolver(const Cheap<T> &cheap, int64_t block, int64_t filter, int64_t first_row, Workspace<T> &space)
      : cheap_(cheap), space_(space), weights_(cheap.weights(block, filter)),
        next_(first_row * cheap.stride - cheap.kernel[0] / 2) {}

  // `fill(h, row)` writes row h of y.
  template <class Fill> ADDEROPS_INLINE V *row(int64_t h, const Fill &fill) {
    for (; next_ <= h * cheap_.stride + cheap_.kernel[0] / 2; ++next_) {
      const bool inside = next_ >= 0 && next_ < cheap_.input[2];
      V *row = space_.window.push(inside);
      if (inside)
        fill(next_, row);
    }
    space_.kernels.convolve(space_.window.rows(), cheap_.kernel[0], weights_, cheap_.output[3], space_.row,
                            space_.traffic);
    return space_.row;
  }

private:
  const Cheap<T> &cheap_;
  Workspace<T> &space_;
  const T *weights_;
  int64_t next_;
};

// The usual `fill` of a Convolver.
template <class T, class Activation>
ADDEROPS_INLINE auto primary_rows(const Cheap<T> &cheap, int64_t block, const Strip<T> &input,
                                  const Activation &activation, Traffic &traffic) {
  return [&, block](int64_t h, Vec<T> *row) ADDEROPS_INLINED {
    const Pixels<T> x = input.row(h);
    const Affine<T> first = cheap.first(block);
    const Activation act = activation;
    const int64_t width = cheap.input[3];
    if (cheap.keep)
      traffic.each(width, [&](int64_t w) ADDEROPS_INLINED { row[w] = act(first(x[w])); });
    else
      traffic.each(width, [&](int64_t w) ADDEROPS_INLINED { row[w] = x[w]; });
  };
}

// Writes a tile of the output, with the norms as packed.
template <class T>
void write_tile(const Cheap<T> &cheap, const Maps<T> &input, const Maps<T> &residual, const Maps<T> &output,
                Tile tile, Workspace<T> &space);

// Moves per-channel values between an array and lanes. An absent array reads as `otherwise`.
template <class T> Vec<T> read_lanes(const void *values, Lanes lanes, T otherwise = 0) {
  if (!values)
    return splat(otherwise);
  const T *from = static_cast<const T *>(values) + lanes.first;
  if (lanes.step == 1)
    return load_first(from, lanes.count);
  Vec<T> result;
  gather(from, lanes.step, 0, lanes.count, 1, &result);
  return result;
}

template <class T> void write_lanes(Vec<T> value, Lanes lanes, void *values) {
  T *to = static_cast<T *>(values) + lanes.first;
  if (lanes.step == 1)
    store_first(to, value, lanes.count);
  else
    scatter(&value, lanes.step, 0, lanes.count, 1, to);
}

// 1 / sqrt(var + eps), or 1 for a norm without statistics.
template <class T> Vec<T> inverse_deviation(const adderops_norm &norm, Lanes lanes, double eps) {
  if (!norm.var)
    return splat(T(1));
  Vec<T> deviation = read_lanes<T>(norm.var, lanes) + T(eps);
  for (int lane = 0; lane < kLanes<T>; ++lane)
    deviation[lane] = std::sqrt(deviation[lane]);
  return T(1) / deviation;
}

} // namespace adderops::ghost
