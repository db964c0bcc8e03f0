// The backward pass of the Ghost operator (see cheap.h, and affine.h for g, d and the bracket), in up to
// three passes over the maps:
//   1. here, the sums of g and g * d for the second norm;
//   2. propagate.cpp, which goes on to the input but for the first norm's bracket;
//   3. norm.cpp, which subtracts that.
#include "cpu/ghost/backward.h"

#include "cpu/ghost/norm.h"
#include "cpu/ghost/sweep.h"

namespace adderops::ghost {
namespace {

template <class T>
__attribute__((noinline)) NormSums<T> sum_sweeping(const Cheap<T> &cheap, Tile tile, const Strip<T> &x,
                                                   const Strip<T> &grad, Traffic &traffic) {
  return sum_sweep(cheap, tile.block, x, tile.rows, traffic,
                   [act = Clamp<T>(cheap.activation), second = cheap.second(tile.block, 0),
                    g = grad.plane(tile.rows.begin), top = tile.rows.begin](
                       NormSums<T> &sums, int64_t h, int64_t w, Vec<T> raw) ADDEROPS_INLINED {
                     sums.add(act.chain(g(h - top, w), second(raw)), raw - second.mean);
                   });
}

// Adds a tile to the sums of its block's filters.
template <class T, class Activation>
void sum_tile(const Cheap<T> &cheap, const Maps<T> &input, const Maps<T> &output_grad, Tile tile,
              const Activation act, NormSums<T> *sums, Workspace<T> &space) {
  const int64_t n = tile.sample, block = tile.block, width = cheap.output[3];
  const Range rows = tile.rows;
  const Strip<T> x(input, n, cheap.primary(block), cheap.reach(rows), cheap.input[3]);
  const auto fill = primary_rows(cheap, block, x, act, space.traffic);
  for (int64_t filter = 0; filter < cheap.multiplier; ++filter) {
    const Strip<T> grad(output_grad, n, cheap.cheap_output(block, filter), rows, width);
    if (cheap.can_sweep())
      return sums->add(sum_sweeping(cheap, tile, x, grad, space.traffic));
    Convolver<T> convolver(cheap, block, filter, rows.begin, space);
    NormSums<T> tile_sums;
    for (int64_t h = rows.begin; h < rows.end; ++h) {
      const Vec<T> *raw = convolver.row(h, fill);
      const Pixels<T> g = grad.row(h);
      const Affine<T> second = cheap.second(block, filter);
      tile_sums.add(sum_row<T>(width, space.traffic, [&](NormSums<T> &row_sums, int64_t w) ADDEROPS_INLINED {
        row_sums.add(act.chain(g[w], second(raw[w])), raw[w] - second.mean);
      }));
    }
    sums[filter].add(tile_sums);
  }
}

template <class T>
void sum_second_norm(const Cheap<T> &cheap, const adderops_ghost_tensors &tensors,
                     const adderops_runtime &runtime) {
  const Maps<T> input = cheap.maps(tensors.input, cheap.input),
                grad = cheap.maps(tensors.output, cheap.output);
  const Tiling tiling(cheap.job(cheap.output, true), runtime);
  std::vector<NormSums<T>> sums(tiling.slices() * cheap.blocks() * cheap.multiplier);
  each_tile(cheap, tiling, {{input, grad}, {}, cheap.row_steps()},
            [&](Tile tile, const Walk<T> &walk, Workspace<T> &space) {
              NormSums<T> *own = &sums[(walk.slice * cheap.blocks() + tile.block) * cheap.multiplier];
              with_activation<T>(cheap.activation, [&](const auto act) {
                sum_tile(cheap, input, grad, tile, act, own, space);
              });
            });
  write_norm_grad(cheap, tensors, 1, sums);
}

template <class T>
void backward(const adderops_ghost &ghost, const adderops_ghost_tensors &tensors,
              const adderops_runtime &runtime) {
  const FirstNorm<T> first{ghost, tensors, runtime};
  if (!ghost.multiplier)
    return first.backward();
  Buffer packed;
  const Cheap<T> cheap(ghost, packed);
  cheap.pack(tensors);
  if (tensors.norm_grad[1].weight)
    sum_second_norm(cheap, tensors, runtime);
  const Maps<T> result = tensors.workspace ? Maps<T>::dense(tensors.workspace, cheap.input,
                                                            cheap.channels_last, ADDEROPS_FLOAT32)
                                           : cheap.maps(tensors.input_grad, cheap.input);
  propagate(cheap, tensors, result, runtime);
  if (cheap.batch_statistics[0])
    first.subtract_bracket(result.at(0, 0, 0));
}

} // namespace
} // namespace adderops::ghost

const char *adderops_ghost_backward(const adderops_ghost *ghost, const adderops_ghost_tensors *tensors,
                                    const adderops_runtime *runtime) {
  using namespace adderops::ghost;
  return with_precision(ghost->dtype, [&]<class T>(T) { backward<T>(*ghost, *tensors, *runtime); });
}
