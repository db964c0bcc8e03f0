// A library for the runner's own tests.
#include "adderops.h"

struct Params {
  int64_t count, addend;
};

struct Tensors {
  const int32_t *input, *optional;
  int32_t *output;
};

// output = input + (optional or addend)
extern "C" ADDEROPS_API const char *add(const Params *params, const Tensors *tensors,
                                        const adderops_runtime *runtime) {
  if (params->count < 0)
    return "negative count";
  struct Call {
    const Params &params;
    const Tensors &tensors;
  } call{*params, *tensors};
  const auto body = [](int64_t begin, int64_t end, void *context) {
    const auto &[params, tensors] = *static_cast<Call *>(context);
    for (int64_t i = begin; i < end; ++i)
      tensors.output[i] =
          tensors.input[i] + (tensors.optional ? tensors.optional[i] : int32_t(params.addend));
  };
  runtime->parallel_for(0, params->count, 1, body, &call);
  return nullptr;
}
