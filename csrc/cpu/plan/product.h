// Convolutions and adder layers on weights that are packed once, with output channels in the lanes.
#pragma once

#include "cpu/ghost/matmul.h"
#include "cpu/plan/elementwise.h"

namespace adderops::plan {

using ghost::Panels;

// As few panels as hold the filters of one group.
template <class T> Panels<T> group_panels(const adderops_plan_step &step) {
  Panels<T> panels(step.weight.sizes[0] / step.groups);
  panels.count = ceil_div(panels.vectors, ghost::kPanelVectors);
  return panels;
}

// Packs each group's panels as [kernel row][kernel column][input channel][filter], unless `to` is null.
// Returns how many elements that takes.
template <class T>
int64_t pack_panels(const adderops_plan_step &step, const Panels<T> &panels, const void *weight, T *to,
                    const adderops_runtime &runtime);

// Gives the epilogue sum(x * w) over each window.
template <class T> void sum_products(const T *panels, const Elementwise<T> &epilogue);
// Gives it sum(min(x, w)) - sum(x) / 2, for a step of one group. `padded_terms` has a row of whole vectors
// for each tap, with each filter's sum of min(0, w) over the channels.
void sum_minima(const float *panels, const float *padded_terms, const Elementwise<float> &epilogue);

} // namespace adderops::plan
