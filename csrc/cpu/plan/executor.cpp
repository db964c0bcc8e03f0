// Runs a plan in one call, stage by stage.
//
// With enough samples each thread takes a group of them through all the steps of a stage, so the maps stay in
// its caches and the threads never meet. The samples that are too few to go round follow, with the threads
// sharing each step.
#include "cpu/plan/steps.h"

namespace adderops::plan {
namespace {

template <class T> void run_step(const StepCall<T> &call) {
  switch (call.step.kind) {
  case ADDEROPS_PLAN_CONV:
    return Steps<T>::conv(call);
  case ADDEROPS_PLAN_ADDER:
    return Steps<T>::adder(call);
  case ADDEROPS_PLAN_QUANTIZED:
    return Steps<T>::quantized(call);
  case ADDEROPS_PLAN_GHOST:
    return Steps<T>::ghost(call);
  case ADDEROPS_PLAN_ELEMENTWISE:
    return Steps<T>::elementwise(call);
  case ADDEROPS_PLAN_GATE:
    return Steps<T>::gate(call);
  case ADDEROPS_PLAN_MAX_POOL:
  case ADDEROPS_PLAN_MEAN_POOL:
    return Steps<T>::pool(call);
  case ADDEROPS_PLAN_RESIZE:
    return Steps<T>::resize(call);
  case ADDEROPS_PLAN_FLATTEN:
    return Steps<T>::flatten(call);
  case ADDEROPS_PLAN_COPY:
    return copy(call.source, call.target, call.runtime);
  }
}

template <class T>
int64_t pack_step(const adderops_plan_step &step, const adderops_plan_weights &weights,
                  const adderops_runtime &runtime) {
  switch (step.kind) {
  case ADDEROPS_PLAN_CONV:
    return Steps<T>::pack_conv(step, weights, runtime);
  case ADDEROPS_PLAN_ADDER:
    return Steps<T>::pack_adder(step, weights, runtime);
  case ADDEROPS_PLAN_QUANTIZED:
    return Steps<T>::pack_quantized(step, weights, runtime);
  case ADDEROPS_PLAN_GHOST:
    return Steps<T>::pack_ghost(step, weights, runtime);
  default:
    return 0;
  }
}

template <class T> class Executor {
public:
  Executor(const adderops_plan &plan, const adderops_plan_tensors &tensors)
      : plan_(plan), steps_(tensors.steps),
        weights_(reinterpret_cast<const adderops_plan_weights *>(&tensors + 1)) {
    const auto addresses = reinterpret_cast<void *const *>(weights_ + step_count());
    values_ = static_cast<const adderops_plan_value *>(addresses[0]), tensors_ = addresses + 1;
  }

  void run(const adderops_runtime &runtime) {
    Buffer buffer;
    batch_arena_ = buffer.get<T>(plan_.batch * plan_.batch_arena);
    for (int64_t index = 0; index < step_count(); ++index)
      if (values_[steps_[index].target].place >= 0) {
        const Value<T> output = value(steps_[index].target, {0, plan_.batch}, nullptr);
        prefer_huge_pages(const_cast<void *>(output.data),
                          plan_.batch * output.sample * output.element_bytes());
      }
    Range steps{0, 0};
    for (const adderops_plan_stage &stage : plan_.stages)
      if (steps = {steps.end, steps.end + stage.steps}; stage.steps)
        run_stage(stage, steps, runtime);
  }

private:
  int64_t step_count() const {
    int64_t count = 0;
    for (const adderops_plan_stage &stage : plan_.stages)
      count += stage.steps;
    return count;
  }

  void run_stage(const adderops_plan_stage &stage, Range steps, const adderops_runtime &runtime) const {
    const int64_t batch = plan_.batch, threads = runtime.threads;
    // With many samples for each, one more for some threads leaves the others idle only briefly.
    const int64_t each = batch / threads, dealt = each < stage.least_group ? 0
                                                  : each >= 8              ? batch
                                                                           : each * threads;
    const int64_t groups = std::min(dealt, round_up(ceil_div(dealt, stage.group), threads));
    adderops_runtime alone = runtime;
    alone.threads = 1;
    parallel_tasks(runtime, threads, groups,
                   [&](int64_t index) { run_group(stage, steps, part(dealt, groups, index), alone); });
    const int64_t rest = batch - dealt, rounds = ceil_div(rest, stage.group * threads);
    for (int64_t round = 0; round < rounds; ++round) {
      const Range samples = part(rest, rounds, round);
      run_group(stage, steps, {dealt + samples.begin, dealt + samples.end}, runtime);
    }
  }

  void run_group(const adderops_plan_stage &stage, Range steps, Range samples,
                 const adderops_runtime &runtime) const {
    Buffer buffer;
    T *const arena = buffer.get<T>(samples.size() * stage.arena);
    for (int64_t index = steps.begin; index < steps.end; ++index) {
      const adderops_plan_step &step = steps_[index];
      run_step<T>({step, weights_[index], value(step.source, samples, arena),
                   value(step.other, samples, arena), value(step.target, samples, arena), runtime});
    }
  }

  Value<T> value(int64_t index, Range samples, T *group_arena) const {
    if (index < 0)
      return {};
    const adderops_plan_value &stored = values_[index];
    const bool in_group = stored.place == ADDEROPS_GROUP_ARENA;
    const void *data = stored.place >= 0 ? tensors_[stored.place]
                       : in_group        ? group_arena + stored.offset * samples.size()
                                         : batch_arena_ + stored.offset * plan_.batch;
    Value<T> maps = Value<T>::dense(data, {samples.size(), stored.all_channels, stored.height, stored.width},
                                    stored.channels_last, stored.dtype);
    maps.offset = (in_group ? 0 : samples.begin * maps.sample) + stored.first_channel * maps.channel;
    maps.channels = stored.channels, maps.is_slice = stored.channels < stored.all_channels;
    return maps;
  }

  const adderops_plan &plan_;
  const adderops_plan_step *const steps_;
  const adderops_plan_weights *const weights_;
  const adderops_plan_value *values_;
  void *const *tensors_;
  T *batch_arena_ = nullptr;
};

} // namespace
} // namespace adderops::plan

const char *adderops_plan_pack(const adderops_plan_packing *packing,
                               const adderops_plan_packing_tensors *tensors,
                               const adderops_runtime *runtime) {
  return adderops::dispatch(packing->dtype, [&]<class T>(T) {
    *tensors->bytes = adderops::plan::pack_step<T>(packing->step, tensors->weights, *runtime);
  });
}

const char *adderops_plan_run(const adderops_plan *plan, const adderops_plan_tensors *tensors,
                              const adderops_runtime *runtime) {
  return adderops::dispatch(plan->dtype,
                            [&]<class T>(T) { adderops::plan::Executor<T>(*plan, *tensors).run(*runtime); });
}
