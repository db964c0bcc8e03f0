// The entry points of the Ghost operator: its workspace, and which kernels a call launches.
#include <utility>

#include "backward.cuh"

namespace adderops::ghost {
namespace {

// No grid is sized for more, so that the workspace's size does not depend on the card.
constexpr int kMaxMultiprocessors = 256;

// The tilings of the kernels without a window and with one. Every block of a grid runs at once.
struct Tilings {
  Tilings(const adderops_ghost &g, int multiprocessors)
      : pointwise(g, 1, 1, blocks(multiprocessors)),
        windowed(g, g.kernel[0], g.kernel[1], blocks(multiprocessors)) {}

  static int blocks(int multiprocessors) {
    return kResident * std::min(multiprocessors, kMaxMultiprocessors);
  }

  Tiling pointwise, windowed;
};

// Offsets in bytes.
struct Workspace {
  Workspace(const adderops_ghost &g, bool backward) {
    const Tilings most(g, kMaxMultiprocessors);
    const int64_t parts = std::max(most.pointwise.parts, most.windowed.parts);
    const int64_t channels = g.input[1], cheap = channels * g.multiplier;
    first_sums = take(backward || g.batch_statistics[0], parts * channels * sizeof(Pair));
    second_sums = take(backward || g.batch_statistics[1], parts * cheap * sizeof(Pair));
    weight_sums = take(backward, parts * cheap * g.kernel[0] * g.kernel[1] * sizeof(float));
    centred = take(backward, g.output[0] * cheap * g.output[2] * g.output[3] * sizeof(float));
    // The input's gradient is rounded once.
    widens = backward && g.dtype != ADDEROPS_FLOAT32 && (g.batch_statistics[0] || g.multiplier > 1);
    pending = take(widens, g.input[0] * channels * g.input[2] * g.input[3] * sizeof(float));
  }

  int64_t take(bool needed, int64_t size) {
    constexpr int64_t kCacheLine = 128;
    return std::exchange(bytes, bytes + (needed ? ceil_div(size, kCacheLine) * kCacheLine : 0));
  }

  int64_t bytes = 0, first_sums, second_sums, weight_sums, centred, pending;
  bool widens;
};

Problem describe(const adderops_ghost &g, const adderops_ghost_tensors &t, bool backward) {
  const Workspace workspace(g, backward);
  const auto at = [&](int64_t offset) { return reinterpret_cast<void *>(Address(t.workspace) + offset); };
  const int64_t channels = g.input[1], kept = g.keep ? channels : 0,
                filters = std::max<int64_t>(g.multiplier, 1);
  const auto like_input = [&](const void *data, int64_t dtype) {
    return Maps(data, g.input, dtype, g.channels_last);
  };
  const auto half = [&](const void *data, const int64_t (&sizes)[4], int64_t dtype, int64_t first,
                        int64_t step) {
    Maps maps(data, sizes, dtype, g.channels_last, first, step);
    maps.vectors &= g.channels_last ? channels % kEdge == 0 : g.stride == 1;
    return maps;
  };
  const auto halves = [&](const void *data) {
    return Halves{half(data, g.output, g.dtype, 0, 1), half(data, g.output, g.dtype, kept, filters)};
  };
  const auto norm = [&](int i, int64_t norm_filters, int64_t sums) {
    return Norm{t.norm[i],
                t.norm_grad[i],
                norm_filters,
                1. / double(g.output[0] * g.output[2] * g.output[3]),
                float(g.eps[i]),
                g.batch_statistics[i] != 0,
                static_cast<double *>(at(sums)),
                0};
  };
  const int64_t cheap[4] = {g.output[0], channels * filters, g.output[2], g.output[3]};
  return {like_input(t.input, g.dtype),
          halves(t.output),
          halves(t.residual),
          static_cast<const float *>(t.weight),
          norm(0, 1, workspace.first_sums),
          norm(1, filters, workspace.second_sums),
          g.output[1] - kept,
          int(g.activation),
          g.keep ? int(g.activation) : int(ADDEROPS_IDENTITY),
          g.keep != 0,
          half(at(workspace.centred), cheap, ADDEROPS_FLOAT32, 0, filters),
          workspace.widens ? like_input(at(workspace.pending), ADDEROPS_FLOAT32)
                           : like_input(t.input_grad, g.dtype),
          like_input(t.input_grad, g.dtype),
          static_cast<float *>(at(workspace.weight_sums)),
          static_cast<float *>(t.weight_grad),
          channels * g.multiplier * g.kernel[0] * g.kernel[1],
          0};
}

// Shared memory after `Shared`, in quads: the ring with any patches of y, and later the threads' sums.
int forward_quads(const Tiling &t) { return kEdge * std::max(t.ring_slots(), t.threads); }
int backward_quads(const Tiling &t) {
  return std::max(kEdge * (t.ring_slots() + t.threads), kMaxTaps * t.threads);
}
static_assert(sizeof(Shared) + (kRingSlots + kMaxThreads) * sizeof(Patch) <= kMaxShared);

void launch(Launcher &launcher, void (*kernel)(Params, int64_t), const Problem &p, const Tiling &t,
            int quads) {
  launcher.launch(kernel, {t.blocks(), t.threads, sizeof(Shared) + quads * sizeof(float4)}, Params{p, t});
}

void forward(Launcher &launcher, Problem p, const Tiling &pointwise, const Tiling &windowed) {
  if (p.first.batch) {
    launch(launcher, ghost_first_moments, p, pointwise, forward_quads(pointwise));
    p.first.parts = pointwise.parts;
  }
  if (p.second.batch) {
    launch(launcher, ghost_sweep<Goal::kSecondMoments>, p, windowed, forward_quads(windowed));
    p.first.parts = 0, p.second.parts = windowed.parts;
  }
  launch(launcher, ghost_sweep<Goal::kOutput>, p, windowed, forward_quads(windowed));
}

void backward(Launcher &launcher, Problem p, const Tiling &pointwise, const Tiling &windowed) {
  if (p.weight) {
    launch(launcher, ghost_sweep<Goal::kSecondGradients>, p, windowed, forward_quads(windowed));
    p.second.parts = p.second.grads.weight ? windowed.parts : 0;
  }
  launch(launcher, ghost_backward, p, windowed, backward_quads(windowed));
  p.first.parts = p.first.grads.weight ? windowed.parts : 0, p.weight_parts = windowed.parts;
  launch(launcher, ghost_finish_backward, p, pointwise, 0);
}

const char *run(const adderops_ghost &g, const adderops_ghost_tensors &tensors,
                const adderops_runtime &runtime, bool is_backward) {
  if (g.dtype == ADDEROPS_FLOAT64)
    return kNoFloat64;
  if (g.multiplier > INT32_MAX)
    return "the CUDA kernels take at most 2147483647 cheap filters for each channel";
  Launcher launcher(runtime);
  const Tilings tilings(g, launcher.multiprocessors());
  (is_backward ? backward : forward)(launcher, describe(g, tensors, is_backward), tilings.pointwise,
                                     tilings.windowed);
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
