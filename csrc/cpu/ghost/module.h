// A whole Ghost module for inference: a convolution, and the Ghost operator on its result.
#pragma once

#include "cpu/ghost/cheap.h"
#include "cpu/ghost/convolution.h"

namespace adderops::ghost {

template <class T>
void run_module(const Convolution<T> &conv, const Cheap<T> &cheap, const Maps<T> &input,
                const Maps<T> &residual, const Maps<T> &output, const adderops_runtime &runtime);

} // namespace adderops::ghost
