// The geometry of a zero-padded copy of the input under a tile of outputs.
#pragma once

#include <numeric>

#include "adderops.h"

namespace adderops {

// Which rows, or columns, of the input a tile holds. They are evenly spaced, unless strides or dilation
// would leave many unread. Then each output has its own taps.
struct TileAxis {
  int64_t kernel, stride, dilation, padding;
  int64_t spacing; // rows that no output reads are skipped, but columns are copied in whole vectors
  bool apart;
  int64_t output_step, tap_step;

  // `waste` is how many times as much an entry costs apart.
  TileAxis(const adderops_conv &p, int axis, int64_t outputs, int64_t waste)
      : kernel(p.weight.sizes[2 + axis]), stride(p.stride[axis]), dilation(p.dilation[axis]),
        padding(p.padding[axis]), spacing(axis ? 1 : std::gcd(stride, dilation)),
        apart(((outputs - 1) * stride + (kernel - 1) * dilation) / spacing >= waste * outputs * kernel),
        output_step(apart ? kernel : stride / spacing), tap_step(apart ? 1 : dilation / spacing) {}

  int64_t entries(int64_t outputs) const { return (outputs - 1) * output_step + (kernel - 1) * tap_step + 1; }
  int64_t source(int64_t first_output, int64_t entry) const {
    return first_output * stride - padding +
           (apart ? entry / kernel * stride + entry % kernel * dilation : entry * spacing);
  }
};

} // namespace adderops
