#include "stencil.h"

#include <numeric>

namespace adderops {
namespace {

// Output o reads input o * stride + reach.
int64_t reach(const Conv &conv, int axis, int64_t tap) {
  return tap * conv.dilation[axis] - conv.padding[axis];
}

Axis output_axis(const Conv &conv, int axis) {
  Axis result{{}, conv.output.size[axis], 1, conv.input.size[axis], conv.stride[axis]};
  auto &taps = result.phases.emplace_back(Axis::Phase{0, result.targets, {}}).taps;
  taps.reserve(conv.weight.size[axis]);
  for (int64_t t = 0; t < conv.weight.size[axis]; ++t)
    taps.push_back({reach(conv, axis, t), t * conv.weight.stride[axis]});
  return result;
}

// Input first + i * stride is read by output i + (first - reach) / stride.
Axis input_axis(const Conv &conv, int axis) {
  const int64_t stride = conv.stride[axis], size = conv.input.size[axis];
  Axis result{{}, 0, stride, conv.output.size[axis], 1};
  // Taps this many apart share a phase.
  const int64_t period = stride / std::gcd(stride, conv.dilation[axis]), taps = conv.weight.size[axis];
  for (int64_t first_tap = 0; first_tap < std::min(period, taps); ++first_tap) {
    const int64_t first = (reach(conv, axis, first_tap) % stride + stride) % stride;
    if (first >= size)
      continue;
    Axis::Phase &phase = result.phases.emplace_back(Axis::Phase{first, ceil_div(size - first, stride), {}});
    for (int64_t t = first_tap; t < taps; t += period)
      phase.taps.push_back({(first - reach(conv, axis, t)) / stride, t * conv.weight.stride[axis]});
    result.targets = std::max(result.targets, phase.targets);
  }
  return result;
}

Range clipped(Range range, int64_t size) {
  return {std::clamp<int64_t>(range.begin, 0, size), std::clamp<int64_t>(range.end, 0, size)};
}

} // namespace

Range Axis::reach(Range of) const {
  int64_t low = INT64_MAX, high = INT64_MIN;
  for (const Phase &phase : phases)
    for (const Tap &tap : {phase.taps.front(), phase.taps.back()})
      low = std::min(low, tap.offset), high = std::max(high, tap.offset);
  return {of.begin * source_step + low, (of.end - 1) * source_step + high + 1};
}

std::vector<Axis::Stretch> Axis::stretches() const {
  std::vector<Stretch> result;
  for (const Phase &phase : phases)
    for (int64_t first = 0; first < phase.targets; first = result.back().targets.end) {
      Stretch &stretch = result.emplace_back(Stretch{&phase, {first, phase.targets}, {}});
      for (const Tap &tap : phase.taps) {
        const Range read = inside(tap.offset, 0, phase.targets);
        if (first < read.end)
          stretch.targets.end = std::min(stretch.targets.end, first < read.begin ? read.begin : read.end);
        if (read.begin <= first && first < read.end)
          stretch.taps.push_back(tap);
      }
    }
  return result;
}

Box Stencil::source_box(const Box &targets) const {
  return {targets.images, clipped(rows.reach(targets.rows), rows.sources),
          clipped(columns.reach(targets.columns), columns.sources)};
}

Box Stencil::target_box(const Box &targets) const {
  const auto pixels = [&](Range of, int64_t step, int axis) {
    return clipped({of.begin * step, of.end * step}, target.size[axis]);
  };
  return {targets.images, pixels(targets.rows, rows.target_step, 0),
          pixels(targets.columns, columns.target_step, 1)};
}

Stencil Stencil::of_output(const Conv &conv) {
  return {output_axis(conv, 0), output_axis(conv, 1), conv.input, conv.output};
}

Stencil Stencil::of_input(const Conv &conv) {
  return {input_axis(conv, 0), input_axis(conv, 1), conv.output, conv.input};
}

} // namespace adderops
