// The forward pass of the Ghost operator (see cheap.h): one pass for each norm that takes batch statistics,
// then one that writes the output.
//
// A tile sums its values and their squares about the mean of its first row. Tiles are merged in double by
// Chan's formula, so the variance does not cancel however far the values lie from zero.
#include "cpu/ghost/cheap.h"

namespace adderops::ghost {
namespace {

template <class T> struct Moments {
  using Wide = Vec<double, kLanes<T>>;
  Wide mean{}, squares{}; // of the distances from the mean
  double count = 0;

  void merge(const Moments &other) {
    const double share = other.count / (count + other.count);
    const Wide distance = other.mean - mean;
    mean += distance * share;
    squares += other.squares + distance * distance * (count * share);
    count += other.count;
  }
};

// `row(h)` gives something to index with a column.
template <class T, class Row> ADDEROPS_INLINE Moments<T> measure(Range rows, int64_t width, Row &&row) {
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
      const V a = values[w] - centre, b = values[w + 1] - centre;
      row_sum += a + b, even += a * a, odd += b * b;
    }
    if (w < width) {
      const V a = values[w] - centre;
      row_sum += a, even += a * a;
    }
    sum += row_sum, squares += even + odd;
  }
  using Wide = Moments<T>::Wide;
  const double count = rows.size() * width;
  const Wide total = __builtin_convertvector(sum, Wide), shift = total * (1 / count);
  return {__builtin_convertvector(centre, Wide) + shift,
          __builtin_convertvector(squares, Wide) - total * shift, count};
}

// Fills a norm's mean and variance.
template <class T>
void measure_norm(const Cheap<T> &cheap, int which, const Maps<T> &input, const adderops_norm &norm,
                  const Tiling &tiling) {
  const int64_t filters = which ? cheap.multiplier : 1, each = cheap.blocks() * filters;
  std::vector<Moments<T>> partial(tiling.slices() * each);
  tiling.run([&](int64_t slice) {
    return [&, slice, space = Workspace<T>(cheap)](Tile tile) mutable {
      const Strip<T> x(input, tile.sample, cheap.primary(tile.block),
                       which ? cheap.reach(tile.rows) : tile.rows, cheap.input[3], Strip<T>::kRead,
                       space.staging[0]);
      Moments<T> *moments = &partial[slice * each + tile.block * filters];
      if (which == 0)
        return moments->merge(measure<T>(tile.rows, cheap.input[3], [&](int64_t h) { return x.row(h); }));
      with_activation<T>(cheap.activation, [&](const auto &act) {
        const auto fill = primary_rows(cheap, tile.block, x, act);
        for (int64_t filter = 0; filter < filters; ++filter) {
          Convolver<T> convolver(cheap, tile.block, filter, tile.rows.begin, space);
          moments[filter].merge(
              measure<T>(tile.rows, cheap.output[3], [&](int64_t h) { return convolver.row(h, fill); }));
        }
      });
    };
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
ADDEROPS_INLINE void write_row(const Pixels<T> out, const Pixels<T> residual, int64_t width,
                               const Value value) {
  if (residual.count)
    for (int64_t w = 0; w < width; ++w)
      out.set(w, value(w) + residual[w]);
  else
    for (int64_t w = 0; w < width; ++w)
      out.set(w, value(w));
}

template <class T>
void forward(const adderops_ghost &geometry, const adderops_ghost_tensors &tensors,
             const adderops_runtime &runtime) {
  thread_local Scratch packed;
  const Cheap<T> cheap(geometry, packed);
  const auto input = Maps<T>::dense(tensors.input, cheap.input, cheap.channels_last);
  const auto residual = Maps<T>::dense(tensors.residual, cheap.output, cheap.channels_last);
  const auto output = Maps<T>::dense(tensors.output, cheap.output, cheap.channels_last);
  const Tiling tiling(cheap, cheap.output[2], cheap.blocks(), sizeof(T), runtime);
  cheap.pack_weights(static_cast<const T *>(tensors.weight));
  for (int which : {0, 1}) {
    if (cheap.batch_statistics[which])
      measure_norm(cheap, which, input, tensors.norm[which], tiling);
    cheap.pack_norm(which, tensors.norm[which]);
  }
  tiling.run([&](int64_t) {
    return [&, space = Workspace<T>(cheap)](Tile tile) mutable {
      write_tile(cheap, input, residual, output, tile, space);
    };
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
    const auto fill = primary_rows(cheap, block, x, act);
    const auto fill_and_write = [&](int64_t h, V *row) {
      write_row(y.row(h), y_residual.row(h), width,
                [act, row, from = x.row(h), first = cheap.first(block)](int64_t w) {
                  return row[w] = act(first(from[w]));
                });
    };
    for (int64_t h = rows.begin; !cheap.multiplier && h < rows.end; ++h)
      fill_and_write(h, space.row);
    for (int64_t filter = 0; filter < cheap.multiplier; ++filter) {
      const Lanes lanes = cheap.cheap_output(block, filter);
      const Strip<T> z(output, n, lanes, rows, width, kWrite, space.staging[3]);
      const Strip<T> z_residual(residual, n, lanes, rows, width, kRead, space.staging[4]);
      const Range written = cheap.keep && filter == 0 ? rows : Range{};
      Convolver<T> convolver(cheap, block, filter, rows.begin, space);
      for (int64_t h = rows.begin; h < rows.end; ++h) {
        const V *raw = convolver.row(h, [&](int64_t source, V *row) {
          source >= written.begin &&source < written.end ? fill_and_write(source, row) : fill(source, row);
        });
        write_row(
            z.row(h), z_residual.row(h), width,
            [act, raw, second = cheap.second(block, filter)](int64_t w) { return act(second(raw[w])); });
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
