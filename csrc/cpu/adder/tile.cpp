#include "tile.h"

#include <array>

namespace adderops {

namespace {

// The number of targets along an axis, how far they reach into the padding, and whether they are its last.
std::array<int64_t, 4> shape(const Axis &axis, Range targets) {
  const Range reach = axis.reach(targets);
  return {targets.size(), std::min<int64_t>(reach.begin, 0), std::max(reach.end, axis.sources),
          targets.end == axis.targets};
}

} // namespace

template <class T>
bool Tile<T>::lay_out(const Box &box, const Box *like, const Stencil &stencil, const Planes &rows,
                      const Planes &columns, bool fused) {
  constexpr int64_t L = kLanes<T>;
  const Axis &y = stencil.rows, &x = stencil.columns;
  const Box sources = stencil.source_box(box), targets = stencil.target_box(box);
  source_origin = stencil.source.offset(box.images.begin, sources.rows.begin, sources.columns.begin);
  target_origin = stencil.target.offset(box.images.begin, targets.rows.begin, targets.columns.begin);
  if (like && like->images.size() == box.images.size() && shape(y, like->rows) == shape(y, box.rows) &&
      shape(x, like->columns) == shape(x, box.columns))
    return false;
  width = box.columns.size(), pitch = columns.pitch(box.columns);
  const int64_t images = box.images.size(), row_pitch = images * pitch;
  cells = box.rows.size() * row_pitch - pitch + box.columns.size();
  const int64_t plane_cells = round_up(cells + rows.halo * row_pitch + columns.halo, L);
  const int64_t column_planes = columns.planes.size();
  vectors = ceil_div(cells, L), source_vectors = rows.planes.size() * column_planes * plane_cells / L;

  // Cell (r, q) of the plane at `first` stands for pixel (row + r * row_step, column + (q - run.begin) *
  // step).
  const auto add_plane = [&](CellMap<T> &map, const Image &image, int64_t origin, int64_t first, Range lines,
                             Range run, int64_t row, int64_t row_step, int64_t column) {
    for (int64_t r = lines.begin; r < lines.end && run.size() > 0; ++r)
      for (int64_t n = 0; n < images; ++n)
        map.add_run(first + r * row_pitch + n * pitch + run.begin,
                    image.offset(box.images.begin + n, row + r * row_step, column) - origin, run.size());
  };

  source_map.reset(stencil.source, source_vectors * L, x.source_step, true);
  int64_t first = 0;
  for (const Planes::Plane &i : rows.planes)
    for (const Planes::Plane &j : columns.planes) {
      const Range run = columns.filled(j, box.columns);
      add_plane(source_map, stencil.source, source_origin, first, rows.filled(i, box.rows), run,
                box.rows.begin * y.source_step + i.offset, y.source_step,
                (box.columns.begin + run.begin) * x.source_step + j.offset);
      first += plane_cells;
    }

  target_map.reset(stencil.target, y.phases.size() * x.phases.size() * vectors * L, x.target_step, !fused);
  taps.clear(), phases.clear();
  for (const Axis::Phase &row_phase : y.phases)
    for (const Axis::Phase &column_phase : x.phases) {
      add_plane(target_map, stencil.target, target_origin, phases.size() * vectors * L,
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
      phases.push_back({{begin, std::ssize(taps)}, column_planes == 1 ? std::ssize(column_phase.taps) : 1});
    }
  source_cells = std::ranges::max(taps, {}, &Step::cell).cell + vectors * L;
  return true;
}

template <class T>
void Tile<T>::avoid_copies(const Stencil &stencil, int64_t images, bool of_source, bool of_target) {
  const Image &source = stencil.source;
  // Kernels may load the cells after those that they use.
  const int64_t end =
      source_origin + (source.channels - 1) * source.channel_stride + (source_vectors + 1) * kLanes<T>;
  source_map.try_in_place(of_source && end <= source.elements(images) ? source_cells : INT64_MAX);
  target_map.try_in_place(of_target ? phases.size() * vectors * kLanes<T> : INT64_MAX);
}

template struct Tile<float>;
template struct Tile<double>;

} // namespace adderops
