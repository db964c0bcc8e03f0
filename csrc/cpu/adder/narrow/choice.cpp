// Which method runs each pass of a depthwise or narrow-group layer.
#include "methods.h"

namespace adderops {
namespace {

using namespace narrow;

// Measured limits, in pairs of a group's input and output channels, and in output pixels.
constexpr int64_t kFewPairs = 4, kSmallMap = 64, kLargeMap = 1024;

// Whether frames beat the dense kernels, whose shorter terms repay packing once a group has several channels.
template <class T> bool framing_pays(const Conv &conv, Direction direction) {
  const int64_t pairs = conv.in_channels * conv.out_channels, pixels = conv.output.pixels();
  // Only equal numbers of channels rotate within a vector. Others take a frame for each source.
  const bool rotates = conv.in_channels == conv.out_channels;
  if (!conv.input.channels_last()) {
    if (pairs > kFewPairs) // the dense kernels fill few lanes on the smallest maps
      return rotates && pairs > 16 && pixels <= 16;
    return pairs == 1 || pixels < kLargeMap || kLanes<T> % conv.groups == 0 || conv.groups > kLanes<T> / 2;
  }
  if (pairs <= kFewPairs || !rotates)
    return pairs <= kFewPairs ||
           (direction == Direction::kInputGrad && conv.output.channels >= 2 * kLanes<T>);
  if (direction == Direction::kWeightGrad)
    return pairs <= 16 && conv.output.channels >= 4 * kLanes<T> && conv.weight.pixels() <= 9;
  return direction == Direction::kInputGrad || conv.weight.pixels() <= 9 || pixels < kLargeMap;
}

template <class T> void run(const Call<T> &call, Direction direction) {
  const Conv &conv = call.conv;
  if constexpr (kVectorBytes >= 32 && std::is_same_v<T, float>)
    if ((conv.in_channels * conv.out_channels <= kFewPairs || conv.output.pixels() > kSmallMap) &&
        try_sliding(call, direction))
      return;
  if (can_stream<T>(conv))
    return run_streamed(call, direction);
  if (!can_frame<T>(conv) || !framing_pays<T>(conv, direction))
    return (direction == Direction::kForward     ? PixelLanes<T>::forward
            : direction == Direction::kInputGrad ? PixelLanes<T>::input_grad
                                                 : PixelLanes<T>::weight_grad)(call);
  run_framed(call, direction);
}

} // namespace

template <class T> bool NarrowGroups<T>::suits(const Conv &conv) {
  const int64_t widest = std::max(conv.in_channels, conv.out_channels);
  // Beyond so many pairs of channels in a group, the dense kernels repay their packing with shorter terms.
  // They pack channels-last tensors more slowly, and fill fewer lanes on the smallest maps.
  const int64_t pairs = conv.input.channels_last() || conv.output.pixels() <= kSmallMap ? 64 : 12;
  return widest <= 16 && conv.in_channels * conv.out_channels <= pairs && (conv.groups > 1 || widest == 1);
}

template <class T> void NarrowGroups<T>::forward(const Call<T> &call) { run(call, Direction::kForward); }
template <class T> void NarrowGroups<T>::input_grad(const Call<T> &call) { run(call, Direction::kInputGrad); }
template <class T> void NarrowGroups<T>::weight_grad(const Call<T> &call) {
  run(call, Direction::kWeightGrad);
}

template struct NarrowGroups<float>;
template struct NarrowGroups<double>;

} // namespace adderops
