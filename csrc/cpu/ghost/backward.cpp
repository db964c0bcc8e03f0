// The backward pass of the Ghost operator (see cheap.h). With g the gradient of a norm's output and d the
// distance of its input from the mean, the gradient of that input is
//     scale * g - (offset + slope * d),  offset = scale * mean(g),  slope = scale * mean(g * d) / (var +
//     eps),
// where the bracket is there only with batch statistics. Up to three passes:
//   1. sums g and g * d for the second norm;
//   2. takes the gradient through the second norm, the convolution and the first activation, sums the
//   weight's
//      gradient and the first norm's g and g * d, and writes scale * g;
//   3. subtracts the first norm's bracket.
#include "cpu/ghost/sweep.h"
#include "cpu/ghost/tiling.h"

namespace adderops::ghost {
namespace {

template <class T> struct NormSums {
  Vec<T> total{}, along{}; // of g, and of g * d

  ADDEROPS_INLINE void add(Vec<T> grad, Vec<T> distance) { total += grad, along += grad * distance; }
  ADDEROPS_INLINE void add(const NormSums &other) { total += other.total, along += other.along; }
};

template <class T> struct Bracket {
  Vec<T> offset{}, slope{};
  ADDEROPS_INLINE Vec<T> operator()(Vec<T> distance) const { return offset + slope * distance; }
};

template <class T> class Backward {
  using V = Vec<T>;
  static constexpr int kRead = Strip<T>::kRead;

public:
  Backward(const Cheap<T> &cheap, const adderops_ghost_tensors &tensors, const adderops_runtime &runtime)
      : cheap_(cheap), tensors_(tensors), runtime_(runtime),
        input_(Maps<T>::dense(tensors.input, cheap.input, cheap.channels_last)),
        grad_(Maps<T>::dense(tensors.output, cheap.output, cheap.channels_last)),
        result_(Maps<T>::dense(tensors.input_grad, cheap.input, cheap.channels_last)),
        filters_(cheap.blocks() * cheap.multiplier), brackets_(filters_) {}

  void run() {
    if (tensors_.norm_grad[1].weight)
      sum_second_norm();
    const Tiling<T> tiling(cheap_, cheap_.input, runtime_);
    const std::vector<Bracket<T>> brackets = propagate(tiling);
    if (cheap_.batch_statistics[0])
      subtract(brackets, tiling);
  }

private:
  void sum_second_norm() {
    const Tiling<T> tiling(cheap_, cheap_.output, runtime_);
    std::vector<NormSums<T>> sums(tiling.slices() * filters_);
    const Pass<T> pass{{input_, grad_}, {}, row_loops(cheap_)};
    tiling.run(pass, [&](Tile tile, int64_t slice, const Maps<T> &, Workspace<T> &space) {
      with_activation<T>(cheap_.activation, [&](const auto act) {
        sum_tile(tile, act, &sums[slice * filters_ + tile.block * cheap_.multiplier], space);
      });
    });
    brackets_ = finish_norm(1, sums);
  }

  template <class Activation>
  void sum_tile(Tile tile, const Activation act, NormSums<T> *sums, Workspace<T> &space) const {
    const int64_t n = tile.sample, block = tile.block;
    const Range rows = tile.rows;
    const int64_t width = cheap_.output[3];
    const Strip<T> x(input_, n, cheap_.primary(block), cheap_.reach(rows), cheap_.input[3], kRead,
                     space.staging[0]);
    const auto fill = primary_rows(cheap_, block, x, act, space.traffic);
    for (int64_t filter = 0; filter < cheap_.multiplier; ++filter) {
      const Strip<T> grad(grad_, n, cheap_.cheap_output(block, filter), rows, width, kRead, space.staging[1]);
      if (can_sweep(cheap_))
        return sums->add(sum_sweeping(tile, x, grad, space.traffic));
      Convolver<T> convolver(cheap_, block, filter, rows.begin, space);
      NormSums<T> tile_sums;
      for (int64_t h = rows.begin; h < rows.end; ++h) {

        const V *raw = convolver.row(h, fill);
        const Pixels<T> g = grad.row(h);
        const Affine<T> second = cheap_.second(block, filter);
        NormSums<T> row_sums;
        space.traffic.each(width, [&](int64_t w) ADDEROPS_INLINED {
          row_sums.add(act.chain(g[w], second(raw[w])), raw[w] - second.mean);
        });
        tile_sums.add(row_sums);
      }
      sums[filter].add(tile_sums);
    }
  }

  __attribute__((noinline)) NormSums<T> sum_sweeping(Tile tile, const Strip<T> &x, const Strip<T> &grad,
                                                     Traffic &traffic) const {
    const Clamp<T> act(cheap_.activation);
    const Affine<T> second = cheap_.second(tile.block, 0);
    NormSums<T> sums;
    each_group(tile.rows, [&](auto count, int64_t h) ADDEROPS_INLINED {
      const Plane<T> g = grad.plane(h);
      NormSums<T> group;
      sweep<count>(cheap_, tile.block, x, h, act, traffic, kIgnore,
                   [&](int r, int64_t w, V raw)
                       ADDEROPS_INLINED { group.add(act.chain(g(r, w), second(raw)), raw - second.mean); });
      sums.add(group);
    });
    return sums;
  }

  // Adds up the slices' sums, writes the gradients of the norm's parameters and returns its brackets.
  std::vector<Bracket<T>> finish_norm(int which, const std::vector<NormSums<T>> &sums) const {
    const int64_t filters = which ? cheap_.multiplier : 1, each = cheap_.blocks() * filters;
    const T share = T(1) / (cheap_.output[0] * cheap_.output[2] * cheap_.output[3]);
    std::vector<Bracket<T>> brackets(each);
    for (int64_t index = 0; index < each; ++index) {
      NormSums<T> sum;
      for (size_t slice = index; slice < sums.size(); slice += each)
        sum.add(sums[slice]);
      const int64_t block = index / filters, filter = index % filters;
      const Lanes lanes = which ? cheap_.cheap(block, filter) : cheap_.primary(block);
      const V inverse = inverse_deviation<T>(tensors_.norm[which], lanes, cheap_.eps[which]);
      write_lanes<T>(sum.along * inverse, lanes, tensors_.norm_grad[which].weight);
      write_lanes<T>(sum.total, lanes, tensors_.norm_grad[which].bias);
      const V scale = (which ? cheap_.second(block, filter) : cheap_.first(block)).scale * share;
      if (cheap_.batch_statistics[which])
        brackets[index] = {scale * sum.total, scale * inverse * (sum.along * inverse)};
    }
    return brackets;
  }

  std::vector<Bracket<T>> propagate(const Tiling<T> &tiling) const {
    const int64_t taps = cheap_.taps(), blocks = cheap_.blocks();
    std::vector<NormSums<T>> sums(tiling.slices() * blocks);
    std::vector<V> weight_sums(tiling.slices() * filters_ * taps);
    const Pass<T> pass{{input_, grad_},
                       result_,
                       can_sweep(cheap_)   ? 2
                       : cheap_.multiplier ? 7 - 2 * cheap_.stride
                                           : 1};
    tiling.run(pass, [&](Tile tile, int64_t slice, const Maps<T> &written, Workspace<T> &space) {
      V *weight_sum = weight_sums.data() + (slice * filters_ + tile.block * cheap_.multiplier) * taps;
      with_activation<T>(cheap_.activation, [&](const auto act) {
        propagate_tile(tile, act, sums[slice * blocks + tile.block], weight_sum, written, space);
      });
    });
    for (int64_t index = 0; index < filters_; ++index) {
      V *sum = &weight_sums[index * taps];
      for (int64_t slice = 1; slice < tiling.slices(); ++slice)
        for (int64_t tap = 0; tap < taps; ++tap)
          sum[tap] += sum[slice * filters_ * taps + tap];
      const Lanes lanes = cheap_.cheap(index / cheap_.multiplier, index % cheap_.multiplier);
      scatter(sum, lanes.step * taps, 1, lanes.count, taps,
              static_cast<T *>(tensors_.weight_grad) + lanes.first * taps);
    }
    return tensors_.norm_grad[0].weight ? finish_norm(0, sums) : std::vector<Bracket<T>>();
  }

  // A tile of input rows. The transposed convolution is one of stride 1 with flipped taps, over a window in
  // which the gradient is spread out by the stride. Each filter adds its share to what the ones before it
  // wrote.
  template <class Activation>
  void propagate_tile(Tile tile, const Activation act, NormSums<T> &sums, V *weight_sums,
                      const Maps<T> &written, Workspace<T> &space) const {
    const int64_t n = tile.sample, block = tile.block, width = cheap_.input[3], out_width = cheap_.output[3];
    const int64_t height = cheap_.kernel[0], padding = height / 2, taps = cheap_.taps(),
                  shift = cheap_.stride - 1;
    const Range rows = tile.rows;
    const Range sources{(std::max<int64_t>(0, rows.begin - padding) + shift) >> shift,
                        std::min(cheap_.output[2], ((rows.end - 1 + padding) >> shift) + 1)};
    const Lanes lanes = cheap_.primary(block);
    const Strip<T> x(input_, n, lanes, cheap_.reach(sources), width, kRead, space.staging[0]);
    const Strip<T> direct(grad_, n, cheap_.keep ? lanes : Lanes{}, rows, width, kRead, space.staging[1]);
    const Strip<T> result(written, n, lanes, rows, width, Strip<T>::kWrite, space.staging[2]);
    NormSums<T> tile_sums;

    // Takes the gradient of a row of y, given by column, through the first activation and norm.
    const auto finish_row = [&](int64_t h, bool adding, const auto grad_y) ADDEROPS_INLINED {
      const Pixels<T> from = x.row(h), to = result.row(h);
      const Affine<T> first = cheap_.first(block);
      NormSums<T> row_sums;
      space.traffic.each(width, [&](int64_t w) ADDEROPS_INLINED {
        const V value = from[w], g = act.chain(grad_y(w), first(value));
        row_sums.add(g, value - first.mean);
        to.set(w, adding ? to[w] + g * first.scale : g * first.scale);
      });
      tile_sums.add(row_sums);
    };
    for (int64_t h = rows.begin; !cheap_.multiplier && h < rows.end; ++h) {

      finish_row(h, false, [g = direct.row(h)](int64_t w) ADDEROPS_INLINED { return g[w]; });
    }

    const auto fill = primary_rows(cheap_, block, x, act, space.traffic);
    const auto convolve = RowKernels<T>::choose(cheap_.kernel[1], 1).convolve;

    for (int64_t filter = 0; filter < cheap_.multiplier; ++filter) {
      const Strip<T> grad(grad_, n, cheap_.cheap_output(block, filter), sources, out_width, kRead,
                          space.staging[3]);
      if (can_sweep(cheap_))
        return sums.add(propagate_sweeping(tile, sources, x, direct, grad, result, weight_sums, space));
      V tap_sums[kMaxKernel * kMaxKernel];
      alignas(V) T flipped[kMaxKernel * kMaxKernel * kLanes<T>];
      for (int64_t tap = 0; tap < taps; ++tap) {
        store(flipped + (taps - 1 - tap) * kLanes<T>, load(cheap_.weights(block, filter) + tap * kLanes<T>));
        tap_sums[tap] = opaque(V{});
      }
      Convolver<T> convolver(cheap_, block, filter, sources.begin, space);
      Window<T> &spread = space.spread(cheap_);
      for (int64_t spot = rows.begin - padding; spot < rows.end + padding; ++spot) {
        const bool inside = spot >= 0 && spot < cheap_.input[2] && !(spot & shift);
        V *spread_row = spread.push(inside);
        if (inside) {
          V *row = convolver.row(spot >> shift, fill);
          const Pixels<T> g = grad.row(spot >> shift);
          const Affine<T> second = cheap_.second(block, filter);
          const Bracket<T> bracket = brackets_[block * cheap_.multiplier + filter];
          space.traffic.each(out_width, [&](int64_t w) ADDEROPS_INLINED {
            spread_row[w << shift] = row[w] =
                act.chain(g[w], second(row[w])) * second.scale - bracket(row[w] - second.mean);
          });
          if (spot >= rows.begin && spot < rows.end) {
            for (int64_t w = out_width; w % kRowTile; ++w)
              row[w] = opaque(V{});
            space.kernels.correlate(space.window.rows(), height, row, out_width, tap_sums);
          }
        }
        const int64_t h = spot - padding;
        if (h < rows.begin)
          continue;
        const V *through = space.row;

        convolve(spread.rows(), height, flipped, width, space.row, space.traffic);
        if (filter > 0) {
          finish_row(h, true, [through](int64_t w) ADDEROPS_INLINED { return through[w]; });
        } else if (cheap_.keep) {
          finish_row(h, false,
                     [through, g = direct.row(h)](int64_t w) ADDEROPS_INLINED { return through[w] + g[w]; });
        } else {
          const Pixels<T> to = result.row(h);
          space.traffic.each(width, [&](int64_t w) ADDEROPS_INLINED { to.set(w, through[w]); });
        }
      }
      for (int64_t tap = 0; tap < taps; ++tap)
        weight_sums[filter * taps + tap] += tap_sums[tap];
    }
    sums.add(tile_sums);
  }

  // A sweep leaves the gradient of the convolution in a buffer with a border of zeros. Then each pixel's 3x3
  // neighbours in that give both its own gradient and its share of the weight's.
  __attribute__((noinline)) NormSums<T> propagate_sweeping(Tile tile, Range sources, const Strip<T> &x,
                                                           const Strip<T> &direct, const Strip<T> &grad,
                                                           const Strip<T> &result, V *weight_sums,
                                                           Workspace<T> &space) const {
    const int64_t block = tile.block;
    const Range rows = tile.rows;
    const int64_t width = cheap_.input[3], pitch = width + 1;
    const Clamp<T> act(cheap_.activation);
    V *const buffer = space.staging[4].template get<V>((rows.size() + 2) * pitch);
    const auto buffer_row = [=, top = rows.begin - 1](int64_t h) { return buffer + (h - top) * pitch; };
    for (int64_t h = rows.begin - 1; h <= rows.end; ++h)
      for (int64_t w = h < sources.begin || h >= sources.end ? 0 : width; w <= width; ++w)
        buffer_row(h)[w] = opaque(V{});
    const Affine<T> second = cheap_.second(block, 0);
    const Bracket<T> bracket = brackets_[block];
    each_group(sources, [&](auto count, int64_t h) ADDEROPS_INLINED {
      const Plane<T> g = grad.plane(h);
      V *const to = buffer_row(h);
      sweep<count>(
          cheap_, block, x, h, act, space.traffic, kIgnore, [&](int r, int64_t w, V raw) ADDEROPS_INLINED {
            to[r * pitch + w] = act.chain(g(r, w), second(raw)) * second.scale - bracket(raw - second.mean);
          });
    });

    const Affine<T> first = cheap_.first(block);
    const T *taps = cheap_.weights(block, 0);
    NormSums<T> sums;
    for (int64_t h = rows.begin; h < rows.end; ++h) {
      const Pixels<T> from = x.row(h), g = direct.row(h), to = result.row(h);
      const V *lowest = buffer_row(h + 1);
      V near[9], tap_sums[9]; // in the order of the taps that meet them
      ADDEROPS_UNROLL
      for (int tap = 0; tap < 9; ++tap)
        tap_sums[tap] = V{}, near[tap] = tap % 3 ? V{} : lowest[-tap / 3 * pitch];
      NormSums<T> row_sums;
      space.traffic.each(width, [&](int64_t w) ADDEROPS_INLINED {
        const V value = from[w], normed = first(value), y = act(normed);
        V through[3] = {g[w], V{}, V{}};
        ADDEROPS_UNROLL
        for (int tap = 8; tap >= 0; --tap) {
          near[tap] = tap % 3 ? near[tap - 1] : lowest[w + 1 - tap / 3 * pitch];
          tap_sums[tap] += near[tap] * y;
          through[tap / 3] += near[tap] * load(taps + tap * kLanes<T>);
        }
        const V chained = act.chain(through[0] + through[1] + through[2], normed);
        row_sums.add(chained, value - first.mean);
        to.set(w, chained * first.scale);
      });
      sums.add(row_sums);
      ADDEROPS_UNROLL
      for (int tap = 0; tap < 9; ++tap)
        weight_sums[tap] += tap_sums[tap];
    }
    return sums;
  }

  void subtract(const std::vector<Bracket<T>> &brackets, const Tiling<T> &tiling) const {
    tiling.run({{input_, result_}, {}, 2}, [&](Tile tile, int64_t, const Maps<T> &, Workspace<T> &space) {
      const int64_t n = tile.sample, block = tile.block;
      const Range rows = tile.rows;
      const int64_t width = cheap_.input[3];
      const Strip<T> x(input_, n, cheap_.primary(block), rows, width, kRead, space.staging[0]);
      const Strip<T> result(result_, n, cheap_.primary(block), rows, width, Strip<T>::kUpdate,
                            space.staging[1]);
      const Bracket<T> bracket = brackets[block];
      const V mean = cheap_.first(block).mean;
      for (int64_t h = rows.begin; h < rows.end; ++h) {

        const Pixels<T> from = x.row(h), to = result.row(h);
        V *row = space.row;
        space.traffic.each(width,
                           [&](int64_t w) ADDEROPS_INLINED { row[w] = to[w] - bracket(from[w] - mean); });
        // A load that overlaps the masked store before it would wait for that, so the stores come last.
        space.traffic.each(width, [&](int64_t w) ADDEROPS_INLINED { to.set(w, row[w]); });
      }
    });
  }

  const Cheap<T> &cheap_;
  const adderops_ghost_tensors &tensors_;
  const adderops_runtime &runtime_;
  const Maps<T> input_, grad_, result_;
  const int64_t filters_;
  std::vector<Bracket<T>> brackets_; // of the second norm
};

} // namespace
} // namespace adderops::ghost

const char *adderops_ghost_backward(const adderops_ghost *geometry, const adderops_ghost_tensors *tensors,
                                    const adderops_runtime *runtime) {
  using namespace adderops;
  return dispatch(geometry->dtype, [&]<class T>(T) {
    thread_local Scratch packed;
    const ghost::Cheap<T> cheap(*geometry, packed);
    cheap.pack(*tensors);
    ghost::Backward<T>(cheap, *tensors, *runtime).run();
  });
}
