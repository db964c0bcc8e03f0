#include "framed_plan.h"

#include <cmath>
#include <numeric>

#include "cpu/simd.h"

namespace adderops::narrow {
namespace {

// The vectors in a job's frames: sized to about the first-level cache, or to the second where halos are
// large.
constexpr int64_t kNearCells = (64 << 10) / kVectorBytes, kFarCells = (256 << 10) / kVectorBytes;
// Of a pixel in a channels-last slab: a long run in memory, whose unit still fits the second-level cache.
constexpr int64_t kSlabBytes = 1024;

// Rough cycles: of a term, of moving a vector to or from a frame, of a frame's vector beyond the first-level
// cache, and of starting a job.
constexpr double kTermCycles = 0.85, kCopyCycles = 1.5, kTransposeCycles = 3, kFarCycles = 1.5,
                 kJobCycles = 150;

} // namespace

bool FramedPlan::fits(const Conv &conv) {
  double cells = std::max(conv.in_channels, conv.out_channels);
  for (int axis : {0, 1})
    cells *= double(conv.weight.size[axis] - 1) * conv.dilation[axis] + conv.stride[axis];
  return cells <= 2048;
}

FramedPlan::FramedPlan(const Conv &conv, const Stencil &of, int64_t lanes, int64_t threads)
    : stencil(of), group_sources(of.source.channels / conv.groups),
      group_targets(of.target.channels / conv.groups),
      ring(std::gcd(std::gcd(group_sources, group_targets), lanes)), planes(group_sources / ring),
      sizes{conv.batch, ceil_div(of.target.size[0], of.rows.target_step),
            ceil_div(of.target.size[1], of.columns.target_step)} {
  choose_width(conv, lanes);
  choose_box(conv, lanes);
  for (int axis : {0, 1, 2})
    parts[axis] = ceil_div(sizes[axis], extents[axis]);
  rounds = ceil_div(parts[0] * parts[1] * parts[2], slots);
  choose_slab(threads);
}

void FramedPlan::choose_width(const Conv &conv, int64_t lanes) {
  const int64_t channels = stencil.target.channels;
  const double terms = kTermCycles * group_sources * conv.weight.pixels();
  const auto cycles = [&](int64_t each) {
    // Transposing fills all slots at once, but channels-last pixels are copied slot by slot.
    const auto moving = [&](const Image &image) {
      return image.channels_last() ? kCopyCycles * (lanes / each) : kTransposeCycles;
    };
    const double cost = terms + planes * moving(stencil.source) + moving(stencil.target);
    return cost * ceil_div(channels, each) / (lanes / each);
  };
  // Slots need smaller boxes, so they have to gain something.
  constexpr double kLeastGain = 1.12;
  width = lanes;
  for (const int64_t narrow : {channels, std::gcd(channels, lanes)})
    if (2 * narrow <= lanes && kLeastGain * cycles(narrow) < cycles(width))
      width = narrow;
  slots = lanes / width, blocks = ceil_div(channels, width);
}

void FramedPlan::choose_box(const Conv &conv, int64_t lanes) {
  const Axis &y = stencil.rows, &x = stencil.columns;
  const int64_t phases = y.target_step * x.target_step, halo = y.reach({0, 1}).size() - y.source_step;
  const int64_t most = ceil_div(sizes[0] * sizes[1] * sizes[2], slots);
  const auto evenly = [&](int axis, int64_t limit) {
    return ceil_div(sizes[axis], ceil_div(sizes[axis], std::max<int64_t>(limit, 1)));
  };
  const auto moving = [&](const Image &image, int64_t rows, int64_t columns) {
    rows = std::min(rows, image.size[0]), columns = std::min(columns, image.size[1]);
    if (image.channels_last())
      return kCopyCycles * rows * columns;
    return kTransposeCycles *
           (columns == image.size[1] ? round_up(rows * columns, lanes) : rows * round_up(columns, lanes));
  };
  double least = INFINITY;
  for (const int64_t budget : {kNearCells, kFarCells})
    for (int64_t limit = std::min({sizes[2], most, budget}); limit > 0; limit = limit * 2 / 3) {
      const int64_t columns = evenly(2, limit), pitch = x.reach({0, columns}).size();
      const int64_t fixed = planes * halo * pitch,
                    per_row = planes * y.source_step * pitch + phases * columns;
      const int64_t rows = evenly(1, std::min((budget - fixed) / per_row, most / columns));
      const int64_t cells = fixed + rows * per_row;
      const bool whole = rows == sizes[1] && columns == sizes[2];
      const int64_t images = whole ? evenly(0, std::min(kNearCells / cells, most / (rows * columns))) : 1;
      const double each = planes * moving(stencil.source, rows * y.source_step + halo, pitch) +
                          moving(stencil.target, rows * y.target_step, columns * x.target_step) +
                          kTermCycles * group_sources * conv.weight.pixels() * rows * columns +
                          (cells > kNearCells ? kFarCycles * cells : 0);
      const int64_t boxes =
          ceil_div(sizes[0], images) * ceil_div(sizes[1], rows) * ceil_div(sizes[2], columns);
      const double cycles = (each * images + kJobCycles) * ceil_div(boxes, slots);
      if (cycles < least && (cells <= kFarCells || columns == 1))
        least = cycles, extents[0] = images, extents[1] = rows, extents[2] = columns;
      if (whole && cells <= kNearCells)
        return;
      if (rows == sizes[1] && cells <= budget)
        break;
      limit = columns;
    }
}

void FramedPlan::choose_slab(int64_t threads) {
  // Small contiguous planes follow each other in memory. Larger ones are best finished one by one.
  constexpr int64_t kSmallPlanes = 4;
  const bool last = stencil.source.channels_last() || stencil.target.channels_last();
  const int64_t most = last ? kSlabBytes / kVectorBytes : parts[1] * parts[2] == 1 ? kSmallPlanes : 1;
  slabs = ceil_div(blocks, most);
  // Few units would not share out evenly.
  if (threads > 1 && units() < 8 * threads && units() % threads)
    slabs = std::min(blocks, round_up(slabs, threads));
  slab = ceil_div(blocks, slabs);
}

Box FramedPlan::box(int64_t round, int64_t slot) const {
  const int64_t index = slot * rounds + round, line = index / parts[2];
  const auto range = [&](int axis, int64_t i) {
    return Range{std::min(sizes[axis], i * extents[axis]), std::min(sizes[axis], (i + 1) * extents[axis])};
  };
  return {range(0, line / parts[1]), range(1, line % parts[1]), range(2, index % parts[2])};
}

} // namespace adderops::narrow
