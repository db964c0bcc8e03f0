// A block of target channels' weights for a chunk of source channels, as [tap][source][target].
#pragma once

#include "blocks.h"
#include "staging.h"

namespace adderops {

class PackedFilters {
public:
  // The floats that a chunk of `sources` needs.
  static int64_t size(const Conv &conv, int64_t width, int64_t sources) {
    return (sources + 2) * conv.weight.pixels() * width;
  }

  // The ranges count within the group. Rows are whole vectors, with zeros past the last target.
  PackedFilters(const Call<float> &call, bool forward, int64_t group, Range targets, Range sources,
                float *memory)
      : call_(call), forward_(forward),
        weight_(call.weight + group * call.conv.out_channels * call.conv.window), targets_(targets),
        sources_(sources), packed_(memory) {}

  const float *data() const { return packed_; }
  int64_t tap(const Axis::Tap &i, const Axis::Tap &j) const { return (i.weight + j.weight) / tap_stride_; }

  void pack() {
    const Range targets = targets_, sources = sources_;
    const int64_t channel_stride = tap_stride_ == 1 ? taps_ : 1, count = sources.size(),
                  window = call_.conv.window;
    const int64_t target_stride = forward_ ? window : channel_stride,
                  source_stride = forward_ ? channel_stride : window;
    const float *from = weight_ + targets.begin * target_stride + sources.begin * source_stride;
    const auto row = [packed = packed_, count, width = width_](int64_t tap, int64_t source) {
      return packed + (tap * count + source) * width;
    };
    if (target_stride == 1) {
      for (int64_t s = 0; s < count; ++s)
        for (int64_t t = 0; t < taps_; ++t)
          for (int64_t i = 0; i < targets.size(); i += L)
            store(row(t, s) + i, load_first(from + s * source_stride + t * tap_stride_ + i,
                                            std::min<int64_t>(L, targets.size() - i)));
    } else if (source_stride == 1) {
      for (int64_t t = 0; t < taps_; ++t)
        transpose_runs<true>(from + t * tap_stride_, target_stride, targets.size(), count,
                             [&](int64_t s) { return row(t, s); });
    } else { // taps are innermost, and in the forward pass one source's follow another's
      for (int64_t s = 0, t = 0; s < count;)
        transpose_runs<true>(from + s * source_stride, target_stride, targets.size(),
                             forward_ ? count * taps_ : taps_, [&](int64_t) {
                               float *to = row(t, s);
                               if (++t == taps_)
                                 t = 0, ++s;
                               return to;
                             });
    }
    if (forward_)
      sum_taps(count);
  }

  // What the weights add to the expanded form: -w under the taps in `inside`, and -|w| under the others.
  void add_constants(uint64_t inside, float *totals) const {
    for (int64_t i = 0; i < width_; i += L) {
      Vec<float> total = load(totals + i);
      for (int64_t t = 0; t < taps_; ++t)
        total -= load(sums_ + (2 * t + (inside >> t & 1)) * width_ + i);
      store(totals + i, total);
    }
  }

private:
  static constexpr int L = kLanes<float>;

  // For each tap, a row of sum |w| and a row of sum w.
  void sum_taps(int64_t count) {
    for (int64_t t = 0; t < taps_; ++t)
      in_blocks<2, 1>(width_ / L, [&]<int V>(Int<V>, int64_t first) {
        Vec<float> plain[V] = {}, absolute[V] = {};
        for (int64_t s = 0; s < count; ++s)
          for (int v = 0; v < V; ++v) {
            const Vec<float> w = load(packed_ + (t * count + s) * width_ + (first + v) * L);
            plain[v] += w, absolute[v] += abs(w);
          }
        for (int v = 0; v < V; ++v) {
          store(sums_ + 2 * t * width_ + (first + v) * L, absolute[v]);
          store(sums_ + (2 * t + 1) * width_ + (first + v) * L, plain[v]);
        }
      });
  }

  const Call<float> &call_;
  const bool forward_;
  const float *const weight_; // of the group
  const Range targets_, sources_;
  const int64_t width_ = round_up(targets_.size(), L), taps_ = call_.conv.weight.pixels();
  const int64_t tap_stride_ = call_.conv.weight.channels_last() ? call_.conv.in_channels : 1;
  float *const packed_, *const sums_ = packed_ + sources_.size() * taps_ * width_;
};

} // namespace adderops
