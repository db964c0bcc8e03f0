// Packing, buffers and the division of work, for every pass of the Ghost operator.
#include "cpu/ghost/cheap.h"

namespace adderops::ghost {
namespace {

// A band's input and output stay in L2 while its blocks, which share cache lines, take their turns.
constexpr int64_t kBandBytes = 256 << 10;
// Fewer rows would mostly recompute their neighbours'.
constexpr int64_t kLeastRows = 14;
// About 10 microseconds of work, several times the cost of waking a thread.
constexpr int64_t kThreadBytes = 128 << 10;
// Slices for each thread, so that a slow core holds up the others little.
constexpr int64_t kSlicesPerThread = 4;

Scratch *thread_scratch() {
  thread_local Scratch scratch[7];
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

Tiling::Tiling(const adderops_ghost &geometry, int64_t height, int64_t blocks, int64_t element,
               const adderops_runtime &runtime)
    : runtime_(runtime), batch_(geometry.input[0]), height_(height), blocks_(blocks) {
  const auto bytes = [&](const int64_t (&sizes)[4]) { return sizes[1] * sizes[2] * sizes[3] * element; };
  const int64_t sample_bytes = bytes(geometry.input) + bytes(geometry.output);
  threads_ = std::clamp<int64_t>(batch_ * sample_bytes / kThreadBytes, 1, runtime.threads);
  const int64_t resident =
      geometry.channels_last ? sample_bytes : 3 * geometry.input[2] * geometry.input[3] * kVectorBytes;
  const int64_t wanted = std::max(ceil_div(resident, kBandBytes), ceil_div(threads_, batch_));
  bands_ = std::clamp<int64_t>(height / kLeastRows, 1, wanted);
  slices_ = std::min(batch_ * bands_, threads_ == 1 ? 1 : threads_ * kSlicesPerThread);
  groups_ = std::min(blocks, ceil_div(threads_, slices_));
}

template class Cheap<float>;
template class Cheap<double>;
template struct Workspace<float>;
template struct Workspace<double>;

} // namespace adderops::ghost
