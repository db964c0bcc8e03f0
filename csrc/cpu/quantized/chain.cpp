// Several quantized layers in one call. A thread takes a few images through all of them, so that the maps
// between the layers stay in its cache. Images that are too few to go round are shared layer by layer.
#include "cpu/runtime.h"
#include "forward.h"

namespace adderops::quantized {
namespace {

// Small maps are taken several images at a time, so that a weight serves this many pixels ...
constexpr int64_t kPixels = 64;
// ... while their maps fit an L2 cache.
constexpr int64_t kArenaFloats = 128 << 10;

void run(const adderops_quantized_chain &chain, const adderops_quantized_chain_tensors &tensors, Range images,
         const adderops_runtime &runtime) {
  static thread_local Scratch scratch;
  float *arena = scratch.get<float>(chain.arena * images.size());
  const auto *weights = reinterpret_cast<const adderops_quantized_weights *>(&tensors + 1);
  for (int64_t index = 0; index < chain.steps; ++index) {
    const adderops_quantized_step &step = tensors.steps[index];
    adderops_conv params = step.layer;
    params.input.sizes[0] = params.output.sizes[0] = images.size();
    const auto address = [&](int64_t place, const adderops_layout &maps) -> float * {
      if (place >= 0 || place == ADDEROPS_PLACE_NONE)
        return place < 0 ? nullptr : arena + place * images.size();
      return (place == ADDEROPS_PLACE_INPUT ? const_cast<float *>(tensors.input) : tensors.output) +
             images.begin * maps.strides[0];
    };
    forward(params,
            {weights[index], address(step.source, params.input), address(step.residual, params.output),
             address(step.target, params.output)},
            runtime);
  }
}

} // namespace
} // namespace adderops::quantized

const char *adderops_quantized_chain_run(const adderops_quantized_chain *chain,
                                         const adderops_quantized_chain_tensors *tensors,
                                         const adderops_runtime *runtime) {
  using namespace adderops;
  using namespace adderops::quantized;
  return dispatch(ADDEROPS_FLOAT32, [&](auto) {
    const int64_t *last = tensors->steps[chain->steps - 1].layer.output.sizes;
    const int64_t together =
        std::clamp<int64_t>(kArenaFloats / (chain->arena + 1), 1, ceil_div(kPixels, last[2] * last[3]));
    const int64_t each = chain->batch / runtime->threads, dealt = each * runtime->threads;
    const int64_t tasks = ceil_div(each, together) * runtime->threads;
    adderops_runtime alone = *runtime;
    alone.threads = 1;
    parallel_tasks(*runtime, tasks, tasks,
                   [&](int64_t task) { run(*chain, *tensors, part(dealt, tasks, task), alone); });
    for (int64_t first = dealt; first < chain->batch; first += together)
      run(*chain, *tensors, {first, std::min(first + together, chain->batch)}, *runtime);
  });
}
