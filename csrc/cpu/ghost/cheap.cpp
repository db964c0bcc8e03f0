// Packing and buffers, for every pass of the Ghost operator.
#include "cpu/ghost/cheap.h"

namespace adderops::ghost {
namespace {

Scratch *thread_scratch() {
  thread_local Scratch scratch[8];
  return scratch;
}

} // namespace

template <class T> void Cheap<T>::pack_weights(const T *weight) const {
  for (int64_t block = 0; block < blocks(); ++block)
    for (int64_t filter = 0; filter < multiplier; ++filter) {
      const Lanes lanes = cheap(block, filter);
      Vec<T> turned[kMaxKernel * kMaxKernel];
      gather(weight + lanes.first * taps(), lanes.step * taps(), 1, lanes.count, taps(), turned);
      std::memcpy(weights(block, filter), turned, taps() * kVectorBytes);
    }
}

template <class T> void Cheap<T>::pack_norm(int which, const adderops_norm &norm) const {
  const auto pack = [&](Lanes lanes, T *to) {
    store(to, read_lanes<T>(norm.mean, lanes));
    store(to + kLanes<T>,
          inverse_deviation<T>(norm, lanes, eps[which]) * read_lanes<T>(norm.weight, lanes, 1));
    store(to + 2 * kLanes<T>, read_lanes<T>(norm.bias, lanes));
  };
  for (int64_t block = 0; block < blocks(); ++block)
    if (which == 0)
      pack(primary(block), packed_ + block * block_size());
    else
      for (int64_t filter = 0; filter < multiplier; ++filter)
        pack(cheap(block, filter), weights(block, filter) - kAffine);
}

template <class T>
Workspace<T>::Workspace(const Cheap<T> &cheap)
    : staging(thread_scratch()), kernels(RowKernels<T>::choose(cheap.kernel[1], cheap.stride)),
      window(cheap.multiplier ? cheap.kernel[0] : 0, cheap.input[3], cheap.kernel[1] / 2, staging[5]),
      row(staging[6].get<Vec<T>>(round_up(cheap.input[3], kRowTile))) {}

template <class T> Window<T> &Workspace<T>::spread(const Cheap<T> &cheap) {
  if (!spread_)
    spread_.emplace(cheap.kernel[0], cheap.input[3], cheap.kernel[1] / 2, staging[7]);
  return *spread_;
}

template class Cheap<float>;
template class Cheap<double>;
template struct Workspace<float>;
template struct Workspace<double>;

} // namespace adderops::ghost
