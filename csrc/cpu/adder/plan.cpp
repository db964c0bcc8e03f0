// Tries a few tile sizes and keeps the one with the lowest estimate of cycles.
#include "plan.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "cpu/simd.h"

namespace adderops {
static int64_t K(const char *n, int64_t d) {
  const char *v = getenv(n);
  return v ? atol(v) : d;
}
namespace {

// A block's packed targets and a chunk of packed source stay in a 512 KB second-level cache together.
const int64_t kTargetBytes = K("TB", 256) << 10, kSourceBytes = K("SB", 160) << 10;
// Terms of one target in a chunk: enough to hide the loads and stores around a register tile, and few enough
// that the source cells under the tile stay in the first-level cache.
const int64_t kChunkSteps = K("CS", 128);
const int64_t kMaxCells = K("MC", 1088), kMinCells = 64;
// Tiles of wide images keep several rows, so that the rows above and below are a small part of the packing.
constexpr int64_t kMinRows = 8;

// Rough costs in cycles.
constexpr double kCopyVector = 3, kRevisitVector = 1.5, kFetchWeight = 0.3, kStartTask = 600;

} // namespace

Plan::Plan(const Workload &work)
    : threads(work.threads), sizes_{work.images, work.rows.targets, work.columns.targets},
      groups_(work.groups), channels_(work.target_channels), lanes_(kVectorBytes / work.element_size) {
  const Planes shared_rows(work.rows, true), own_rows(work.rows, false);
  const Planes shared_columns(work.columns, true), own_columns(work.columns, false);
  Plan trial = *this;
  double best = INFINITY;
  for (const Planes *columns : {&own_columns, &shared_columns}) {
    trial.share_columns = columns == &shared_columns;
    if (trial.share_columns && !columns->halo)
      break;
    int64_t tiles = 0;
    for (int64_t cells = kMaxCells; cells >= kMinCells; cells = cells * 3 / 4) {
      trial.cut_pixels(work, *columns, cells);
      if (std::exchange(tiles, trial.tiles()) == trial.tiles())
        continue;
      const int64_t height = ceil_div(sizes_[1], trial.parts_[1]);
      trial.share_rows = std::ssize(shared_rows.planes) * (height + shared_rows.halo) <=
                         std::ssize(own_rows.planes) * height;
      const double cycles = trial.cut_channels(work, trial.share_rows ? shared_rows : own_rows, *columns);
      if (cycles < best)
        best = cycles, *this = trial;
    }
  }
  if (getenv("PLAN"))
    printf("share %d parts %ld %ld %ld blocks %ld %ld chunk %ld bundle %ld\n", share_columns, parts_[0],
           parts_[1], parts_[2], group_parts_, channel_parts_, chunk, bundle);
}

// Whole images if they fit in `cells`, or else whole rows, or else parts of rows.
void Plan::cut_pixels(const Workload &work, const Planes &columns, int64_t cells) {
  const int64_t min_rows = std::min(sizes_[1], work.rows.taps.size() > 1 ? kMinRows : 1);
  parts_[2] = ceil_div(sizes_[2], round_up(std::max(cells / min_rows, kMinCells), lanes_));
  const int64_t lines = std::max<int64_t>(1, cells / columns.pitch(part(sizes_[2], parts_[2], 0, lanes_)));
  parts_[1] = ceil_div(sizes_[1], lines);
  parts_[0] = ceil_div(sizes_[0], std::max<int64_t>(1, lines / sizes_[1]));
}

// Chooses the blocks and chunks for the tiles as cut, and returns the estimate for the whole pass.
double Plan::cut_channels(const Workload &work, const Planes &rows, const Planes &columns) {
  const Box first = box(0);
  const int64_t sources = work.source_channels, taps = rows.taps.size() * columns.taps.size();
  const int64_t pitch = columns.pitch(first.columns), lines = first.images.size() * first.rows.size();
  const double vectors = std::ceil(((lines - 1.0) * pitch + first.columns.size()) / lanes_);
  const double source_lines = double(rows.planes.size() * columns.planes.size()) * first.images.size() *
                              (first.rows.size() + rows.halo);
  const double source_bytes = (source_lines * pitch + columns.halo) * work.element_size;
  const int64_t max_sources = std::max(1.0, kSourceBytes / source_bytes);
  const int64_t max_targets = std::max(1.0, kTargetBytes / (vectors * kVectorBytes));

  // Channels-last packing transposes a vector's worth of channels at a time.
  chunk = std::min(round_up(ceil_div(kChunkSteps, taps), lanes_), max_sources);
  chunk = std::min(sources, chunk > lanes_ ? chunk / lanes_ * lanes_ : chunk);
  const int64_t chunks = ceil_div(sources, chunk);

  const double pack = sources * source_lines * ceil_div(pitch, lanes_) * kCopyVector *
                      (chunk < std::min(sources, lanes_) ? 2 : 1);
  const double per_target = sources * taps * (vectors * work.term_cycles + kFetchWeight) +
                            chunks * vectors * kRevisitVector +
                            lines * ceil_div(first.columns.size(), lanes_) * kCopyVector;
  // One packed channel that outgrows the cache is read from further away by every target.
  const double penalty = std::max(1.0, std::log2(source_bytes / kSourceBytes) + 1);

  const int64_t slices = std::min(tiles(), work.max_slices);
  const int64_t channel_units = ceil_div(channels_, lanes_), group_units = ceil_div(groups_, lanes_);
  const int64_t fewest = std::min(ceil_div(channels_, max_targets), channel_units);
  double best = INFINITY;
  for (int64_t split = 1; split <= threads;
       split = split < threads ? std::min(2 * split, threads) : threads + 1) {
    // Splitting groups repeats no packing, so they go first.
    const int64_t group_parts = std::min(split, group_units > 1 ? group_units : groups_);
    const int64_t channel_parts = std::min(round_up(fewest, ceil_div(split, group_parts)), channel_units);
    const double task =
        kStartTask + source_lines * 8 +
        ceil_div(groups_, group_parts) * (pack + per_target * ceil_div(channels_, channel_parts));
    const double cycles = task * tiles() / slices * ceil_div(slices * group_parts * channel_parts, threads);
    if (cycles < best)
      best = cycles, group_parts_ = group_parts, channel_parts_ = channel_parts;
  }
  bundle = chunks == 1 && channel_parts_ == 1
               ? std::max<int64_t>(1, std::min({ceil_div(lanes_, std::min(sources, channels_)),
                                                max_sources / sources, max_targets / channels_}))
               : 1;
  return best * penalty;
}

Box Plan::box(int64_t tile) const {
  return {part(sizes_[0], parts_[0], tile / (parts_[1] * parts_[2])),
          part(sizes_[1], parts_[1], tile / parts_[2] % parts_[1]),
          part(sizes_[2], parts_[2], tile % parts_[2], lanes_)};
}

Block Plan::block(int64_t index) const {
  return {part(groups_, group_parts_, index / channel_parts_, groups_ > lanes_ ? lanes_ : 1),
          part(channels_, channel_parts_, index % channel_parts_, lanes_)};
}

} // namespace adderops
