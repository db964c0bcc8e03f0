#include "tile.h"

namespace adderops {

template <class T> Tile<T> &Tile<T>::of_this_thread() {
  thread_local Tile tile;
  return tile;
}

template <class T>
bool Tile<T>::lay_out(const Plan &plan, Box box, const Planes &rows, const Planes &columns,
                      const Image &source, const Image &target, int64_t weight_stride) {
  constexpr int64_t L = kLanes<T>;
  const Axis &y = *rows.axis, &x = *columns.axis;
  // The plan is for the longest phase.
  box.rows.end = std::min(box.rows.end, y.targets), box.columns.end = std::min(box.columns.end, x.targets);
  if (box.rows.size() <= 0 || box.columns.size() <= 0)
    return false;
  const int64_t images = box.images.size(), pitch = columns.pitch(box.columns), row_pitch = images * pitch;
  const int64_t cells = box.rows.size() * row_pitch - pitch + box.columns.size();
  const int64_t plane_cells = round_up(cells + rows.halo * row_pitch + columns.halo, L);
  const int64_t column_planes = columns.planes.size();
  vectors = ceil_div(cells, L), source_vectors = rows.planes.size() * column_planes * plane_cells / L;

  target_map.reset(target, vectors * L, x.target_step);
  for (int64_t r = 0; r < box.rows.size(); ++r)
    for (int64_t n = 0; n < images; ++n)
      target_map.add_run(r * row_pitch + n * pitch,
                         target.offset(box.images.begin + n,
                                       y.target_first + (box.rows.begin + r) * y.target_step,
                                       x.target_first + box.columns.begin * x.target_step),
                         box.columns.size());

  source_map.reset(source, source_vectors * L, x.source_step);
  int64_t plane = 0;
  for (const Planes::Plane &row_plane : rows.planes) {
    const Range lines = rows.filled(row_plane, box.rows);
    for (const Planes::Plane &column_plane : columns.planes) {
      const Range run = columns.filled(column_plane, box.columns);
      const int64_t column = (box.columns.begin + run.begin) * x.source_step + column_plane.offset;
      for (int64_t r = lines.begin; r < lines.end && run.size() > 0; ++r)
        for (int64_t n = 0; n < images; ++n)
          source_map.add_run(plane + r * row_pitch + n * pitch + run.begin,
                             source.offset(box.images.begin + n,
                                           (box.rows.begin + r) * y.source_step + row_plane.offset, column),
                             run.size());
      plane += plane_cells;
    }
  }

  taps = rows.taps.size() * columns.taps.size(), channel_stride_ = source.channel_stride;
  steps_.resize(plan.chunk * taps);
  Step *step = steps_.data();
  for (const Planes::Tap &i : rows.taps)
    for (const Planes::Tap &j : columns.taps)
      *step++ = {(i.plane * column_planes + j.plane) * plane_cells + i.shift * row_pitch + j.shift,
                 i.weight + j.weight};
  for (; step != steps_.data() + steps_.size(); ++step)
    *step = {step[-taps].cell + source_map.stride(), step[-taps].weight + weight_stride};
  return true;
}

template class Tile<float>;
template class Tile<double>;

} // namespace adderops
