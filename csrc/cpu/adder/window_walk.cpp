#include "window_walk.h"

namespace adderops {
namespace {

// What a tile touches, so that it and the next fit the second-level cache with room to spare.
constexpr int64_t kTileBytes = 256 << 10;
// Enough pixels to repay a visit to the weights, and few enough to keep their list in the first-level cache.
constexpr int64_t kMinPixels = 128, kMaxPixels = 1024;
// Tiles keep several rows, so that the rows above and below are a small part of what they read.
constexpr int64_t kMinRows = 8;
constexpr double kMaxCopyBytes = 4 << 20, kCopyVectorCycles = 5;

} // namespace

template <class T>
WindowWalk<T>::WindowWalk(const Conv &conv, const Stencil &stencil, const T *source, int64_t tiles)
    : conv_(conv), stencil_(stencil), source_(source),
      first_tap_{stencil.rows.reach({0, 1}).begin, stencil.columns.reach({0, 1}).begin},
      grid_{{conv.batch, stencil.rows.targets, stencil.columns.targets}, {}} {
  const auto [images, rows, columns] = grid_.sizes;
  const double bytes =
      sizeof(T) * (conv.input.elements(1) + conv.output.elements(1)) / double(rows * columns);
  const int64_t pixels =
      std::clamp(std::min(int64_t(kTileBytes / bytes), ceil_div(images * rows * columns, tiles)), kMinPixels,
                 kMaxPixels);
  const int64_t min_rows = std::min(rows, stencil.rows.reach({0, 1}).size() > 1 ? kMinRows : 1);
  grid_.parts[2] = ceil_div(columns, pixels / min_rows);
  const int64_t lines = pixels / ceil_div(columns, grid_.parts[2]);
  grid_.parts[1] = ceil_div(rows, lines);
  grid_.parts[0] = ceil_div(images, std::max<int64_t>(1, lines / rows));
}

template <class T> double WindowWalk<T>::copy_cycles() const {
  const Axis &y = stencil_.rows, &x = stencil_.columns;
  const Box box = grid_.box(0);
  const double bytes = 1.0 * sizeof(T) * stencil_.source.channels * box.images.size() *
                       y.reach(box.rows).size() * x.reach(box.columns).size();
  if (bytes > kMaxCopyBytes || !(stencil_.source.channels_last() || stencil_.source.channels == 1))
    return INFINITY;
  const auto inner_share = [](const Axis &axis, int64_t parts) {
    const Range all = axis.reach({0, axis.targets});
    return std::max(0.0, 1 - ((all.begin < 0) + (all.end > axis.sources)) / double(parts));
  };
  const double copied = 1 - inner_share(y, grid_.parts[1]) * inner_share(x, grid_.parts[2]);
  return copied * bytes / kVectorBytes * kCopyVectorCycles /
         (box.images.size() * box.rows.size() * box.columns.size());
}

template <class T>
WindowWalk<T>::Tile::Tile(const WindowWalk &walk, int64_t index, Workspace &work)
    : walk_(walk), index_(index), box_(walk.grid_.box(index)), work_(work) {
  const Image &image = walk.stencil_.source;
  const Range rows = walk.stencil_.rows.reach(box_.rows), columns = walk.stencil_.columns.reach(box_.columns);
  if (rows.begin < 0 || rows.end > image.size[0] || columns.begin < 0 || columns.end > image.size[1] ||
      image.offset(box_.images.end - 1, rows.end - 1, columns.end - 1) + image.channels + kLanes<T> >
          image.elements(walk.conv_.batch)) {
    copy_with_padding(rows, columns);
    return;
  }
  source_ = walk.source_ + image.offset(box_.images.begin, rows.begin, columns.begin);
  strides_[0] = image.batch_stride, strides_[1] = image.stride[0], strides_[2] = image.channels;
}

template <class T> void WindowWalk<T>::Tile::copy_with_padding(Range rows, Range columns) {
  const Image &image = walk_.stencil_.source;
  strides_[2] = image.channels, strides_[1] = columns.size() * strides_[2],
  strides_[0] = rows.size() * strides_[1];
  T *to = work_.copy.template get<T>(box_.images.size() * strides_[0] + kLanes<T>);
  source_ = to;
  const Range inside = walk_.stencil_.source_box(box_).columns;
  const int64_t before = (inside.begin - columns.begin) * image.channels,
                count = inside.size() * image.channels;
  for (int64_t n = box_.images.begin; n < box_.images.end; ++n)
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      T *end = to + strides_[1];
      if (0 <= row && row < image.size[0] && count > 0)
        to = std::copy_n(walk_.source_ + image.offset(n, row, inside.begin), count,
                         std::fill_n(to, before, T(0)));
      std::fill(to, end, T(0));
      to = end;
    }
  store(to, Vec<T>{});
}

template <class T>
std::span<const Pixel> WindowWalk<T>::Tile::pixels(const Axis::Phase &rows,
                                                   const Axis::Phase &columns) const {
  const auto &[y, x, source, target] = walk_.stencil_;
  const int64_t height = std::min(box_.rows.end, rows.targets) - box_.rows.begin,
                width = std::min(box_.columns.end, columns.targets) - box_.columns.begin;
  const int64_t source_step = x.source_step * strides_[2], target_step = x.target_step * target.stride[1];
  Pixel *first = work_.pixels.template get<Pixel>(box_.images.size() * height * width), *pixel = first;
  for (int64_t n = 0; n < box_.images.size(); ++n)
    for (int64_t r = 0; r < height; ++r) {
      const Pixel line{n * strides_[0] + r * y.source_step * strides_[1],
                       target.offset(box_.images.begin + n, y.target(rows, box_.rows.begin + r),
                                     x.target(columns, box_.columns.begin))};
      for (int64_t q = 0; q < width; ++q)
        *pixel++ = {line.source + q * source_step, line.target + q * target_step};
    }
  return {first, pixel};
}

template <class T>
void WindowWalk<T>::Tile::look_ahead(std::initializer_list<const T *> targets, int64_t work) const {
  const Stencil &stencil = walk_.stencil_;
  work_.ahead.clear();
  if (index_ + 1 == walk_.tiles() || !Lookahead::pays(walk_.conv_, sizeof(T)))
    return;
  const Box next = walk_.grid_.box(index_ + 1);
  work_.ahead.add(walk_.source_, stencil.source, stencil.source_box(next), {0, stencil.source.channels});
  for (const T *tensor : targets)
    work_.ahead.add(tensor, stencil.target, stencil.target_box(next), {0, stencil.target.channels});
  work_.ahead.pace(box_.images.size() * box_.rows.size() * box_.columns.size() * work);
}

template class WindowWalk<float>;
template class WindowWalk<double>;

} // namespace adderops
