// The entry points of adder convolution: its workspace, and which kernels a call launches.
#include "direct.cuh"
#include "plan.cuh"
#include "sign_weight_grad.cuh"

namespace adderops {
namespace {

template <Pass P>
void gather(Launcher &launcher, const adderops_conv &conv, const adderops_cuda_conv_tensors &tensors) {
  const adderops_epilogue &e = tensors.epilogue;
  const Gather g(P, conv, tensors.conv,
                 {static_cast<const float *>(e.scale), static_cast<const float *>(e.shift),
                  Address(e.residual), int(conv.activation)});
  const GatherPlan plan(g, launcher.multiprocessors());
  if (!plan.is_tiled())
    return (g.batch >= plan.kSharingBatch ? launch_direct<P, 8> : launch_direct<P, 1>)(launcher, g);
  plan.with_tile([&](auto tile) {
    using T = decltype(tile);
    const int64_t splits = plan.splits<T>();
    if (splits == 1)
      return launch_tiled<P, T>(launcher, g, 1, 0);
    const adderops_layout &layout = P == Pass::kForward ? conv.output : conv.input;
    Gather partial = g;
    partial.result = View(tensors.workspace, layout, ADDEROPS_FLOAT32, conv.groups);
    partial.bias = nullptr, partial.epilogue = {};
    launch_tiled<P, T>(launcher, partial, splits, parts_bytes(splits, layout) / splits);
    add_parts(launcher, {tensors.workspace, splits, layout, g.result, g.bias, g.epilogue});
  });
}

template <class Body> const char *run(const adderops_conv &conv, const adderops_runtime &runtime, Body body) {
  if (conv.dtype == ADDEROPS_FLOAT64)
    return kNoFloat64;
  if (std::max(conv.weight.sizes[2], conv.weight.sizes[3]) > INT32_MAX)
    return "the CUDA kernels take at most 2147483647 taps along an axis";
  Launcher launcher(runtime);
  body(launcher);
  return launcher.error();
}

} // namespace
} // namespace adderops

using namespace adderops;

const char *adderops_cuda_conv_workspace(const adderops_conv *conv, const adderops_workspace_tensors *tensors,
                                         const adderops_runtime *runtime) {
  return run(*conv, *runtime, [&](Launcher &launcher) {
    const int multiprocessors = launcher.multiprocessors();
    const auto splits = [&](Pass pass) {
      return GatherPlan(Gather(pass, *conv, {}, {}), multiprocessors).splits();
    };
    tensors->bytes[0] = parts_bytes(splits(Pass::kForward), conv->output);
    tensors->bytes[1] = parts_bytes(splits(Pass::kInputGrad), conv->input);
    tensors->bytes[2] = parts_bytes(SignPlan(*conv, multiprocessors).splits, conv->weight);
  });
}

const char *adderops_cuda_conv_forward(const adderops_conv *conv, const adderops_cuda_conv_tensors *tensors,
                                       const adderops_runtime *runtime) {
  return run(*conv, *runtime, [&](Launcher &launcher) { gather<Pass::kForward>(launcher, *conv, *tensors); });
}

const char *adderops_cuda_conv_input_grad(const adderops_conv *conv,
                                          const adderops_cuda_conv_tensors *tensors,
                                          const adderops_runtime *runtime) {
  return run(*conv, *runtime,
             [&](Launcher &launcher) { gather<Pass::kInputGrad>(launcher, *conv, *tensors); });
}

const char *adderops_cuda_conv_sign_weight_grad(const adderops_conv *conv,
                                                const adderops_cuda_conv_tensors *tensors,
                                                const adderops_runtime *runtime) {
  return run(*conv, *runtime, [&](Launcher &launcher) { sign_weight_grad(launcher, *conv, *tensors); });
}
