// The pass of the Ghost operator (see cheap.h) that writes its output.
#include "cpu/ghost/output.h"

#include "cpu/ghost/sweep.h"

namespace adderops::ghost {
namespace {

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

} // namespace

template <class T>
void write_tile(const Cheap<T> &cheap, const Maps<T> &input, const Maps<T> &residual, const Maps<T> &output,
                Tile tile, Workspace<T> &space) {
  using V = Vec<T>;
  const int64_t n = tile.sample, block = tile.block, width = cheap.output[3];
  const Range rows = tile.rows;
  const Strip<T> x(input, n, cheap.primary(block), cheap.reach(rows), cheap.input[3]);
  const Lanes kept = cheap.keep ? cheap.primary(block) : Lanes{};
  const Strip<T> y(output, n, kept, rows, width, Access::kWrite);
  const Strip<T> y_residual(residual, n, kept, rows, width);
  with_activation<T>(cheap.activation, [&](const auto act) {
    const auto fill = primary_rows(cheap, block, x, act, space.traffic);
    const auto fill_and_write = [&](int64_t h, V *row) {
      write_row(y.row(h), y_residual.row(h), width, space.traffic,
                [act, row, from = x.row(h), first = cheap.first(block)](int64_t w)
                    ADDEROPS_INLINED { return row[w] = act(first(from[w])); });
    };
    for (int64_t h = rows.begin; !cheap.multiplier && h < rows.end; ++h)
      fill_and_write(h, space.row);
    for (int64_t filter = 0; filter < cheap.multiplier; ++filter) {
      const Lanes lanes = cheap.cheap_output(block, filter);
      const Strip<T> z(output, n, lanes, rows, width, Access::kWrite);
      const Strip<T> z_residual(residual, n, lanes, rows, width);
      if (cheap.can_sweep())
        return write_sweeping(cheap, tile, x, y, y_residual, z, z_residual, space.traffic);
      const Range written = cheap.keep && filter == 0 ? rows : Range{};
      Convolver<T> convolver(cheap, block, filter, rows.begin, space);
      for (int64_t h = rows.begin; h < rows.end; ++h) {
        const V *raw = convolver.row(h, [&](int64_t source, V *row) {
          if (source >= written.begin && source < written.end)
            fill_and_write(source, row);
          else
            fill(source, row);
        });
        write_row(z.row(h), z_residual.row(h), width, space.traffic,
                  [act, raw, second = cheap.second(block, filter)](int64_t w)
                      ADDEROPS_INLINED { return act(second(raw[w])); });
      }
    }
  });
}

template <class T>
void write_output(const Cheap<T> &cheap, const Maps<T> &input, const Maps<T> &residual, const Maps<T> &output,
                  const adderops_runtime &runtime) {
  auto write = write_tile<T>;
  if constexpr (sizeof(T) == 4)
    if (suits_planes(cheap, input, residual, output)) {
      if (stream_planes(cheap, input, residual, output, runtime))
        return;
      write = write_planes;
    }
  each_tile(cheap, Tiling(cheap.job(cheap.output, false), runtime),
            {{input, residual}, output, output_steps(cheap, write != write_tile<T>)},
            [&](Tile tile, const Walk<T> &walk, Workspace<T> &space) {
              write(cheap, input, residual, walk.written, tile, space);
            });
}

template void write_output(const Cheap<float> &, const Maps<float> &, const Maps<float> &,
                           const Maps<float> &, const adderops_runtime &);
template void write_output(const Cheap<double> &, const Maps<double> &, const Maps<double> &,
                           const Maps<double> &, const adderops_runtime &);
template void write_tile(const Cheap<float> &, const Maps<float> &, const Maps<float> &, const Maps<float> &,
                         Tile, Workspace<float> &);
template void write_tile(const Cheap<double> &, const Maps<double> &, const Maps<double> &,
                         const Maps<double> &, Tile, Workspace<double> &);

} // namespace adderops::ghost
