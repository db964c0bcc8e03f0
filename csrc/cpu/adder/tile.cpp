#include "tile.h"

#include "cpu/simd.h"

namespace adderops {

template <class T>
void Tile<T>::lay_out(const Box &box, const Stencil &stencil, const Planes &rows, const Planes &columns) {
  constexpr int64_t L = kLanes<T>;
  const Axis &y = stencil.rows, &x = stencil.columns;
  const int64_t images = box.images.size(), pitch = columns.pitch(box.columns), row_pitch = images * pitch;
  const int64_t cells = box.rows.size() * row_pitch - pitch + box.columns.size();
  const int64_t plane_cells = round_up(cells + rows.halo * row_pitch + columns.halo, L);
  const int64_t column_planes = columns.planes.size();
  vectors = ceil_div(cells, L), source_vectors = rows.planes.size() * column_planes * plane_cells / L;

  // Cell (r, q) of the plane at `first` stands for pixel (row + r * row_step, column + (q - run.begin) *
  // step).
  const auto add_plane = [&](CellMap<T> &map, const Image &image, int64_t first, Range lines, Range run,
                             int64_t row, int64_t row_step, int64_t column) {
    for (int64_t r = lines.begin; r < lines.end && run.size() > 0; ++r)
      for (int64_t n = 0; n < images; ++n)
        map.add_run(first + r * row_pitch + n * pitch + run.begin,
                    image.offset(box.images.begin + n, row + r * row_step, column), run.size());
  };

  source_map.reset(stencil.source, source_vectors * L, x.source_step);
  int64_t first = 0;
  for (const Planes::Plane &i : rows.planes)
    for (const Planes::Plane &j : columns.planes) {
      const Range run = columns.filled(j, box.columns);
      add_plane(source_map, stencil.source, first, rows.filled(i, box.rows), run,
                box.rows.begin * y.source_step + i.offset, y.source_step,
                (box.columns.begin + run.begin) * x.source_step + j.offset);
      first += plane_cells;
    }

  target_map.reset(stencil.target, y.phases.size() * x.phases.size() * vectors * L, x.target_step);
  taps.clear(), phases.clear();
  for (const Axis::Phase &row_phase : y.phases)
    for (const Axis::Phase &column_phase : x.phases) {
      add_plane(target_map, stencil.target, phases.size() * vectors * L,
                {0, std::min(box.rows.end, row_phase.targets) - box.rows.begin},
                {0, std::min(box.columns.end, column_phase.targets) - box.columns.begin},
                y.target(row_phase, box.rows.begin), y.target_step,
                x.target(column_phase, box.columns.begin));
      const int64_t begin = taps.size();
      for (const Axis::Tap &i : row_phase.taps)
        for (const Axis::Tap &j : column_phase.taps) {
          const Planes::Place row = rows.find(i.offset), column = columns.find(j.offset);
          taps.push_back({(row.plane * column_planes + column.plane) * plane_cells + row.shift * row_pitch +
                              column.shift,
                          i.weight + j.weight});
        }
      phases.push_back({begin, std::ssize(taps)});
    }
}

template struct Tile<float>;
template struct Tile<double>;

} // namespace adderops
