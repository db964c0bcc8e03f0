// The two ways to run a quantized layer. Their sums are the same.
#pragma once

#include "adderops.h"

namespace adderops::quantized {

using Forward = void(const adderops_conv &, const adderops_quantized_tensors &, const adderops_runtime &);

// Takes the faster of the two.
Forward forward;
// A vector's lanes are neighbouring output channels. Runs any layer.
Forward filter_lanes;
// A vector's lanes are neighbouring pixels: for contiguous maps with few channels in a group.
Forward pixel_lanes;
bool prefers_pixel_lanes(const adderops_conv &);

} // namespace adderops::quantized
