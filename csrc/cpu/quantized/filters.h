// How a quantized layer's weights are packed, and so in which order a window is read.
//
// For filter lanes the input's levels are channels-last bytes, so a window is a few runs of adjacent bytes. A
// step compares eight bytes of a run with a panel of filters, which fills two vectors. Small groups are
// bundled to fill one. A step is masked if some filter has no weight for one of its bytes: past the end of a
// run, or in a bundle. A panel holds its whole steps and then its masked ones, each followed by the mask that
// both vectors share. A depthwise layer has one 16-bit lane for each channel instead, and a step is one tap.
//
// For pixel lanes, a list of each filter's weights and then their sum follows the panels. Each is in both
// halves of a 32-bit word, since loads broadcast nothing narrower.
#pragma once

#include "bytes.h"
#include "cpu/adder/conv.h"

namespace adderops::quantized {

// Which input the two vectors of a panel read.
enum class Form {
  kShared,    // the same
  kPaired,    // neighbouring bundles'
  kSingle,    // the second holds no filter
  kDepthwise, // each lane its own channel
};

struct Filters {
  static constexpr int64_t kHalf = kPanel / 2;
  // The most terms that a 16-bit sum holds.
  static constexpr int64_t kListedWindow = 0xffff / 0xff;

  Image weight;
  int64_t outputs, group_outputs, window;
  bool depthwise, paired;
  bool listed;                                    // for pixel lanes, which lose on larger groups
  int64_t bundle_inputs;                          // channels under one vector
  int64_t span_inputs, span_outputs, span_panels; // a span is one panel's groups, or one group's panels
  int64_t runs, run_taps;              // a run is a whole row of the kernel where its taps are adjacent
  int64_t whole_in_run, masked_in_run; // steps
  int64_t whole, steps, panels, panel_bytes;

  explicit Filters(const adderops_conv &p)
      : weight(p.weight), outputs(p.weight.sizes[0]), group_outputs(outputs / p.groups),
        window(weight.elements(1)), depthwise(p.groups > 1 && weight.channels == 1 && group_outputs == 1),
        listed(window <= (group_outputs <= kPanel ? kListedWindow : 32)) {
    const int64_t lanes = depthwise ? kLanes<int16_t> : kPanel;
    const int64_t bundled = std::clamp<int64_t>((depthwise ? lanes : kHalf) / group_outputs, 1, p.groups);
    paired = !depthwise && bundled * group_outputs == kHalf && bundled < p.groups;
    const int64_t span = paired ? 2 * bundled : bundled;
    bundle_inputs = bundled * weight.channels;
    span_inputs = span * weight.channels, span_outputs = span * group_outputs;
    span_panels = ceil_div(span_outputs, lanes);
    panels = ceil_div(p.groups, span) * span_panels;
    run_taps = !depthwise && bundled == p.groups && p.dilation[1] == 1 ? weight.size[1] : 1;
    runs = weight.pixels() / run_taps;
    const int64_t run = run_taps * bundle_inputs;
    whole_in_run = depthwise ? 1 : bundled == 1 ? run / 8 : 0;
    masked_in_run = depthwise ? 0 : ceil_div(run, 8) - whole_in_run;
    whole = runs * whole_in_run, steps = whole + runs * masked_in_run;
    panel_bytes = step_offset(steps);
  }

  int64_t first_input(int64_t panel) const { return panel / span_panels * span_inputs; }
  Range outputs_of(int64_t panel) const {
    const int64_t span = panel / span_panels * span_outputs, first = span + panel % span_panels * kPanel;
    return {first, std::min({first + (depthwise ? 2 : 1) * kPanel, span + span_outputs, outputs})};
  }
  Form form(Range channels) const {
    if (depthwise)
      return Form::kDepthwise;
    return channels.size() <= kHalf ? Form::kSingle : paired ? Form::kPaired : Form::kShared;
  }
  int64_t step_offset(int64_t step) const {
    return (depthwise ? step : 2 * step + std::max<int64_t>(0, step - whole)) * kVectorBytes;
  }
  int64_t list_offset(int64_t filter) const {
    return panels * panel_bytes + filter * (window + 1) * sizeof(uint32_t);
  }
  int64_t bytes() const { return list_offset(listed ? outputs : 0); }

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

  // Calls body(channel, row, column) in the order of the lists.
  template <class Body> void each_term(const Body &body) const {
    for (int64_t channel = 0; channel < weight.channels; ++channel)
      for (int64_t row = 0; row < weight.size[0]; ++row)
        for (int64_t column = 0; column < weight.size[1]; ++column)
          body(channel, row, column);
  }

  void pack(const uint8_t *from, uint8_t *packed, const adderops_runtime &runtime) const {
    parallel_tasks(runtime, panels, panels, [&](int64_t panel) {
      uint8_t *to = packed + panel * panel_bytes;
      std::memset(to, 0, panel_bytes);
      for (int64_t k = outputs_of(panel).begin, lane = 0; k < outputs_of(panel).end; ++k, ++lane) {
        const uint8_t *filter = from + weight.offset(k, 0, 0);
        const int64_t first = first_input(panel) + (paired && lane >= kHalf ? bundle_inputs : 0);
        pack_lane(filter, k / group_outputs * weight.channels - first, lane, to);
        if (listed)
          pack_list(filter, reinterpret_cast<uint32_t *>(packed + list_offset(k)));
      }
    });
  }

private:
  // `own` is the filter's first channel within its bundle.
  void pack_lane(const uint8_t *filter, int64_t own, int64_t lane, uint8_t *panel) const {
    each_step([&](int64_t step, int64_t row, int64_t column, int64_t byte) {
      const uint8_t *run = filter + weight.offset(0, row, column);
      uint8_t *to = panel + step_offset(step);
      if (depthwise) {
        reinterpret_cast<int16_t *>(to)[lane] = *run;
        return;
      }
      if (step < whole && weight.channel_stride == 1 && byte + 8 <= bundle_inputs) {
        std::memcpy(to + 8 * lane, run + byte, 8);
        return;
      }
      for (int64_t i = 0, tap = byte / bundle_inputs, c = byte % bundle_inputs; i < 8 && tap < run_taps;
           ++i) {
        if (c >= own && c < own + weight.channels) {
          to[8 * lane + i] = run[tap * weight.stride[1] + (c - own) * weight.channel_stride];
          if (step >= whole)
            to[2 * kVectorBytes + lane % kHalf * 8 + i] = 0xff;
        }
        if (++c == bundle_inputs)
          c = 0, ++tap;
      }
    });
  }

  void pack_list(const uint8_t *filter, uint32_t *to) const {
    uint32_t sum = 0;
    each_term([&](int64_t channel, int64_t row, int64_t column) {
      sum += *to++ = 0x10001u * filter[weight.offset(0, row, column) + channel * weight.channel_stride];
    });
    *to = sum;
  }
};

} // namespace adderops::quantized
