// How a quantized layer's weights are packed, and so in which order a window is read.
//
// The input's levels are channels-last bytes, so a window is a few runs of adjacent bytes. A step compares
// eight bytes of a run with the filters of a panel of output channels. A step is masked if some filter has no
// weight for one of its bytes: past the end of a run, or in a bundle, which is a panel's worth of small
// groups. A panel holds the weights of its whole steps, then weights and masks of its masked ones.
//
// A depthwise layer has one 16-bit lane for each channel instead, and a step is one tap.
#pragma once

#include "bytes.h"
#include "cpu/adder/conv.h"

namespace adderops::quantized {

struct Filters {
  static constexpr int64_t kStepBytes = 8 * kPanel;

  Image weight;
  int64_t outputs, group_outputs;
  bool depthwise;
  int64_t bundled; // groups in a bundle
  int64_t bundle_inputs, bundle_outputs, bundle_panels;
  int64_t runs, run_taps;              // a run is a whole row of the kernel where its taps are adjacent
  int64_t whole_in_run, masked_in_run; // steps
  int64_t whole, steps, panels, panel_bytes;

  explicit Filters(const adderops_conv &p)
      : weight(p.weight), outputs(p.weight.sizes[0]), group_outputs(outputs / p.groups),
        depthwise(p.groups > 1 && weight.channels == 1 && group_outputs == 1) {
    const int64_t lanes = depthwise ? kLanes<int16_t> : kPanel;
    bundled = std::clamp<int64_t>(lanes / group_outputs, 1, p.groups);
    bundle_inputs = bundled * weight.channels, bundle_outputs = bundled * group_outputs;
    bundle_panels = ceil_div(bundle_outputs, lanes);
    panels = ceil_div(p.groups, bundled) * bundle_panels;
    run_taps = !depthwise && bundled == p.groups && p.dilation[1] == 1 ? weight.size[1] : 1;
    runs = weight.pixels() / run_taps;
    const int64_t run = run_taps * bundle_inputs;
    whole_in_run = depthwise ? 1 : bundled == 1 ? run / 8 : 0;
    masked_in_run = depthwise ? 0 : ceil_div(run, 8) - whole_in_run;
    whole = runs * whole_in_run, steps = whole + runs * masked_in_run;
    panel_bytes = depthwise ? steps * kVectorBytes : step_offset(steps);
  }

  int64_t first_input(int64_t panel) const { return panel / bundle_panels * bundle_inputs; }
  Range outputs_of(int64_t panel) const {
    const int64_t bundle = panel / bundle_panels * bundle_outputs,
                  first = bundle + panel % bundle_panels * kPanel;
    return {first, std::min({first + (depthwise ? 2 : 1) * kPanel, bundle + bundle_outputs, outputs})};
  }
  int64_t step_offset(int64_t step) const { return (step + std::max<int64_t>(0, step - whole)) * kStepBytes; }

  // Calls body(step, row, column, byte) with the first tap of each step's run, and its place in the run.
  template <class Body> void each_step(const Body &body) const {
    for (int64_t row = 0, run = 0; row < weight.size[0]; ++row)
      for (int64_t column = 0; column < weight.size[1]; column += run_taps, ++run) {
        for (int64_t i = 0; i < whole_in_run; ++i)
          body(run * whole_in_run + i, row, column, 8 * i);
        for (int64_t i = 0; i < masked_in_run; ++i)
          body(whole + run * masked_in_run + i, row, column, 8 * (whole_in_run + i));
      }
  }

  void pack(const uint8_t *from, uint8_t *packed) const {
    std::memset(packed, 0, panels * panel_bytes);
    for (int64_t panel = 0; panel < panels; ++panel, packed += panel_bytes) {
      const int64_t first = outputs_of(panel).begin, end = outputs_of(panel).end;
      for (int64_t k = first; k < end; ++k) {
        const int64_t own = k / group_outputs * weight.channels - first_input(panel);
        each_step([&](int64_t step, int64_t row, int64_t column, int64_t byte) {
          if (depthwise) {
            reinterpret_cast<int16_t *>(packed + step * kVectorBytes)[k - first] =
                from[weight.offset(k, row, column)];
            return;
          }
          uint8_t *lane = packed + step_offset(step) + 8 * partial_lane(k - first);
          for (int64_t i = 0, tap = byte / bundle_inputs, c = byte % bundle_inputs; i < 8 && tap < run_taps;
               ++i) {
            if (c >= own && c < own + weight.channels) {
              lane[i] = from[weight.offset(k, row, column + tap) + (c - own) * weight.channel_stride];
              if (step >= whole)
                lane[kStepBytes + i] = 0xff;
            }
            if (++c == bundle_inputs)
              c = 0, ++tap;
          }
        });
      }
    }
  }
};

} // namespace adderops::quantized
