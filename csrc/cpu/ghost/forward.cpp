// The forward pass of the Ghost operator (see cheap.h): one pass for each norm that takes batch statistics,
// then one that writes the output. The second norm's is here.
//
// A tile sums its values and their squares about a mean nearby. Tiles are merged in double by Chan's formula,
// so the variance does not cancel however far the values lie from zero.
#include <numeric>

#include "cpu/ghost/norm.h"
#include "cpu/ghost/output.h"
#include "cpu/ghost/running.h"
#include "cpu/ghost/sweep.h"

namespace adderops::ghost {
namespace {

template <class T> struct Moments {
  using Wide = Vec<double, kLanes<T>>;
  Wide mean{}, squares{}; // of the distances from the mean
  double count = 0;

  static Moments about(Vec<T> centre, const NormSums<T> &sums, double count) {
    const Wide total = __builtin_convertvector(sums.total, Wide), shift = total * (1 / count);
    return {__builtin_convertvector(centre, Wide) + shift,
            __builtin_convertvector(sums.along, Wide) - total * shift, count};
  }

  void merge(const Moments &other) {
    const double share = other.count / (count + other.count);
    const Wide distance = other.mean - mean;
    mean += distance * share;
    squares += other.squares + distance * distance * (count * share);
    count += other.count;
  }
};

// About the mean of a first stretch, which is taken afresh for every kStretch values or so.
template <class T, class Row>
ADDEROPS_INLINE void measure(Range rows, int64_t width, Moments<T> &moments, const Row &row) {
  using V = Vec<T>;
  V centre{};
  NormSums<T> sums;
  int64_t count = 0;
  for (int64_t h = rows.begin; h < rows.end; ++h) {
    const V *values = row(h);
    each_stretch(width, [&](Range columns) ADDEROPS_INLINED {
      if (!count)
        centre = std::accumulate(values + columns.begin, values + columns.end, V{}) / T(columns.size());
      NormSums<T> even, odd;
      int64_t w = columns.begin;
      for (; w + 1 < columns.end; w += 2) {
        even.add(values[w] - centre, values[w] - centre);
        odd.add(values[w + 1] - centre, values[w + 1] - centre);
      }
      if (w < columns.end)
        even.add(values[w] - centre, values[w] - centre);
      even.add(odd), sums.add(even), count += columns.size();
      if (count >= kStretch || (h + 1 == rows.end && columns.end == width))
        moments.merge(Moments<T>::about(centre, std::exchange(sums, {}), std::exchange(count, 0)));
    });
  }
}

// A sweep cannot look at a row twice, so it is given the centre.
template <class T>
__attribute__((noinline)) Moments<T> measure_sweeping(const Cheap<T> &cheap, int64_t block, const Strip<T> &x,
                                                      Range rows, const Moments<T> &nearby,
                                                      Traffic &traffic) {
  const Vec<T> centre = __builtin_convertvector(nearby.mean, Vec<T>);
  const NormSums<T> sums = sum_sweep(cheap, block, x, rows, traffic,
                                     [centre](NormSums<T> &sums, int64_t, int64_t, Vec<T> raw)
                                         ADDEROPS_INLINED { sums.add(raw - centre, raw - centre); });
  return Moments<T>::about(centre, sums, rows.size() * cheap.output[3]);
}

// Adds a tile to the moments of its block's filters.
template <class T>
void measure_tile(const Cheap<T> &cheap, const Maps<T> &input, Tile tile, Moments<T> *moments,
                  Workspace<T> &space) {
  const Strip<T> x(input, tile.sample, cheap.primary(tile.block), cheap.reach(tile.rows), cheap.input[3]);
  if (cheap.can_sweep()) {
    const int64_t middle = std::midpoint(tile.rows.begin, tile.rows.end);
    const Moments<T> nearby =
        moments->count ? *moments
                       : measure_sweeping<T>(cheap, tile.block, x, {middle, middle + 1}, {}, space.traffic);
    return moments->merge(measure_sweeping(cheap, tile.block, x, tile.rows, nearby, space.traffic));
  }
  with_activation<T>(cheap.activation, [&](const auto &act) {
    const auto fill = primary_rows(cheap, tile.block, x, act, space.traffic);
    for (int64_t filter = 0; filter < cheap.multiplier; ++filter) {
      Convolver<T> convolver(cheap, tile.block, filter, tile.rows.begin, space);
      measure(tile.rows, cheap.output[3], moments[filter], [&](int64_t h) { return convolver.row(h, fill); });
    }
  });
}

// Fills the second norm's mean and variance.
template <class T>
void measure_second_norm(const Cheap<T> &cheap, const Maps<T> &input, const adderops_norm &norm,
                         const adderops_runtime &runtime) {
  const Tiling tiling(cheap.job(cheap.output, true), runtime);
  const int64_t each = cheap.blocks() * cheap.multiplier;
  std::vector<Moments<T>> partial(tiling.slices() * each);
  each_tile(cheap, tiling, {{input}, {}, cheap.row_steps()},
            [&](Tile tile, const Walk<T> &walk, Workspace<T> &space) {
              measure_tile(cheap, input, tile, &partial[walk.slice * each + tile.block * cheap.multiplier],
                           space);
            });
  for (int64_t index = 0; index < each; ++index) {
    Moments<T> total;
    for (int64_t slice = 0; slice < tiling.slices(); ++slice)
      total.merge(partial[slice * each + index]);
    const Lanes lanes = cheap.cheap(index / cheap.multiplier, index % cheap.multiplier);
    const Vec<T> var = __builtin_convertvector(total.squares * (1 / total.count), Vec<T>);
    write_lanes<T>(__builtin_convertvector(total.mean, Vec<T>), lanes, norm.mean);
    write_lanes<T>(max(Vec<T>{}, var), lanes, norm.var);
  }
}

template <class T>
void forward(const adderops_ghost &ghost, const adderops_ghost_tensors &tensors,
             const adderops_runtime &runtime) {
  const FirstNorm<T> first{ghost, tensors, runtime};
  if (ghost.batch_statistics[0])
    first.measure();
  if (!ghost.multiplier)
    return first.forward();
  Buffer packed;
  const Cheap<T> cheap(ghost, packed);
  const Maps<T> input = cheap.maps(tensors.input, cheap.input);
  cheap.pack_weights(static_cast<const T *>(tensors.weight));
  cheap.pack_norm(0, tensors.norm[0]);
  if (cheap.batch_statistics[1])
    measure_second_norm(cheap, input, tensors.norm[1], runtime);
  cheap.pack_norm(1, tensors.norm[1]);
  write_output(cheap, input, cheap.maps(tensors.residual, cheap.output),
               cheap.maps(tensors.output, cheap.output), runtime);
}

} // namespace
} // namespace adderops::ghost

const char *adderops_ghost_forward(const adderops_ghost *ghost, const adderops_ghost_tensors *tensors,
                                   const adderops_runtime *runtime) {
  using namespace adderops::ghost;
  return with_precision(ghost->dtype, [&]<class T>(T) {
    forward<T>(*ghost, *tensors, *runtime);
    for (const int norm : {0, 1})
      track(*ghost, *tensors, norm);
  });
}
