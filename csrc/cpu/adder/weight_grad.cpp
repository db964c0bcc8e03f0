// dw = sum g * slope(x - w), or for the full gradient where that is accurate, sum g x - w sum g.
#include "weight_grad.h"

#include "filters.h"

namespace adderops {

template <class T> void PixelLanes<T>::weight_grad(const Call<T> &call) {
  const Form form = call.sign                          ? Form::kSign
                    : measure_filters(call).expandable ? Form::kExpanded
                                                       : Form::kFull;
  const Stencil stencil = Stencil::of_output(call.conv);
  if (!try_in_place(call, stencil, form))
    from_packed_tiles(call, stencil, form);
}

template void PixelLanes<float>::weight_grad(const Call<float> &);
template void PixelLanes<double>::weight_grad(const Call<double> &);

} // namespace adderops
