// What a fused layer does to the adder output y on its way out: activation(y * scale + shift + residual).
#pragma once

#include "conv.h"
#include "cpu/activation.h"

namespace adderops {

template <class T> struct Epilogue {
  const T *scale, *shift;
  const T *residual; // laid out as the output, or null
  int64_t activation;

  // Calls body(finish), where finish(y, scale, shift, offset, lanes) completes a vector at that offset.
  template <class Body> ADDEROPS_INLINE void with_finish(const Body &body) const {
    with_activation<T>(activation, [&](auto activate) {
      body([activate, residual = residual](Vec<T> y, Vec<T> scales, Vec<T> shifts, int64_t offset,
                                           int64_t lanes) {
        y = y * scales + shifts;
        return activate(residual ? y + load_first(residual + offset, lanes) : y);
      });
    });
  }

  // The epilogue of the channels from `channel` on, for offsets that count from `origin`.
  Epilogue from(int64_t channel, int64_t origin) const {
    return {scale + channel, shift + channel, residual ? residual + origin : nullptr, activation};
  }

  // Finishes a call's whole output in place.
  void apply(const Call<T> &call) const {
    constexpr int64_t kElementsPerTask = 1 << 15;
    const Image &output = call.conv.output;
    const int64_t size = output.elements(call.conv.batch),
                  line = output.channels_last() ? output.channels : output.pixels();
    const int64_t tasks = std::min(ceil_div(size, kElementsPerTask), size / line);
    parallel_tasks(call.runtime, tasks, tasks,
                   [&](int64_t task) { apply(call.result, output, part(size, tasks, task, line)); });
  }

  // Finishes a range of the output's elements in place: whole pixels if channels-last, else whole channels.
  void apply(T *out, const Image &output, Range elements) const {
    const bool by_pixel = output.channels_last();
    const int64_t size = by_pixel ? output.channels : output.pixels();
    with_finish([&](auto finish) {
      for (int64_t line = elements.begin; line < elements.end; line += size)
        for (int64_t i = 0; i < size; i += kLanes<T>) {
          const int64_t lanes = std::min<int64_t>(kLanes<T>, size - i), at = line + i;
          const auto of_channel = [&](const T *values) {
            return by_pixel ? load_first(values + i, lanes) : splat(values[line / size % output.channels]);
          };
          store_first(out + at,
                      finish(load_first(out + at, lanes), of_channel(scale), of_channel(shift), at, lanes),
                      lanes);
        }
    });
  }
};

} // namespace adderops
