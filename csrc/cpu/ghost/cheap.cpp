// Packing, tiling and buffers, for every pass of the Ghost operator.
#include "cpu/ghost/sweep.h"

namespace adderops::ghost {
namespace {

// A slice's sums for a block take as long to clear and add up as a few pixels do.
constexpr int64_t kSlicePixels = 256;

} // namespace

template <class T> Job Cheap<T>::job(const int64_t (&sizes)[4], bool sums) const {
  const int64_t pixels = input[2] * input[3], out_pixels = output[2] * output[3];
  const int64_t values = input[1] * pixels + output[1] * out_pixels;
  const int64_t staged = channels_last && !is_narrow(dtype) ? 0 : pixels * kLanes<T>;
  // A sweep needs no more of the rows around it than any of its groups does. Planes want long runs.
  const bool sweeps = can_sweep() && channels_last;
  return {.batch = sizes[0],
          .height = sizes[2],
          .width = sizes[3],
          .columns = blocks(),
          .bytes = (values + staged) * int64_t(sizeof(T)),
          .work = moving<T>(values) + out_pixels * blocks() * multiplier * taps(),
          .least_rows = sweeps ? kSweepRows : 9,
          .unit = can_sweep() ? kSweepRows : 1,
          .slice_pixels = sums ? kSlicePixels : 0};
}

template <class T> double Cheap<T>::row_steps() const {
  const int64_t loops = !multiplier || can_sweep() ? 1 : multiplier * (stride * stride + 2);
  return loops * blocks() * ceil_div(output[3], Traffic::kStepPixels);
}

template <class T> void Cheap<T>::pack_weights(const T *weight) const {
  for (int64_t block = 0; block < blocks(); ++block)
    for (int64_t filter = 0; filter < multiplier; ++filter)
      gather<T>({weight, 0, taps(), 1}, 0, cheap(block, filter), {0, taps()},
                {weights(block, filter), kLanes<T>, kLanes<T>});
}

template <class T> void Cheap<T>::pack_norm(int which, const adderops_norm &norm) const {
  const auto pack = [&](Lanes lanes, T *to) {
    const auto affine = Affine<T>::of(norm, eps[which], reading<T>(lanes));
    std::memcpy(to, &affine, sizeof affine);
  };
  for (int64_t block = 0; block < blocks(); ++block)
    if (which == 0)
      pack(primary(block), packed_ + block * block_size());
    else
      for (int64_t filter = 0; filter < multiplier; ++filter)
        pack(cheap(block, filter), weights(block, filter) - kAffine);
}

template <class T>
Workspace<T>::Workspace(const Cheap<T> &cheap, Traffic &traffic)
    : cheap_(cheap), kernels(RowKernels<T>::choose(cheap.kernel[1], cheap.stride)),
      row(row_buffer_.get<Vec<T>>(cheap.can_sweep() ? 0 : round_up(cheap.input[3], kRowTile))),
      traffic(traffic) {}

template <class T> Window<T> &Workspace<T>::window() {
  return window_ ? *window_ : window_.emplace(cheap_.kernel[0], cheap_.input[3], cheap_.kernel[1] / 2, false);
}

template <class T> Window<T> &Workspace<T>::spread() {
  return spread_
             ? *spread_
             : spread_.emplace(cheap_.kernel[0], cheap_.input[3], cheap_.kernel[1] / 2, cheap_.stride > 1);
}

template class Cheap<float>;
template class Cheap<double>;
template class Workspace<float>;
template class Workspace<double>;

} // namespace adderops::ghost
