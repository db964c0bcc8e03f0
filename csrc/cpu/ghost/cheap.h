// The Ghost operator: y = act(first(x)), z = act(second(depthwise(y))), out = cat(y, z) + residual.
//
// A block is a vector of input channels, and a filter is one of the `multiplier` vectors of cheap channels
// that read it. A tile is a band of rows of one block of one sample. Walking down a tile, rows of y enter a
// window in L1 and rows of the convolution come out, so neither crosses memory. Every pass recomputes them.
#pragma once

#include <optional>

#include "cpu/activation.h"
#include "cpu/ghost/affine.h"
#include "cpu/ghost/depthwise.h"
#include "cpu/ghost/tiling.h"

namespace adderops::ghost {

// The geometry, and the parameters packed by lanes: each block's first norm, then for each of its filters the
// second norm and the taps.
template <class T> class Cheap : public adderops_ghost {
public:
  Cheap(const adderops_ghost &geometry, T *packed) : adderops_ghost(geometry), packed_(packed) {}
  Cheap(const adderops_ghost &geometry, Buffer &buffer)
      : adderops_ghost(geometry), packed_(buffer.get<T>(packed_size())) {}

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
  Lanes primary(int64_t block) const { return block_lanes<T>(block, input[1]); }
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

  // Dense maps of the input's or the output's size.
  Maps<T> maps(const void *data, const int64_t (&sizes)[4]) const {
    return Maps<T>::dense(data, sizes, channels_last, dtype);
  }

  // Whether the kernels of sweep.h apply. Leaving float64 to the window halves their time to compile.
  ADDEROPS_INLINE bool can_sweep() const {
    return sizeof(T) == 4 && keep && multiplier == 1 && kernel[0] == 3 && kernel[1] == 3 &&
           activation <= ADDEROPS_RELU6;
  }

  // A pass over the rows of the input or the output, by blocks.
  Job job(const int64_t (&sizes)[4], bool sums) const;
  // The Traffic steps of an output row.
  double row_steps() const;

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
};

// One task's buffers for its tiles.
template <class T> class Workspace {
  Buffer row_buffer_;
  std::optional<Window<T>> window_, spread_;
  const Cheap<T> &cheap_;

public:
  Workspace(const Cheap<T> &cheap, Traffic &traffic);
  Window<T> &window();
  // A second window, for the backward pass.
  Window<T> &spread();

  const RowKernels<T> kernels;
  Vec<T> *const row;
  Traffic &traffic;
};

// Calls body(tile, walk, workspace) for every tile of a pass.
template <class T, class Body>
void each_tile(const Cheap<T> &cheap, const Tiling &tiling, const Pass<T> &pass, const Body &body) {
  tiling.run(pass, [&](Walk<T> &walk) {
    Workspace<T> space(cheap, walk.traffic);
    while (walk.next())
      for (int64_t n = walk.samples.begin; n < walk.samples.end; ++n)
        for (int64_t block = walk.columns.begin; block < walk.columns.end; ++block)
          body(Tile{n, block, walk.rows}, walk, space);
  });
}

// Produces the rows of a tile's convolution in order, drawing rows of y into the window as they are needed.
template <class T> class Convolver {
public:
  using V = Vec<T>;

  Convolver(const Cheap<T> &cheap, int64_t block, int64_t filter, int64_t first_row, Workspace<T> &space)
      : cheap_(cheap), space_(space), window_(space.window()), weights_(cheap.weights(block, filter)),
        next_(first_row * cheap.stride - cheap.kernel[0] / 2) {}

  // `fill(h, row)` writes row h of y.
  template <class Fill> ADDEROPS_INLINE V *row(int64_t h, const Fill &fill) {
    for (; next_ <= h * cheap_.stride + cheap_.kernel[0] / 2; ++next_) {
      const bool inside = next_ >= 0 && next_ < cheap_.input[2];
      V *row = window_.push(inside);
      if (inside)
        fill(next_, row);
    }
    space_.kernels.convolve(window_.rows(), cheap_.kernel[0], weights_, cheap_.output[3], space_.row,
                            space_.traffic);
    return space_.row;
  }

private:
  const Cheap<T> &cheap_;
  Workspace<T> &space_;
  Window<T> &window_;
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

} // namespace adderops::ghost
