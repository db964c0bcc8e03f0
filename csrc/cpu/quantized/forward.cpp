// Quantized adder convolution: out = act((bias - sum(abs(level(x) - w)) / gain) * scale + shift + residual).
// These are its C entry points, and the choice of what a vector's lanes stand for.
#include "forward.h"

#include "filters.h"

namespace adderops::quantized {

void forward(const adderops_conv &given, const adderops_quantized_tensors &tensors,
             const adderops_runtime &runtime) {
  adderops_conv p = given;
  // Kernels run along rows, so the maps of a pointwise layer are one row each.
  const auto pointwise = [&](int axis) {
    return p.weight.sizes[axis] == 1 && p.stride[axis - 2] == 1 &&
           p.input.sizes[axis] == p.output.sizes[axis];
  };
  if (pointwise(2) && pointwise(3))
    for (adderops_layout *maps : {&p.input, &p.output}) {
      if (maps->sizes[3] == 1)
        maps->strides[3] = maps->strides[2];
      maps->sizes[3] *= std::exchange(maps->sizes[2], 1);
    }
  (prefers_pixel_lanes(p) ? pixel_lanes : filter_lanes)(p, tensors, runtime);
}

} // namespace adderops::quantized

using namespace adderops;

const char *adderops_quantized_pack(const adderops_conv *params,
                                    const adderops_quantized_pack_tensors *tensors,
                                    const adderops_runtime *runtime) {
  return dispatch(ADDEROPS_FLOAT32, [&](auto) {
    const quantized::Filters filters(*params);
    if (tensors->packed)
      filters.pack(tensors->weight, tensors->packed, *runtime);
    else
      *tensors->bytes = filters.bytes();
  });
}

const char *adderops_quantized_forward(const adderops_conv *params, const adderops_quantized_tensors *tensors,
                                       const adderops_runtime *runtime) {
  const adderops_layout &output = params->output;
  prefer_huge_pages(tensors->output, Image(output).elements(output.sizes[0]) * sizeof(float));
  return dispatch(ADDEROPS_FLOAT32, [&](auto) { quantized::forward(*params, *tensors, *runtime); });
}
