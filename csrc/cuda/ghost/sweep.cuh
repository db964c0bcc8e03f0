// How the passes with a window divide the maps.
//
// The samples are stacked into one tall image, with rows of zeros between them that serve as padding. A block
// owns up to 32 channels of a band of that image, and sweeps down it a few rows a step, a patch to a thread.
// Maps too wide for that are cut into strips, which overlap by a patch on each side.
//
// Everything lies on the input's grid. Under a stride of 2, a patch in an even row has two output columns.
#pragma once

#include <algorithm>

#include "../divisor.cuh"
#include "patch.cuh"

namespace adderops::ghost {

constexpr int kMaxThreads = 256;
constexpr int kMaxChannels = kLineQuads * kEdge;
constexpr int kMinThreads = 2 * kWarp;
constexpr int kMaxTaps = 7;     // along an axis
constexpr int kRingSlots = 520; // patches: the backward kernel then just fits 64 KB
constexpr int kMaxSteps = 256;  // bounds the length of a thread's float32 sums

struct Tiling {
  Tiling(const adderops_ghost &ghost, int64_t blocks_at_once)
      : channels(ghost.input[1]), height(ghost.input[2]), width(ghost.input[3]),
        pad_rows(int(ghost.kernel[0] / 2)), pad_columns(int(ghost.kernel[1] / 2)), strided(ghost.stride == 2),
        period(ceil_div(height + pad_rows, ghost.stride) * ghost.stride),
        rows(ghost.input[0] * period.value) {
    shape_step(ghost);
    const int64_t wanted = std::max<int64_t>(1, blocks_at_once / (sets.value * strips.value));
    const int64_t steps =
        std::min<int64_t>(kMaxSteps, ceil_div(ceil_div(rows, wanted) + 2 * pad_rows, step_rows));
    band_rows = int(steps * step_rows - 2 * pad_rows);
    parts = strips.value * ceil_div(rows, band_rows);
    ring_rows = step_rows + 2 * pad_rows, pitch = (line + 1) * quads;
    threads = std::max(kMinThreads, int(ceil_div(step_rows * line * quads, kWarp)) * kWarp);
    slices = threads / quads / (2 * pad_rows + 1);
    line_inverse_ = int(ceil_div(1 << 16, line)), slices_inverse_ = int(ceil_div(1 << 16, slices));
  }

  __host__ __device__ int64_t blocks() const { return sets.value * parts; }
  __host__ __device__ int ring_slots() const { return ring_rows * pitch + quads; }

  // cell / line and cell / slices, which are exact for fewer than 256 cells.
  ADDEROPS_INLINE int row_of(int cell) const { return cell * line_inverse_ >> 16; }
  ADDEROPS_INLINE int tap_row_of(int cell) const { return cell * slices_inverse_ >> 16; }

  int64_t channels, height, width;
  int pad_rows, pad_columns;
  int strided;
  Divisor period; // rows from one sample to the next
  int64_t rows;
  Divisor sets, strips;                   // a block's index, which ends with its band
  int64_t parts;                          // blocks that share a set of channels
  int quads = 1, line = 1, step_rows = 1; // a thread's index: its channels, its patch in the row, and its row
  int overlap = 0;                        // patches at each end of a line that belong to the next strip
  int band_rows, ring_rows, pitch;        // the pitch counts slots, with a gap of zeros between rows
  int threads;
  int slices; // threads that share a tap row of the filters' gradient

private:
  int line_inverse_, slices_inverse_;

  // Takes the number of channels that keeps most threads busy, discounted where a warp's accesses are short.
  void shape_step(const adderops_ghost &ghost) {
    const int64_t all_quads = ceil_div(channels, kEdge), patches = ceil_div(width, kEdge);
    const int run_bytes = ghost.dtype == ADDEROPS_FLOAT32 ? 16 : 8;
    constexpr float kSectorBytes = 32;
    float best = 0;
    int64_t best_strips = 1;
    for (int q = 1; q <= std::min<int64_t>(kLineQuads, all_quads); ++q) {
      const int cells = kRingSlots / q - 1,
                longest = std::min(kMaxThreads / q, cells / (1 + 2 * pad_rows) - 1);
      const int shared = patches > longest && pad_columns > 0;
      const int64_t cuts = ceil_div(patches, longest - 2 * shared);
      const int length = int(ceil_div(patches, cuts)) + 2 * shared;
      const int fitting = std::min(kMaxThreads / (length * q), cells / (length + 1) - 2 * pad_rows);
      const int tall = int(std::min<int64_t>(fitting, rows + 2 * pad_rows));
      const float bytes = float(run_bytes * (ghost.channels_last && q < all_quads ? q
                                             : ghost.channels_last                ? kWarp
                                                                                  : kWarp / q));
      const float busy = tall * (float(patches) / cuts) * (float(all_quads) / ceil_div(all_quads, q));
      if (const float score = busy * bytes / (bytes + kSectorBytes); score > best)
        best = score, best_strips = cuts, quads = q, line = length, step_rows = tall, overlap = shared;
    }
    sets = ceil_div(all_quads, quads), strips = best_strips;
  }
};

// Where a thread's patch lies in one step.
struct Site {
  int64_t sample, row, column;
  int columns; // 0 outside the maps
  bool owned;  // inside the maps, and not merely a neighbour of what the block owns
};

// A thread's place in the sweep. Rows count from the top of the block's band.
struct Sweep : Share {
  ADDEROPS_INLINE Sweep(const Tiling &tiling, int64_t block)
      : Share(tiling.sets.peel(block), tiling.quads, tiling.channels), t(tiling) {
    part = block;
    const int64_t strip = t.strips.peel(block);
    first_row = block * t.band_rows;
    rows = int(lesser<int64_t>(t.band_rows, t.rows - first_row));
    const int cell = threadIdx.x / t.quads;
    quad = threadIdx.x - cell * t.quads, row = t.row_of(cell), patch = cell - row * t.line;
    first_column_ = (strip * (t.line - 2 * t.overlap) - t.overlap) * kEdge;
    columns_ =
        active() && column() >= 0 && column() < t.width ? int(lesser<int64_t>(kEdge, t.width - column())) : 0;
    owner_ = patch >= t.overlap && patch < t.line - t.overlap;
  }

  ADDEROPS_INLINE bool active() const { return row < t.step_rows; }

  // Keeps the compiler from holding a base address for every map throughout a loop that is short of
  // registers.
  ADDEROPS_INLINE void forget_addresses() { quad = held(quad), patch = held(patch); }

  // In the step whose first row is `top`.
  ADDEROPS_INLINE Site site(int top) const {
    const int offset = top + row;
    int64_t sample = first_row + offset;
    const bool exists = uint64_t(sample) < uint64_t(t.rows) && offset < rows + t.pad_rows;
    const int64_t h = t.period.peel(sample = exists ? sample : 0);
    const int columns = exists && h < t.height ? columns_ : 0;
    return {sample, h, column(), columns, columns > 0 && owner_ && unsigned(offset) < unsigned(rows)};
  }

  ADDEROPS_INLINE Site on_output(Site site) const {
    if (!t.strided)
      return site;
    const bool even = !(site.row & 1);
    return {site.sample, site.row >> 1, site.column >> 1, even ? (site.columns + 1) >> 1 : 0,
            even && site.owned};
  }

  ADDEROPS_INLINE Address at(const Maps &maps, const Site &site, int filter = 0) const {
    return maps.data + channel() * maps.channel + filter * maps.filter + site.column * maps.column +
           site.sample * maps.sample + site.row * maps.row;
  }

  const Tiling &t;
  int64_t first_row;
  int rows; // of the block
  int patch, row;

private:
  ADDEROPS_INLINE int64_t column() const { return first_column_ + patch * kEdge; }

  int64_t first_column_;
  int columns_;
  bool owner_;
};

} // namespace adderops::ghost
