// The entry points of the forward pass, plain and fused, and the input gradient, and their choice of kernel.
#include "direct.cuh"
#include "tiled.cuh"

namespace adderops {
namespace {

using Wide = Tile<128, 64, 1>;
using Sliced = Tile<64, 64, 2>; // few pixels and many channels, as on 7×7 maps
using Narrow32 = Tile<128, 32, 1>;
using Narrow16 = Tile<256, 16, 1>;

// Instructions that a thread issues in a stage, and outside the stages, as the sm_90 disassembly has them.
template <class T> constexpr int64_t kStageCost = 1100 + 30 * T::kMovedPixels + 4 * T::kMovedWeights;
constexpr int64_t kFixedCost = 900;

template <class T> int64_t padded_cost(const Gather &g) {
  return ceil_div(g.result_channels, T::kChannels) * T::kChannels * kStageCost<T>;
}

// The instructions issued by the busiest multiprocessor, for each warp of a block.
template <class T> int64_t busiest_cost(const Gather &g, int64_t taps, int multiprocessors) {
  const int64_t phases = g.rows.phases.value * g.columns.phases.value;
  const int64_t stages = ceil_div(taps * ceil_div(g.source_channels, kDepth * T::kSlices), phases);
  return ceil_div(tiles_per_phase<T>(g) * phases, multiprocessors) * (stages * kStageCost<T> + kFixedCost);
}

template <Pass P> void launch_gather(Launcher &launcher, const Gather &g, int64_t taps) {
  // The narrowest tile works on 16 × 4 channels at a time, and a direct term costs about four tiled ones.
  const bool fills_tile = lesser<int64_t>(g.result_channels, 16) * lesser<int64_t>(g.source_channels, 4) > 16;
  if (!fills_tile || !fits_tiled(g))
    return g.batch >= 4 ? launch_direct<P, 8>(launcher, g) : launch_direct<P, 1>(launcher, g);
  if (padded_cost<Narrow16>(g) < std::min(padded_cost<Narrow32>(g), padded_cost<Wide>(g)))
    return launch_tiled<P, Narrow16>(launcher, g);
  if (padded_cost<Narrow32>(g) < padded_cost<Wide>(g))
    return launch_tiled<P, Narrow32>(launcher, g);
  const int multiprocessors = launcher.multiprocessors();
  if (busiest_cost<Sliced>(g, taps, multiprocessors) < busiest_cost<Wide>(g, taps, multiprocessors))
    return launch_tiled<P, Sliced>(launcher, g);
  launch_tiled<P, Wide>(launcher, g);
}

template <Pass P>
const char *gather(const adderops_conv &conv, const adderops_conv_tensors &tensors,
                   const adderops_runtime &runtime, const Epilogue &epilogue = {}) {
  if (conv.dtype == ADDEROPS_FLOAT64)
    return kNoFloat64;
  if (std::max(conv.weight.sizes[2], conv.weight.sizes[3]) > INT32_MAX)
    return "the CUDA kernels take at most 2147483647 taps along an axis";
  Launcher launcher(runtime);
  launch_gather<P>(launcher, Gather(P, conv, tensors, epilogue), conv.weight.sizes[2] * conv.weight.sizes[3]);
  return launcher.error();
}

} // namespace
} // namespace adderops

const char *adderops_adder_conv_forward(const adderops_conv *conv, const adderops_conv_tensors *tensors,
                                        const adderops_runtime *runtime) {
  return adderops::gather<adderops::Pass::kForward>(*conv, *tensors, *runtime);
}

const char *adderops_fused_adder_conv_forward(const adderops_conv *conv,
                                              const adderops_fused_conv_tensors *tensors,
                                              const adderops_runtime *runtime) {
  using namespace adderops;
  const adderops_epilogue &e = tensors->epilogue;
  return gather<Pass::kForward>(*conv, tensors->conv, *runtime,
                                {static_cast<const float *>(e.scale), static_cast<const float *>(e.shift),
                                 Address(e.residual), int(conv->activation)});
}

const char *adderops_adder_conv_input_grad(const adderops_conv *conv, const adderops_conv_tensors *tensors,
                                           const adderops_runtime *runtime) {
  return adderops::gather<adderops::Pass::kInputGrad>(*conv, *tensors, *runtime);
}
