// The three ways of running depthwise and narrow-group layers, and what they share. choice.cpp picks one.
#pragma once

#include "cpu/adder/epilogue.h"
#include "cpu/adder/lookahead.h"

namespace adderops::narrow {

enum class Direction { kForward, kInputGrad, kWeightGrad };

// In place, for small square filters. It exists for float on AVX2 and AVX-512, which have masked loads.
// Returns whether it took the call.
bool try_sliding(const Call<float> &call, Direction direction);

// In place and in the order of memory, for depthwise layers with few taps.
template <class T> bool can_stream(const Conv &conv);
template <class T> void run_streamed(const Call<T> &call, Direction direction);

// Through padded copies with channels in the lanes, for any layout, filter and narrow group.
template <class T> bool can_frame(const Conv &conv);
template <class T> void run_framed(const Call<T> &call, Direction direction);

// What a term of these layers costs, relative to a dense layer's.
inline constexpr double kTermCost = 3;

inline Stencil stencil_of(const Conv &conv, Direction direction) {
  return direction == Direction::kInputGrad ? Stencil::of_input(conv) : Stencil::of_output(conv);
}

// A pass's tensors by their role in its stencil. `held` is laid out as the targets, and may be null.
template <class T> struct Operands {
  const T *source, *held;
  T *target; // null for the weight gradient

  Operands(const Call<T> &call, Direction direction)
      : source(direction == Direction::kInputGrad ? call.operand : call.input),
        held(direction == Direction::kInputGrad    ? call.input
             : direction == Direction::kWeightGrad ? call.operand
             : call.epilogue                       ? call.epilogue->residual
                                                   : nullptr),
        target(direction == Direction::kWeightGrad ? nullptr : call.result) {}
};

template <class T> bool comes_from_memory(const Conv &conv, Direction direction) {
  return Lookahead::pays(conv, sizeof(T), direction == Direction::kInputGrad ? 2 : 1);
}

} // namespace adderops::narrow
