#include "stencil.h"

namespace adderops {

Axis output_axis(const Conv &conv, int axis) {
  Axis result{{}, conv.output.size[axis], 0, 1, conv.input.size[axis], conv.stride[axis]};
  result.taps.reserve(conv.weight.size[axis]);
  for (int64_t t = 0; t < conv.weight.size[axis]; ++t)
    result.taps.push_back({t * conv.dilation[axis] - conv.padding[axis], t * conv.weight.stride[axis]});
  return result;
}

std::vector<Axis> input_phases(const Conv &conv, int axis) {
  const int64_t stride = conv.stride[axis], size = conv.input.size[axis];
  std::vector<Axis> phases;
  // Output o reads input o * stride + reach, so input first + i * stride is read by output
  // i + (first - reach) / stride.
  for (int64_t t = conv.weight.size[axis] - 1; t >= 0; --t) {
    const int64_t reach = t * conv.dilation[axis] - conv.padding[axis];
    const int64_t first = (reach % stride + stride) % stride;
    if (first >= size)
      continue;
    auto phase = std::ranges::find(phases, first, &Axis::target_first);
    if (phase == phases.end())
      phase = phases.insert(phase,
                            {{}, ceil_div(size - first, stride), first, stride, conv.output.size[axis], 1});
    phase->taps.push_back({(first - reach) / stride, t * conv.weight.stride[axis]});
  }
  return phases;
}

} // namespace adderops
