// Runs a fused Ghost program (adderops/backends/ghost_program.py) in one call. The maps between its steps are
// channels-last, in an arena.
//
// With enough samples each thread takes a few through all the steps, so the maps stay in its caches and the
// threads never meet. Otherwise the threads share each step.
#include <span>

#include "cpu/ghost/module.h"
#include "cpu/ghost/output.h"
#include "cpu/ghost/pooling.h"

namespace adderops::ghost {
namespace {

// The maps of the samples that go through the steps together, so that they share the weights' way into L2.
constexpr int64_t kGroupBytes = 512 << 10;

// A step's Ghost operator, whose packed parameters its convolution's follow.
template <class T>
Cheap<T> cheap_of(const adderops_ghost_step &step, int64_t batch, bool channels_last, void *packed) {
  const bool module = step.kind == ADDEROPS_STEP_MODULE;
  const int64_t *size = module ? step.output : step.input;
  return {{.input = {batch, step.primary, size[1], size[2]},
           .output = {batch, step.output[0], step.output[1], step.output[2]},
           .multiplier = step.multiplier,
           .kernel = {step.kernel[0], step.kernel[1]},
           .stride = module ? 1 : step.stride,
           .keep = module,
           .activation = step.activation,
           .channels_last = channels_last,
           .dtype = 0,
           .batch_statistics = {},
           .eps = {},
           .tracking = {}},
          static_cast<T *>(packed) + step.packed};
}

template <class T> T *panels_of(const adderops_ghost_step &step, const Cheap<T> &cheap, void *packed) {
  return static_cast<T *>(packed) + step.packed + cheap.packed_size();
}

template <class T> Convolution<T> convolution_of(const adderops_ghost_step &step) {
  return {step.input[0],
          step.input[1],
          step.input[2],
          {step.conv[0], step.conv[1]},
          step.stride,
          Panels<T>(step.primary),
          {}};
}

template <class T> void pack(const adderops_ghost_step &step, const adderops_ghost_program_tensors &tensors) {
  if (step.kind != ADDEROPS_STEP_MODULE && step.kind != ADDEROPS_STEP_DEPTHWISE)
    return;
  const Cheap<T> cheap = cheap_of<T>(step, 1, true, tensors.packed);
  const T *fine = static_cast<const T *>(tensors.fine);
  cheap.pack_weights(fine + step.fine[1]);
  cheap.pack_norm(0, {nullptr, cheap.keep ? fine + step.fine[0] : nullptr, nullptr, nullptr});
  cheap.pack_norm(1, {nullptr, fine + step.fine[2], nullptr, nullptr});
  if (step.kind == ADDEROPS_STEP_MODULE) {
    Convolution<T> conv = convolution_of<T>(step);
    conv.weights = {tensors.dense, 0, conv.depth(), 1, step.dense};
    conv.pack({0, conv.panels.count}, panels_of(step, cheap, tensors.packed));
  }
}

// Takes a group of samples through the steps.
template <class T>
void run_steps(const adderops_ghost_program &program, const adderops_ghost_program_tensors &tensors,
               Range samples, const adderops_runtime &runtime) {
  const int64_t batch = samples.size();
  Buffer buffer;
  const T *const arena = buffer.get<T>(batch * program.arena);
  const auto maps = [&](int64_t place, const int64_t (&size)[3]) -> Maps<T> {
    const int64_t sizes[4] = {batch, size[0], size[1], size[2]};
    if (place >= 0)
      return Maps<T>::dense(arena + place * batch, sizes, true, ADDEROPS_FLOAT32);
    if (place == ADDEROPS_PLACE_NONE)
      return {};
    const void *data = place == ADDEROPS_PLACE_INPUT ? tensors.input : tensors.output;
    Maps<T> outer = Maps<T>::dense(data, sizes, program.channels_last, program.dtype);
    outer.offset = samples.begin * outer.sample;
    return outer;
  };
  const auto sized = [&](int64_t place, const int64_t (&size)[3]) {
    return SizedMaps<T>{maps(place, size), size[1], size[2]};
  };
  for (const adderops_ghost_step &step : std::span(tensors.steps, program.steps)) {
    const SizedMaps<T> source = sized(step.source, step.input), other = sized(step.other, step.other_size),
                       target = sized(step.target, step.output);
    const Cheap<T> cheap = cheap_of<T>(step, batch, target.channel == 1, tensors.packed);
    const Pooling<T> pooling{batch, step.output[0], source, other, target, runtime};
    if (step.kind == ADDEROPS_STEP_MODULE) {
      Convolution<T> conv = convolution_of<T>(step);
      conv.packed = panels_of(step, cheap, tensors.packed);
      run_module(conv, cheap, source, other, target, runtime);
    } else if (step.kind == ADDEROPS_STEP_DEPTHWISE) {
      write_output(cheap, source, other, target, runtime);
    } else if (step.kind == ADDEROPS_STEP_MEAN) {
      pooling.mean();
    } else if (step.kind == ADDEROPS_STEP_HALVE) {
      pooling.halve();
    } else {
      pooling.gate(step.activation == ADDEROPS_HARDSWISH ? ADDEROPS_HARDSIGMOID : ADDEROPS_SIGMOID);
    }
  }
}

template <class T>
void run(const adderops_ghost_program &program, const adderops_ghost_program_tensors &tensors,
         const adderops_runtime &runtime) {
  const int64_t batch = program.batch, threads = runtime.threads;
  if (program.steps == 1)
    return run_steps<T>(program, tensors, {0, batch}, runtime);
  const int64_t *size = tensors.steps[program.steps - 1].output;
  prefer_huge_pages(tensors.output,
                    batch * size[0] * size[1] * size[2] * (is_narrow(program.dtype) ? 2 : sizeof(T)));
  const bool apart = batch % threads == 0 || batch > 4 * threads; // at most a fifth of the time idle
  const int64_t group =
      std::max<int64_t>(1, kGroupBytes / (program.arena * sizeof(T))) * (apart ? 1 : threads);
  const int64_t groups = std::min(batch, round_up(ceil_div(batch, group), apart ? threads : 1));
  adderops_runtime each = runtime;
  each.threads = apart ? 1 : threads;
  parallel_tasks(runtime, apart ? threads : 1, groups,
                 [&](int64_t index) { run_steps<T>(program, tensors, part(batch, groups, index), each); });
}

} // namespace
} // namespace adderops::ghost

const char *adderops_ghost_program_pack(const adderops_ghost_program *program,
                                        const adderops_ghost_program_tensors *tensors,
                                        const adderops_runtime *) {
  using namespace adderops::ghost;
  return with_precision(program->dtype, [&]<class T>(T) {
    for (const adderops_ghost_step &step : std::span(tensors->steps, program->steps))
      pack<T>(step, *tensors);
  });
}

const char *adderops_ghost_program_run(const adderops_ghost_program *program,
                                       const adderops_ghost_program_tensors *tensors,
                                       const adderops_runtime *runtime) {
  using namespace adderops::ghost;
  return with_precision(program->dtype, [&]<class T>(T) { run<T>(*program, *tensors, *runtime); });
}
