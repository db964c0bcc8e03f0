// The forward pass of the Ghost operator (see cheap.h): one pass for each norm that takes batch statistics,
// then one that writes the output.
//
// A tile sums its values and their squares about the mean of its first row. Tiles are merged in double by
// Chan's formula, so the variance does not cancel however far the values lie from zero.
#include "cpu/ghost/sweep.h"
#include "cpu/ghost/tiling.h"

namespace adderops::ghost {
namespace {

template <class T> struct Moments {
  using Wide = Vec<double, kLanes<T>>;
  Wide mean{}, squares{}; // of the distances from the mean
  double count = 0;

  static Moments about(Vec<T> centre, Vec<T> sum, Vec<T> squares, double count) {
    const Wide total = __builtin_convertvector(sum, Wide), shift = total * (1 / count);
    return {__builtin_convertvector(centre, Wide) + shift,
            __builtin_convertvector(squares, Wide) - total * shift, count};
  }

  void merge(const Moments &other) {
    const double share = other.count / (count + other.count);
    const Wide distance = other.mean - mean;
    mean += distance * share;
    squares += other.squares + distance * distance * (count * share);
    count += other.count;
  }
};

// `row(h)` gives something to index with a column.
template <class T, class Row>
ADDEROPS_INLINE Moments<T> measure(Range rows, int64_t width, Traffic &traffic, Row &&row) {
  using V = Vec<T>;
  V centre{}, sum{}, squares{};
  for (int64_t h = rows.begin; h < rows.end; ++h) {
    const auto values = row(h);
    if (h == rows.begin) {
      for (int64_t w = 0; w < width; ++w)
        centre += values[w];
      centre *= T(1) / width;
    }
    V row_sum{}, even{}, odd{};
    int64_t w = 0;
    for (; w + 1 < width; w += 2) {
      if (w % Traffic::kStepPixels == 0)
        traffic.step();
      const V a = values[w] - centre, b = values[w + 1] - centre;
      row_sum += a + b, even += a * a, odd += b * b;
    }
    if (w < width) {
      const V a = values[w] - centre;
      row_sum += a, even += a * a;
    }
    sum += row_sum, squares += even + odd;
  }
  return Moments<T>::about(centre, sum, squares, rows.size() * width);
}

// The same for a sweep, which cannot look at a row twice. `centre` is the mean of the tiles before.
template <class T>
__attribute__((noinline)) Moments<T> measure_sweeping(const Cheap<T> &cheap, Tile tile, const Strip<T> &x,
                                                      Vec<T> centre, Traffic &traffic) {
  using V = Vec<T>;
  V sum{}, squares{};
  each_group(tile.rows, [&](auto count, int64_t h) ADDEROPS_INLINED {
    V group_sum{}, group_squares{};
    sweep<count>(cheap, tile.block, x, h, Clamp<T>(cheap.activation), traffic, kIgnore,
                 [&](int, int64_t, V raw) ADDEROPS_INLINED {
                   group_sum += raw - centre, group_squares += (raw - centre) * (raw - centre);
                 });
    sum += group_sum, squares += group_squares;
  });
  return Moments<T>::about(centre, sum, squares, tile.rows.size() * cheap.output[3]);
}

// Fills a norm's mean and variance.
template <class T>
void measure_norm(const Cheap<T> &cheap, int which, const Maps<T> &input, const adderops_norm &norm,
                  const Tiling<T> &tiling) {
  const int64_t filters = which ? cheap.multiplier : 1, each = cheap.blocks() * filters;
  std::vector<Moments<T>> partial(tiling.slices() * each);
  const Pass<T> pass{{input}, {}, which ? row_loops(cheap) : 1};
  tiling.run(pass, [&](Tile tile, int64_t slice, const Maps<T> &, Workspace<T> &space) {
    const Strip<T> x(input, tile.sample, cheap.primary(tile.block),
                     which ? cheap.reach(tile.rows) : tile.rows, cheap.input[3], Strip<T>::kRead,
                     space.staging[0]);
    Moments<T> *moments = &partial[slice * each + tile.block * filters];
    if (which == 0)
      return moments->merge(
          measure<T>(tile.rows, cheap.input[3], space.traffic, [&](int64_t h) { return x.row(h); }));
    if (can_sweep(cheap) && moments->count)
      return moments->merge(
          measure_sweeping(cheap, tile, x, __builtin_convertvector(moments->mean, Vec<T>), space.traffic));
    with_activation<T>(cheap.activation, [&](const auto &act) {
      const auto fill = primary_rows(cheap, tile.block, x, act, space.traffic);
      for (int64_t filter = 0; filter < filters; ++filter) {
        Convolver<T> convolver(cheap, tile.block, filter, tile.rows.begin, space);
        moments[filter].merge(measure<T>(tile.rows, cheap.output[3], space.traffic,
                                         [&](int64_t h) { return convolver.row(h, fill); }));
      }
    });
  });
  for (int64_t index = 0; index < each; ++index) {
    Moments<T> total;
    for (int64_t slice = 0; slice < tiling.slices(); ++slice)
      total.merge(partial[slice * each + index]);
    const Lanes lanes = which ? cheap.cheap(index / filters, index % filters) : cheap.primary(index);
    const Vec<T> var = __builtin_convertvector(total.squares * (1 / total.count), Vec<T>);
    write_lanes<T>(__builtin_convertvector(total.mean, Vec<T>), lanes, norm.mean);
    write_lanes<T>(max(Vec<T>{}, var), lanes, norm.var);
  }
}

// out[w] = value(w) + residual[w]
template <class T, class Value>
ADDEROPS_INLINE void write_row(const Pixels<T> out, const Pixels<T> residual, int64_t width, Traffic &traffic,
                               const Value value) {
  if (residual.count)
    traffic.each(width, [&](int64_t w) ADDEROPS_INLINED { out.set(w, value(w) + residual[w]); });
  else
    traffic.each(width, [&](int64_t w) ADDEROPS_INLINED { out.set(w, value(w)); });
}

template <class T>
__attribute__((noinline)) void
write_sweeping(const Cheap<T> &cheap, Tile tile, const Strip<T> &x, const Strip<T> &y,
               const Strip<T> &y_residual, const Strip<T> &z, const Strip<T> &z_residual, Traffic &traffic) {
  using V = Vec<T>;
  const Clamp<T> act(cheap.activation);
  const Affine<T> second = cheap.second(tile.block, 0);
  const bool adding = !y_residual.empty();
  const auto writer = [adding](const Plane<T> out, const Plane<T> residual) {
    return [=](int r, int64_t w, V value)
               ADDEROPS_INLINED { out[r].set(w, adding ? value + residual(r, w) : value); };
  };
  each_group(tile.rows, [&](auto count, int64_t h) ADDEROPS_INLINED {
    const auto write_z = writer(z.plane(h), z_residual.plane(h));
    sweep<count>(cheap, tile.block, x, h, act, traffic, writer(y.plane(h), y_residual.plane(h)),
                 [&](int r, int64_t w, V raw) ADDEROPS_INLINED { write_z(r, w, act(second(raw))); });
  });
}

template <class T>
void forward(const adderops_ghost &geometry, const adderops_ghost_tensors &tensors,
             const adderops_runtime &runtime) {
  thread_local Scratch packed;
  const Cheap<T> cheap(geometry, packed);
  const auto input = Maps<T>::dense(tensors.input, cheap.input, cheap.channels_last);
  const auto residual = Maps<T>::dense(tensors.residual, cheap.output, cheap.channels_last);
  const auto output = Maps<T>::dense(tensors.output, cheap.output, cheap.channels_last);
  const Tiling<T> tiling(cheap, cheap.output, runtime);
  cheap.pack_weights(static_cast<const T *>(tensors.weight));
  for (int which : {0, 1}) {
    if (cheap.batch_statistics[which])
      measure_norm(cheap, which, input, tensors.norm[which], tiling);
    cheap.pack_norm(which, tensors.norm[which]);
  }
  auto write = write_tile<T>;
  // Planes of a few vectors would spend their time loading parameters.
  if constexpr (sizeof(T) == 4)
    if (!cheap.channels_last && can_sweep(cheap) && input.channel > 2 * kLanes<T>) {
      if (stream_planes(cheap, input, residual, output, runtime))
        return;
      write = write_planes<T>;
    }
  const Pass<T> pass{{input, residual}, output, row_loops(cheap)};
  tiling.run(pass, [&](Tile tile, int64_t, const Maps<T> &written, Workspace<T> &space) {
    write(cheap, input, residual, written, tile, space);
  });
}

} // namespace

template <class T>
void write_tile(const Cheap<T> &cheap, const Maps<T> &input, const Maps<T> &residual, const Maps<T> &output,
                Tile tile, Workspace<T> &space) {
  using V = Vec<T>;
  constexpr int kRead = Strip<T>::kRead, kWrite = Strip<T>::kWrite;
  const int64_t n = tile.sample, block = tile.block, width = cheap.output[3];
  const Range rows = tile.rows;
  const Strip<T> x(input, n, cheap.primary(block), cheap.reach(rows), cheap.input[3], kRead,
                   space.staging[0]);
  const Lanes kept = cheap.keep ? cheap.primary(block) : Lanes{};
  const Strip<T> y(output, n, kept, rows, width, kWrite, space.staging[1]);
  const Strip<T> y_residual(residual, n, kept, rows, width, kRead, space.staging[2]);
  with_activation<T>(cheap.activation, [&](const auto act) {
    const auto fill = primary_rows(cheap, block, x, act, space.traffic);
    const auto fill_and_write = [&](int64_t h, V *row) {
      write_row(y.row(h), y_residual.row(h), width, space.traffic,
                [act, row, from = x.row(h), first = cheap.first(block)](int64_t w)
                    ADDEROPS_INLINED { return row[w] = act(first(from[w])); });
    };
    for (int64_t h = rows.begin; !cheap.multiplier && h < rows.end; ++h) {

      fill_and_write(h, space.row);
    }
    for (int64_t filter = 0; filter < cheap.multiplier; ++filter) {
      const Lanes lanes = cheap.cheap_output(block, filter);
      const Strip<T> z(output, n, lanes, rows, width, kWrite, space.staging[3]);
      const Strip<T> z_residual(residual, n, lanes, rows, width, kRead, space.staging[4]);
      if (can_sweep(cheap))
        return write_sweeping(cheap, tile, x, y, y_residual, z, z_residual, space.traffic);
      const Range written = cheap.keep && filter == 0 ? rows : Range{};
      Convolver<T> convolver(cheap, block, filter, rows.begin, space);
      for (int64_t h = rows.begin; h < rows.end; ++h) {

        const V *raw = convolver.row(h, [&](int64_t source, V *row) {
          source >= written.begin &&source < written.end ? fill_and_write(source, row) : fill(source, row);
        });
        write_row(z.row(h), z_residual.row(h), width, space.traffic,
                  [act, raw, second = cheap.second(block, filter)](int64_t w)
                      ADDEROPS_INLINED { return act(second(raw[w])); });
      }
    }
  });
}

template void write_tile(const Cheap<float> &, const Maps<float> &, const Maps<float> &, const Maps<float> &,
                         Tile, Workspace<float> &);
template void write_tile(const Cheap<double> &, const Maps<double> &, const Maps<double> &,
                         const Maps<double> &, Tile, Workspace<double> &);

} // namespace adderops::ghost

const char *adderops_ghost_forward(const adderops_ghost *geometry, const adderops_ghost_tensors *tensors,
                                   const adderops_runtime *runtime) {
  return adderops::dispatch(geometry->dtype,
                            [&]<class T>(T) { adderops::ghost::forward<T>(*geometry, *tensors, *runtime); });
}
