// The middle pass of backward.cpp. It takes the gradient through the second norm, the convolution and the
// first activation, sums the weight's gradient and the first norm's g and g * d, and writes scale * g.
#include "cpu/ghost/backward.h"
#include "cpu/ghost/sweep.h"

namespace adderops::ghost {
namespace {

template <class T> class Propagation {
  using V = Vec<T>;

public:
  Propagation(const Cheap<T> &cheap, const adderops_ghost_tensors &tensors)
      : cheap_(cheap), tensors_(tensors), input_(cheap.maps(tensors.input, cheap.input)),
        grad_(cheap.maps(tensors.output, cheap.output)) {
    for (int64_t block = 0; block < cheap.blocks(); ++block)
      for (int64_t filter = 0; filter < cheap.multiplier; ++filter)
        brackets_.push_back(Bracket<T>::of(cheap, tensors, 1, reading<T>(cheap.cheap(block, filter))));
  }

  void run(const Maps<T> &result, const adderops_runtime &runtime) const {
    const Tiling tiling(cheap_.job(cheap_.input, true), runtime);
    const int64_t taps = cheap_.taps(), blocks = cheap_.blocks(), filters = brackets_.size();
    std::vector<NormSums<T>> sums(tiling.slices() * blocks);
    std::vector<V> weight_sums(tiling.slices() * filters * taps);
    const int64_t loops = cheap_.can_sweep() ? 2 : cheap_.multiplier * (7 - 2 * cheap_.stride);
    const double steps = loops * blocks * ceil_div(cheap_.input[3], Traffic::kStepPixels);
    each_tile(cheap_, tiling, {{input_, grad_}, result, steps},
              [&](Tile tile, const Walk<T> &walk, Workspace<T> &space) {
                V *weight_sum = &weight_sums[(walk.slice * filters + tile.block * cheap_.multiplier) * taps];
                with_activation<T>(cheap_.activation, [&](const auto act) {
                  propagate_tile(tile, act, sums[walk.slice * blocks + tile.block], weight_sum, walk.written,
                                 space);
                });
              });
    for (int64_t i = weight_sums.size() - 1; i >= filters * taps; --i)
      weight_sums[i - filters * taps] += weight_sums[i];
    for (int64_t index = 0; index < filters; ++index)
      scatter<T>(Pixels<T>::of(&weight_sums[index * taps]), {tensors_.weight_grad, 0, taps, 1}, 0,
                 cheap_.cheap(index / cheap_.multiplier, index % cheap_.multiplier), {0, taps});
    if (tensors_.norm_grad[0].weight)
      write_norm_grad(cheap_, tensors_, 0, sums);
  }

private:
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
    const Strip<T> x(input_, n, lanes, cheap_.reach(sources), width);
    const Strip<T> direct(grad_, n, cheap_.keep ? lanes : Lanes{}, rows, width);
    const Strip<T> result(written, n, lanes, rows, width, Access::kWrite);
    NormSums<T> tile_sums;

    // Takes the gradient of a row of y, given by column, through the first activation and norm.
    const auto finish_row = [&](int64_t h, bool adding, const auto grad_y) ADDEROPS_INLINED {
      const Pixels<T> from = x.row(h), to = result.row(h);
      const Affine<T> first = cheap_.first(block);
      tile_sums.add(sum_row<T>(width, space.traffic, [&](NormSums<T> &sums, int64_t w) ADDEROPS_INLINED {
        const V value = from[w], g = act.chain(grad_y(w), first(value));
        sums.add(g, value - first.mean);
        to.set(w, adding ? to[w] + g * first.scale : g * first.scale);
      }));
    };
    const auto fill = primary_rows(cheap_, block, x, act, space.traffic);
    const auto convolve = RowKernels<T>::choose(cheap_.kernel[1], 1).convolve;

    for (int64_t filter = 0; filter < cheap_.multiplier; ++filter) {
      const Strip<T> grad(grad_, n, cheap_.cheap_output(block, filter), sources, out_width);
      if (cheap_.can_sweep())
        return sums.add(propagate_sweeping(tile, sources, x, direct, grad, result, weight_sums, space));
      V tap_sums[kMaxKernel * kMaxKernel];
      alignas(V) T flipped[kMaxKernel * kMaxKernel * kLanes<T>];
      for (int64_t tap = 0; tap < taps; ++tap) {
        store(flipped + (taps - 1 - tap) * kLanes<T>, load(cheap_.weights(block, filter) + tap * kLanes<T>));
        tap_sums[tap] = opaque(V{});
      }
      Convolver<T> convolver(cheap_, block, filter, sources.begin, space);
      Window<T> &spread = space.spread();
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
            each_stretch(out_width, [&](Range columns) {
              space.kernels.correlate(space.window().rows(), height, row, columns, tap_sums);
            });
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
    Buffer memory;
    V *const buffer = memory.get<V>((rows.size() + 2) * pitch);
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
      V near[9]; // in the order of the taps that meet them
      ADDEROPS_UNROLL
      for (int tap = 0; tap < 9; ++tap)
        near[tap] = tap % 3 ? V{} : lowest[-tap / 3 * pitch];
      each_stretch(width, [&](Range columns) ADDEROPS_INLINED {
        V tap_sums[9];
        ADDEROPS_UNROLL
        for (V &each : tap_sums)
          each = V{};
        NormSums<T> row_sums;
        space.traffic.each(columns, [&](int64_t w) ADDEROPS_INLINED {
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
      });
    }
    return sums;
  }

  const Cheap<T> &cheap_;
  const adderops_ghost_tensors &tensors_;
  const Maps<T> input_, grad_;
  std::vector<Bracket<T>> brackets_; // of the second norm
};

} // namespace

template <class T>
void propagate(const Cheap<T> &cheap, const adderops_ghost_tensors &tensors, const Maps<T> &result,
               const adderops_runtime &runtime) {
  Propagation<T>(cheap, tensors).run(result, runtime);
}

template void propagate(const Cheap<float> &, const adderops_ghost_tensors &, const Maps<float> &,
                        const adderops_runtime &);
template void propagate(const Cheap<double> &, const adderops_ghost_tensors &, const Maps<double> &,
                        const adderops_runtime &);

} // namespace adderops::ghost
