#include "filters.h"

#include <cmath>

#include "cpu/simd.h"

namespace adderops {
namespace {

// With fewer filters in a group, summing x costs more than the expanded forms save, unless it takes
// a pass over the channels and one over the taps instead of one over both.
constexpr int64_t kMinFilters = 4;
// Elements summed in T before the sum moves to double; also a task's share of the weight.
constexpr int64_t kPiece = 8192;

struct Norms {
  double own = 0, difference = 0;
};

template <class T> double measure(const T *filter, const T *neighbour, int64_t size, Norms &norms) {
  constexpr int L = kLanes<T>;
  double total = 0;
  for (int64_t begin = 0; begin < size; begin += kPiece) {
    Vec<T> sums{}, own{}, difference{};

    const auto add = [&](Vec<T> w, Vec<T> v) { sums += w, own += abs(w), difference += abs(w - v); };
    const int64_t end = std::min(size, begin + kPiece);
    int64_t i = begin;
    for (; i + L <= end; i += L)
      add(load(filter + i), load(neighbour + i));
    add(load_first(filter + i, end - i), load_first(neighbour + i, end - i));
    total += sum(sums), norms.own += sum(own), norms.difference += sum(difference);
  }
  return total;
}

} // namespace

template <class T> Filters<T> measure_filters(const Call<T> &call) {
  const Conv &conv = call.conv;
  if (conv.out_channels < (conv.weight.pixels() > 2 && conv.in_channels > 2 ? 2 : kMinFilters))
    return {};
  const int64_t filters = conv.output.channels;
  const int64_t tasks = std::clamp(filters * conv.window / (8 * kPiece), int64_t(1), filters);
  std::vector<T> sums(filters);
  std::vector<Norms> norms(filters);
  parallel_tasks(call.runtime, tasks, tasks, [&](int64_t task) {
    const Range range = part(filters, tasks, task);
    for (int64_t k = range.begin; k < range.end; ++k) {
      const T *filter = call.weight + k * conv.window;
      const T *neighbour = k % conv.out_channels ? filter - conv.window : filter + conv.window;
      sums[k] = T(measure(filter, neighbour, conv.window, norms[k]));
    }
  });
  Norms total;
  for (const Norms &n : norms)
    total.own += n.own * n.own, total.difference += n.difference * n.difference;
  if (!std::isfinite(total.own) || !(total.own <= 4 * total.difference))
    return {};
  return {true, std::move(sums)};
}

template Filters<float> measure_filters(const Call<float> &);
template Filters<double> measure_filters(const Call<double> &);

} // namespace adderops
