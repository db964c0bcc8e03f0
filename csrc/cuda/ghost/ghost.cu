// The entry points of the Ghost operator: its workspace, and which kernels a call launches.
#include <utility>

#include "backward.cuh"
#include "pointwise.cuh"

namespace adderops::ghost {
namespace {

// No grid is sized for more, so that the workspace's size does not depend on the card.
constexpr int kMaxMultiprocessors = 256;

// Every block of a grid runs at once, beside one that publishes statistics.
Striping striping(const adderops_ghost &g, int multiprocessors) { return {g, multiprocessors - 1}; }
Tiling tiling(const adderops_ghost &g, int multiprocessors) { return {g, kResident * multiprocessors - 1}; }

// Offsets in bytes.
struct Workspace {
  Workspace(const adderops_ghost &g, bool backward) {
    const int64_t parts = std::max(striping(g, kMaxMultiprocessors).parts,
                                   g.multiplier ? tiling(g, kMaxMultiprocessors).parts : 0);
    const int64_t channels = g.input[1], cheap = channels * g.multiplier;
    first_sums = take(backward || g.batch_statistics[0], parts * channels * sizeof(Pair));
    second_sums = take(backward || g.batch_statistics[1], parts * cheap * sizeof(Pair));
    sample_means = take(!backward, g.tracking[0].samples * channels * sizeof(float));
    weight_sums = take(backward, parts * cheap * g.kernel[0] * g.kernel[1] * sizeof(float));
    centred = take(backward, g.output[0] * cheap * g.output[2] * g.output[3] * sizeof(float));
    // The input's gradient is rounded once.
    widens = backward && g.multiplier && g.dtype != ADDEROPS_FLOAT32 &&
             (g.batch_statistics[0] || g.multiplier > 1);
    pending = take(widens, g.input[0] * channels * g.input[2] * g.input[3] * sizeof(float));
  }

  int64_t take(bool needed, int64_t size) {
    constexpr int64_t kCacheLine = 128;
    return std::exchange(bytes, bytes + (needed ? ceil_div(size, kCacheLine) * kCacheLine : 0));
  }

  int64_t bytes = 0, first_sums, second_sums, sample_means, weight_sums, centred, pending;
  bool widens;
};

// One call, from which follow each kernel's arguments.
class Call {
public:
  Call(const adderops_ghost &ghost, const adderops_ghost_tensors &tensors, bool backward)
      : g_(ghost), t_(tensors), workspace_(ghost, backward) {}

  Pointwise pointwise(const Striping &s) const {
    const auto maps = [&](const void *data) { return s.maps(data, g_.dtype); };
    const bool widened = workspace_.widens, windowed = g_.multiplier > 0;
    return {s,
            maps(t_.input),
            maps(t_.residual),
            widened ? s.maps(at(workspace_.pending), ADDEROPS_FLOAT32)
                    : maps(windowed ? t_.input_grad : t_.output),
            maps(t_.input_grad),
            norm(0),
            int(g_.activation),
            windowed,
            {static_cast<float *>(at(workspace_.weight_sums)), static_cast<float *>(t_.weight_grad),
             g_.input[1] * g_.multiplier * g_.kernel[0] * g_.kernel[1], 0}};
  }

  Problem windowed() const {
    const int64_t channels = g_.input[1], kept = g_.keep ? channels : 0;
    const auto like_input = [&](const void *data, int64_t dtype) {
      return Maps(data, g_.input, dtype, g_.channels_last);
    };
    const auto half = [&](const void *data, const int64_t (&sizes)[4], int64_t dtype, int64_t first,
                          int64_t step) {
      Maps maps(data, sizes, dtype, g_.channels_last, first, step);
      maps.vectors &= g_.channels_last ? channels % kEdge == 0 : g_.stride == 1;
      return maps;
    };
    const auto halves = [&](const void *data) {
      return Halves{half(data, g_.output, g_.dtype, 0, 1),
                    half(data, g_.output, g_.dtype, kept, g_.multiplier)};
    };
    const int64_t cheap[4] = {g_.output[0], channels * g_.multiplier, g_.output[2], g_.output[3]};
    return {like_input(t_.input, g_.dtype),
            halves(t_.output),
            halves(t_.residual),
            static_cast<const float *>(t_.weight),
            norm(0),
            norm(1),
            g_.output[1] - kept,
            int(g_.activation),
            g_.keep ? int(g_.activation) : int(ADDEROPS_IDENTITY),
            g_.keep != 0,
            half(at(workspace_.centred), cheap, ADDEROPS_FLOAT32, 0, g_.multiplier),
            workspace_.widens ? like_input(at(workspace_.pending), ADDEROPS_FLOAT32)
                              : like_input(t_.input_grad, g_.dtype),
            static_cast<float *>(at(workspace_.weight_sums))};
  }

private:
  void *at(int64_t offset) const { return reinterpret_cast<void *>(Address(t_.workspace) + offset); }

  Norm norm(int i) const {
    const int64_t filters = i ? g_.multiplier : 1;
    return {t_.norm[i],
            t_.norm_grad[i],
            t_.running[i],
            g_.tracking[i],
            g_.input[1] * filters,
            filters,
            1. / double(g_.output[0] * g_.output[2] * g_.output[3]),
            float(g_.eps[i]),
            g_.batch_statistics[i] != 0,
            static_cast<float *>(at(workspace_.sample_means)),
            static_cast<Pair *>(at(i ? workspace_.second_sums : workspace_.first_sums)),
            0};
  }

  const adderops_ghost &g_;
  const adderops_ghost_tensors &t_;
  const Workspace workspace_;
};

// Shared memory after `Shared`, in quads: the ring with any patches of y, and later the threads' sums.
int forward_quads(const Tiling &t) { return kEdge * std::max(t.ring_slots(), t.threads); }
int backward_quads(const Tiling &t) {
  return std::max(kEdge * (t.ring_slots() + t.threads), kMaxTaps * t.threads);
}
static_assert(sizeof(Shared) + (kRingSlots + kMaxThreads) * sizeof(Patch) <= kMaxShared);

void launch(Launcher &launcher, void (*kernel)(Params, int64_t), const Params &params, int quads,
            bool publishes) {
  const Tiling &t = params.tiling;
  launcher.launch(kernel, {publishes + t.blocks(), t.threads, sizeof(Shared) + quads * sizeof(float4)},
                  params);
}

void launch(Launcher &launcher, void (*kernel)(Pointwise, int64_t), const Pointwise &p,
            int64_t more_blocks = 0) {
  launcher.launch(kernel, {more_blocks + p.striping.blocks(), kStripeThreads}, p);
}

void forward(Launcher &launcher, const adderops_ghost &g, const Call &call, int multiprocessors) {
  Pointwise first = call.pointwise(striping(g, multiprocessors));
  if (first.norm.batch) {
    launch(launcher, norm_moments, first, g.tracking[0].samples ? first.striping.sets.value : 0);
    first.norm.parts = first.striping.parts;
  }
  if (!g.multiplier)
    return launch(launcher, norm_output, first, first.norm.batch);
  Params params{call.windowed(), tiling(g, multiprocessors)};
  Problem &p = params.problem;
  const int quads = forward_quads(params.tiling);
  p.first.parts = first.norm.parts;
  if (p.second.batch) {
    launch(launcher, ghost_sweep<Goal::kSecondMoments>, params, quads, p.has_sums());
    p.first.parts = 0, p.second.parts = params.tiling.parts;
  }
  launch(launcher, ghost_sweep<Goal::kOutput>, params, quads, p.has_sums());
}

void backward(Launcher &launcher, const adderops_ghost &g, const Call &call, int multiprocessors) {
  Pointwise first = call.pointwise(striping(g, multiprocessors));
  const bool learns = first.norm.grads.weight;
  if (g.multiplier) {
    Params params{call.windowed(), tiling(g, multiprocessors)};
    const Tiling &t = params.tiling;
    launch(launcher, ghost_sweep<Goal::kSecondGradients>, params, forward_quads(t), false);
    params.problem.second.parts = params.problem.second.grads.weight ? t.parts : 0;
    launch(launcher, ghost_backward, params, backward_quads(t), false);
    first.norm.parts = learns ? t.parts : 0, first.weight.parts = t.parts;
  } else if (learns) {
    launch(launcher, norm_gradients, first);
    first.norm.parts = first.striping.parts;
  }
  launch(launcher, norm_input_grad, first);
}

const char *run(const adderops_ghost &g, const adderops_ghost_tensors &tensors,
                const adderops_runtime &runtime, bool is_backward) {
  if (g.dtype == ADDEROPS_FLOAT64)
    return kNoFloat64;
  if (g.multiplier > INT32_MAX)
    return "the CUDA kernels take at most 2147483647 cheap filters for each channel";
  Launcher launcher(runtime);
  const int multiprocessors = std::min(launcher.multiprocessors(), kMaxMultiprocessors);
  (is_backward ? backward : forward)(launcher, g, Call(g, tensors, is_backward), multiprocessors);
  return launcher.error();
}

} // namespace
} // namespace adderops::ghost

const char *adderops_ghost_workspace(const adderops_ghost *ghost, const adderops_workspace_tensors *tensors,
                                     const adderops_runtime *) {
  for (const bool backward : {false, true})
    tensors->bytes[backward] = adderops::ghost::Workspace(*ghost, backward).bytes;
  return nullptr;
}

const char *adderops_ghost_forward(const adderops_ghost *ghost, const adderops_ghost_tensors *tensors,
                                   const adderops_runtime *runtime) {
  return adderops::ghost::run(*ghost, *tensors, *runtime, false);
}

const char *adderops_ghost_backward(const adderops_ghost *ghost, const adderops_ghost_tensors *tensors,
                                    const adderops_runtime *runtime) {
  return adderops::ghost::run(*ghost, *tensors, *runtime, true);
}
