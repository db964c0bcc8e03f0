#pragma once

#include "adderops.h"

namespace adderops::quantized {

void forward(const adderops_conv &, const adderops_quantized_tensors &, const adderops_runtime &);

} // namespace adderops::quantized
