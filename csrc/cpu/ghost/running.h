#pragma once

#include "adderops.h"

namespace adderops::ghost {

// Updates one norm's running statistics, if it has any, from those that the forward pass has measured.
void track(const adderops_ghost &, const adderops_ghost_tensors &, int norm);

} // namespace adderops::ghost
