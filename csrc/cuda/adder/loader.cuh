// The geometry of tiled.cuh: where a block works, and how its operands reach shared memory.
#pragma once

#include "gather.cuh"
#include "tile.cuh"

namespace adderops {

struct TiledParams {
  Gather gather;
  Divisor channel_tiles, pixel_tiles, groups; // a block's index, which ends with its split
  int64_t split_channels;                     // source channels in each split but the last
  uint64_t part_bytes;                        // from one split's result to the next
};

// Only sample strides and addresses are 64-bit in this kernel.
inline bool fits_tiled(const Gather &g) {
  constexpr uint64_t kLimit = 1 << 30;
  const uint64_t strides = g.source.channel | g.source.row | g.source.column | g.input.channel;
  const uint64_t group_weights = g.result_channels * g.weight.sample + g.source_channels * g.weight.channel;
  return uint64_t(g.rows.reach() | g.columns.reach()) < kLimit && strides < 2 * kLimit &&
         (group_weights | g.weight.row | g.weight.column) < 2 * kLimit;
}

// Where a block works. Blocks that read the same pixels are neighbours, for the L2 cache.
template <Pass P, class T> struct Place {
  ADDEROPS_INLINE Place(const TiledParams &params, int64_t block) : g(params.gather) {
    first_channel = params.channel_tiles.peel(block) * T::kChannels;
    channels = int(lesser<int64_t>(T::kChannels, g.result_channels - first_channel));
    if (P == Pass::kInputGrad)
      column_phase = int(g.columns.phases.peel(block)), row_phase = int(g.rows.phases.peel(block));
    row = g.rows.walk<P>(row_phase), column = g.columns.walk<P>(column_phase);
    first_pixel = params.pixel_tiles.peel(block) * T::kPixels;
    group = params.groups.peel(block), split = int(block);
    first_source = split * params.split_channels;
    sources = int(lesser(params.split_channels, g.source_channels - first_source));
  }

  struct Pixel {
    int64_t sample;
    int row, column; // positions in the phase
  };

  ADDEROPS_INLINE Pixel pixel(int index) const {
    int64_t flat = first_pixel + index;
    const int w = int(g.columns.positions.peel(flat)), h = int(g.rows.positions.peel(flat));
    return {flat, h, w};
  }

  // Of a pixel's first channel, as `Tile::Shared::offsets` holds it.
  ADDEROPS_INLINE int64_t offset(int index) const {
    const Pixel p = pixel(index);
    const int h = row_phase + p.row * int(row.result_step),
              w = column_phase + p.column * int(column.result_step);
    const bool exists = p.sample < g.batch && h < int(g.rows.result_size) && w < int(g.columns.result_size);
    const Address at = g.result.at(p.sample, group * g.result_channels + first_channel, h, w);
    return exists ? int64_t(at - g.result.data) : -1;
  }

  const Gather &g;
  int64_t group, first_channel, first_pixel, first_source;
  int split, sources, channels, row_phase = 0, column_phase = 0;
  Walk row, column;
};

// One thread's part in moving stages from global to shared memory.
template <Pass P, class T> class Loader {
public:
  ADDEROPS_INLINE Loader(const Place<P, T> &place, int slice, int thread)
      : place_(place), g_(place.g), thread_(held(thread)), remaining_(place.sources - slice * kDepth) {
    const int64_t first_source = place.first_source + slice * kDepth;
#pragma unroll
    for (int i = 0; i < T::kMovedPixels; ++i) {
      const auto pixel = place.pixel(thread + i * T::kSliceThreads);
      tops_[i] = unsigned(place.row.source_origin + pixel.row * place.row.source_step);
      lefts_[i] = unsigned(place.column.source_origin + pixel.column * place.column.source_step);
      // Pixels and channels beyond the result repeat real ones, and are never written.
      planes_[i] = g_.source.at(lesser(pixel.sample, g_.batch - 1),
                                place.group * g_.source_channels + first_source, 0, 0);
    }
    filters_ = g_.weight_at(place.group, place.first_channel, place.row, place.column) +
               (first_source + weight_depth_) * g_.weight.channel;
#pragma unroll
    for (int i = 0; i < T::kMovedWeights; ++i)
      filter_offsets_[i] = held(lesser(int(thread_ / kDepth) + i * kWeightStep, place.channels - 1) *
                                unsigned(g_.weight.sample));
  }

  // Source channels from the fetched stage onward: under kDepth in the last, and not positive after it.
  ADDEROPS_INLINE int remaining() const { return remaining_; }

  ADDEROPS_INLINE void fetch() {
    Address starts[T::kMovedPixels];
    bool inside[T::kMovedPixels];
#pragma unroll
    for (int i = 0; i < T::kMovedPixels; ++i) {
      const unsigned h = tops_[i] + tap_row_ * unsigned(place_.row.source_tap_step);
      const unsigned w = lefts_[i] + tap_column_ * unsigned(place_.column.source_tap_step);
      starts[i] =
          planes_[i] + uint64_t(h) * unsigned(g_.source.row) + uint64_t(w) * unsigned(g_.source.column);
      inside[i] = h < unsigned(g_.rows.source_size) && w < unsigned(g_.columns.source_size);
    }
    fetch_runs(source_, starts, inside, unsigned(g_.source.channel), remaining_, format());

    const Address tap = filters_ + (tap_row_ * tap_row_bytes_ + tap_column_ * tap_column_bytes_);
#pragma unroll
    for (int i = 0; i < T::kMovedWeights; ++i)
      weights_[i] = weight_depth_ < remaining_ ? read<float>(tap + filter_offsets_[i]) : 0;
  }

  ADDEROPS_INLINE void advance() {
    if (++tap_column_ < int(place_.column.taps))
      return;
    tap_column_ = 0;
    if (++tap_row_ < int(place_.row.taps))
      return;
    constexpr int kStep = kDepth * T::kSlices;
    tap_row_ = 0, remaining_ -= kStep, filters_ += kStep * g_.weight.channel;
#pragma unroll
    for (int i = 0; i < T::kMovedPixels; ++i)
      planes_[i] += kStep * g_.source.channel;
  }

  ADDEROPS_INLINE void stash(typename T::Stage &stage) {
    widen(source_, format());
#pragma unroll
    for (int i = 0; i < T::kMovedPixels; ++i) {
      const float *v = source_[i];
      stage.source[0][thread_ + i * T::kSliceThreads] = pack(v);
      stage.source[1][thread_ + i * T::kSliceThreads] = pack(v + 4);
      if (P == Pass::kInputGrad)
        sums_[i] += ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
    }
#pragma unroll
    for (int i = 0; i < T::kMovedWeights; ++i)
      stage.weights[weight_slot_ + i * kWeightStep] = weights_[i];
  }

  // Each pixel's Σ g since the last call.
  ADDEROPS_INLINE void publish_sums(float (&sums)[T::kPixels]) {
#pragma unroll
    for (int i = 0; i < T::kMovedPixels; ++i)
      sums[thread_ + i * T::kSliceThreads] = sums_[i], sums_[i] = 0;
  }

private:
  ADDEROPS_INLINE Format format() const { return format_of<P == Pass::kForward>(g_.source); }

  static constexpr int kWeightStep = T::kSliceThreads / kDepth;

  const Place<P, T> &place_;
  const Gather &g_;
  const unsigned thread_;
  // A warp reads 8 × 4 weights, which is a few cache lines in either layout and either pass.
  const int weight_depth_ = held(thread_ % kDepth);
  const unsigned weight_slot_ = held(weight_depth_ * T::kWeightPitch + thread_ / kDepth);
  const unsigned tap_row_bytes_ = held(unsigned(place_.row.tap_step * g_.weight.row));
  const unsigned tap_column_bytes_ = held(unsigned(place_.column.tap_step * g_.weight.column));
  int remaining_, tap_row_ = 0, tap_column_ = 0;
  Address planes_[T::kMovedPixels], filters_;
  unsigned tops_[T::kMovedPixels], lefts_[T::kMovedPixels], filter_offsets_[T::kMovedWeights];
  float source_[T::kMovedPixels][kDepth], weights_[T::kMovedWeights], sums_[T::kMovedPixels] = {};
};

} // namespace adderops
