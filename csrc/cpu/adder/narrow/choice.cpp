// Which method runs each pass of a depthwise or narrow-group layer.
#include "methods.h"

namespace adderops {
namespace {

using namespace narrow;

template <class T> void run(const Call<T> &call, Direction direction) {
  const Conv &conv = call.conv;
  if constexpr (kVectorBytes >= 32 && std::is_same_v<T, float>)
    if (try_sliding(call, direction))
      return;
  if (can_stream<T>(conv))
    return run_streamed(call, direction);
  if (!can_frame<T>(conv))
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
  const int64_t pairs = conv.input.channels_last() || conv.output.pixels() <= 64 ? 64 : 12;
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
