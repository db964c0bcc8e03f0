// Tries a few tile sizes and keeps the one with the lowest estimate of cycles.
#include "plan.h"

#include <unistd.h>

#include "cpu/simd.h"

namespace adderops {
namespace {

// A block's packed targets and a chunk of packed source stay in the second-level cache together.
const int64_t kCacheBytes = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 1 << 20);
const int64_t kTargetBytes = kCacheBytes / 2, kSourceBytes = kCacheBytes / 4;
// Terms of one target in a chunk: enough to hide the loads and stores around a register tile.
constexpr int64_t kChunkSteps = 128;
// The smallest tile, and the size below which tiles are tried in finer steps.
constexpr int64_t kMinCells = 64, kFineCells = 1088;
// Tiles of wide images keep several rows, so that the rows above and below are a small part of the packing.
constexpr int64_t kMinRows = 8;
// More slices even out threads better, but each starts with a tile that nothing has prefetched.
constexpr int64_t kSlicesPerThread = 4;

// A copy repays itself if each value has more uses than this, or if channels lie a multiple of this many
// bytes apart, and so share a few cache sets.
constexpr int64_t kUsesInPlace = 128, kCrowdedStride = 16 << 10;

// Rough costs in cycles.
constexpr double kCopyVector = 3, kRevisitVector = 2, kMapLine = 8, kStartTile = 600;
// From far memory: starting a run of cache lines, and a line that left the second-level cache before its use.
constexpr double kStartRun = 6, kSpillLine = 16;

} // namespace

Plan::Plan(const Workload &work)
    : source_channels(work.stencil.source.channels / work.groups),
      target_channels(work.stencil.target.channels / work.groups), threads(work.threads),
      grid_{{work.images, work.stencil.rows.targets, work.stencil.columns.targets}, {}}, groups_(work.groups),
      lanes_(kVectorBytes / work.element_size) {
  const Planes shared_rows(work.stencil.rows, true), own_rows(work.stencil.rows, false);
  const Planes shared_columns(work.stencil.columns, true), own_columns(work.stencil.columns, false);
  // The lists of term skipping hold 32-bit offsets, which in place span an image's channels.
  const auto in_place = [&](const Image &image, int64_t uses) {
    return image.elements(1) <= INT32_MAX && uses * own_rows.taps * own_columns.taps <= kUsesInPlace &&
           image.channel_stride * work.element_size % kCrowdedStride != 0;
  };
  source_in_place = in_place(work.stencil.source, target_channels);
  target_in_place = in_place(work.stencil.target, source_channels);
  Plan trial = *this;
  for (const Planes *columns : {&own_columns, &shared_columns}) {
    trial.share_columns = columns->shared;
    if (columns->shared && !columns->halo)
      break;
    int64_t tiles = 0;
    for (int64_t cells = work.cost.max_cells; cells >= kMinCells;
         cells = cells > kFineCells ? cells / 2 : cells * 3 / 4) {
      trial.cut_pixels(shared_rows, *columns, cells);
      if (std::exchange(tiles, trial.tiles()) == trial.tiles())
        continue;
      const int64_t height = ceil_div(grid_.sizes[1], trial.grid_.parts[1]);
      trial.share_rows = std::ssize(shared_rows.planes) * (height + shared_rows.halo) <=
                         std::ssize(own_rows.planes) * height;
      trial.cycles = trial.cut_channels(work, trial.share_rows ? shared_rows : own_rows, *columns);
      if (trial.cycles < cycles)
        *this = trial;
    }
  }
}

// Whole images if they fit in `cells`, or else whole rows, or else parts of rows.
void Plan::cut_pixels(const Planes &rows, const Planes &columns, int64_t cells) {
  const int64_t min_rows = std::min(grid_.sizes[1], rows.halo ? kMinRows : 1);
  grid_.parts[2] = ceil_div(grid_.sizes[2], round_up(std::max(cells / min_rows, kMinCells), lanes_));
  const int64_t lines =
      std::max<int64_t>(1, cells / columns.pitch(part(grid_.sizes[2], grid_.parts[2], 0, lanes_)));
  grid_.parts[1] = ceil_div(grid_.sizes[1], lines);
  grid_.parts[0] = ceil_div(grid_.sizes[0], std::max<int64_t>(1, lines / grid_.sizes[1]));
}

// Chooses slices, blocks and chunks for the tiles as cut, and returns the estimate for the whole pass.
double Plan::cut_channels(const Workload &work, const Planes &rows, const Planes &columns) {
  const Box first = box(0);
  const int64_t sources = source_channels, targets = target_channels;
  const int64_t taps = rows.taps * columns.taps,
                phases = rows.axis.phases.size() * columns.axis.phases.size();
  const int64_t pitch = columns.pitch(first.columns), lines = first.images.size() * first.rows.size();
  const double vectors = std::ceil(((lines - 1.0) * pitch + first.columns.size()) / lanes_);
  const double source_lines = double(rows.planes.size() * columns.planes.size()) * first.images.size() *
                              (first.rows.size() + rows.halo);
  const double source_bytes = (source_lines * pitch + columns.halo) * work.element_size;
  const double target_bytes = phases * vectors * kVectorBytes * work.target_buffers;
  const int64_t max_sources = std::max(1.0, kSourceBytes / source_bytes);
  const int64_t max_targets = std::max(1.0, kTargetBytes / target_bytes);

  // Channels-last packing transposes a vector's worth of channels at a time.
  chunk = std::min(round_up(ceil_div(kChunkSteps * phases, taps), lanes_), max_sources);
  chunk = std::min(sources, chunk > lanes_ ? chunk / lanes_ * lanes_ : chunk);
  const int64_t chunks = ceil_div(sources, chunk);
  const bool part_empty = work.stencil.source.channels_last() && chunk < std::min(sources, lanes_);

  const double pack = sources * source_lines * ceil_div(pitch, lanes_) * kCopyVector *
                      (part_empty ? 1.0 * lanes_ / chunk : 1);
  const double per_target = sources * taps * (vectors * work.cost.vector + work.cost.weight) +
                            phases * chunks * vectors * kRevisitVector +
                            phases * lines * ceil_div(first.columns.size(), lanes_) * kCopyVector;

  slices =
      std::min({tiles(), work.max_slices, std::max(kSlicesPerThread * threads, tiles() / kMaxSliceTiles)});
  if (slices < tiles() && slices > threads)
    slices -= slices % threads;
  const int64_t channel_units = ceil_div(targets, lanes_), group_units = ceil_div(groups_, lanes_);
  const int64_t fewest = std::min(ceil_div(targets, max_targets), channel_units);
  double best = INFINITY;
  for (int64_t split = 1;; split = std::min(2 * split, threads)) {
    // Splitting groups repeats no packing, so they go first.
    const int64_t group_parts = std::min(split, group_units > 1 ? group_units : groups_);
    const int64_t channel_parts = std::min(round_up(fewest, ceil_div(split, group_parts)), channel_units);
    const int64_t blocks = group_parts * channel_parts;
    const double tile =
        kStartTile + source_lines * kMapLine +
        ceil_div(groups_, group_parts) * (pack + per_target * ceil_div(targets, channel_parts));
    const double rounds = std::max<double>(1.0 * tiles() / slices * ceil_div(slices * blocks, threads),
                                           ceil_div(tiles() * blocks, threads));
    if (tile * rounds < best)
      best = tile * rounds, group_parts_ = group_parts, channel_parts_ = channel_parts;
    if (split == threads)
      break;
  }

  const bool transposes = work.stencil.source.channels_last() || work.stencil.target.channels_last();
  bundle = 1;
  if (transposes && chunks == 1 && channel_parts_ == 1)
    bundle = std::clamp(std::min(max_sources / sources, max_targets / targets), int64_t(1),
                        ceil_div(lanes_, std::min(sources, targets)));
  if (work.far)
    best += fetch(work, source_bytes, target_bytes) * tiles() * blocks() / threads;
  // Even the smallest chunk or block may outgrow the cache, which smaller tiles avoid.
  const double excess =
      std::max(source_bytes / kSourceBytes, target_bytes * std::min(targets, lanes_) / kTargetBytes);
  return best * std::max(1.0, 1 + std::log2(excess) / 2);
}

// Chooses the prefetching, and returns what a tile of one block loses to memory. The bytes are one channel's.
double Plan::fetch(const Workload &work, double source_bytes, double target_bytes) {
  const Image &source = work.stencil.source, &target = work.stencil.target;
  const double groups = ceil_div(groups_, group_parts_), sources = groups * source_channels,
               targets = groups * ceil_div(target_channels, channel_parts_);
  const double bytes = sources * source_bytes + targets * target_bytes;
  prefetch = bytes <= kCacheBytes / 2.0 ? Prefetch::kTiles : Prefetch::kChunks;
  // Beside the packed tile the cache holds the tensors' lines of this one and the next. A chunk of a
  // channels-last tensor brings other channels with it.
  const double held = prefetch == Prefetch::kTiles || source.channels_last()
                          ? bytes
                          : bundle * (chunk * source_bytes + targets / groups * target_bytes);
  const double spilled = std::clamp(std::log2(8.0 * held / kCacheBytes) / 3, 0.0, 1.0);
  const Box first = box(0);
  const double lines = first.images.size() * (grid_.parts[2] > 1 ? first.rows.size() : 1);
  const auto runs = [&](const Image &image, double channels) {
    if (!image.channels_last())
      return lines * channels;
    return channels < image.channels ? 1.0 * first.images.size() * first.rows.size() * first.columns.size()
                                     : lines;
  };
  return spilled * bytes / 64 * kSpillLine +
         (runs(source, sources) + runs(target, targets) * work.target_buffers) * kStartRun;
}

Block Plan::block(int64_t index) const {
  return {part(groups_, group_parts_, index / channel_parts_, groups_ > lanes_ ? lanes_ : 1),
          part(target_channels, channel_parts_, index % channel_parts_, lanes_)};
}

} // namespace adderops
