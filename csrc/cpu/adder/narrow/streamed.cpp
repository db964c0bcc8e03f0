// The three passes of depthwise layers with few taps. Memory bounds them, so they go through it in order and
// in place, with a load for every term. A register tile is a few vectors of targets that have the same
// weights: pixels of a vector of channels if channels-last, and else consecutive pieces of a long row.
//
// Rows are cut into regions, within which every tap is either all padding or none.
#include "cpu/adder/blocks.h"
#include "cpu/adder/lookahead.h"
#include "direct_terms.h"
#include "slab_tasks.h"

namespace adderops::narrow {
namespace {

// Of targets, in a unit. The phases of a strided input gradient find its sources in the first-level cache.
constexpr int64_t kUnitBytes = 32 << 10;
constexpr int kTileVectors = kRegisters / 4;

struct Read {
  int64_t source, tap; // offsets from the target's own pixel, and in the filter
};

struct Region {
  Range columns; // of its phase's targets
  int64_t first; // that phase's first pixel
  std::vector<Read> reads;
  std::vector<int64_t> padded; // taps
};

// Some of a region's targets in one row.
template <class T> struct Run {
  const Region &region;
  const T *source, *held;
  T *out;
  int64_t source_step, target_step; // between a tile's vectors
  int64_t vectors, last_lanes;      // along the row, and the lanes in use in a last, further one
  int64_t channels;                 // in a channels-last pixel, and else a vector's lanes
  int64_t window;
  // For each vector of channels: every tap, then the bias, scale and shift. `sums` is laid out alike.
  const Vec<T> *weights;
  Vec<T> *sums;
  const Epilogue<T> *epilogue;
  Lookahead *ahead; // or null
};

// `lanes` is a constant where it can be, since a masked load takes an arithmetic port too.
template <class Term, int P, class T>
ADDEROPS_INLINE void register_tile(const Term &term, const Run<T> &run, int64_t from, int64_t to,
                                   int64_t block, auto lanes) {
  constexpr Direction kDirection = Term::kDirection;
  const int64_t source_step = run.source_step, target_step = run.target_step,
                first = block * (run.window + 3);
  const Vec<T> *const weights = run.weights + first;
  Vec<T> sums[P], values[P], initial = weights[run.window];
  if constexpr (kDirection == Direction::kForward)
    for (const int64_t tap : run.region.padded)
      initial -= abs(weights[tap]);
  unrolled<P>([&](auto p) ADDEROPS_INLINED {
    sums[p] = initial;
    values[p] =
        kDirection == Direction::kForward ? Vec<T>{} : load_first(run.held + to + p * target_step, lanes);
  });
  const auto add = [&](int64_t tap, const auto &source) ADDEROPS_INLINED {
    const Vec<T> w = weights[tap];
    Vec<T> total{};
    unrolled<P>([&](auto p) ADDEROPS_INLINED {
      Vec<T> &sum = kDirection == Direction::kWeightGrad ? total : sums[p];
      sum = term(sum, source(p), w, values[p], false);
    });
    if constexpr (kDirection == Direction::kWeightGrad)
      run.sums[first + tap] += total;
  };
  for (const Read &read : run.region.reads)
    add(read.tap, [&, source = run.source + (from + read.source)](int p)
                      ADDEROPS_INLINED { return load_first(source + p * source_step, lanes); });
  if constexpr (kDirection == Direction::kWeightGrad) {
    for (const int64_t tap : run.region.padded)
      add(tap, [](int) { return Vec<T>{}; });
    return;
  }
  if (kDirection == Direction::kForward && run.epilogue)
    run.epilogue->with_finish([&](auto finish) ADDEROPS_INLINED {
      unrolled<P>([&](auto p) ADDEROPS_INLINED {
        sums[p] =
            finish(sums[p], weights[run.window + 1], weights[run.window + 2], to + p * target_step, lanes);
      });
    });
  unrolled<P>([&, out = run.out + to](auto p)
                  ADDEROPS_INLINED { store_first(out + p * target_step, sums[p], lanes); });
}

// `from` and `to` are the offsets of the first target's own source pixel, and of itself.
template <class Term, class T> void run_tiles(const Run<T> &run, int64_t from, int64_t to) {
  constexpr int L = kLanes<T>;
  const Term term{};
  const auto tiles = [&]<int P>(Int<P>, int64_t i) ADDEROPS_INLINED {
    const int64_t channels = i < run.vectors ? run.channels : run.last_lanes;
    const auto tile = [&](int64_t block, auto lanes) ADDEROPS_INLINED {
      if (run.ahead)
        run.ahead->advance(P);
      register_tile<Term, P>(term, run, from + i * run.source_step + block * L,
                             to + i * run.target_step + block * L, block, lanes);
    };
    for (int64_t block = 0; block < channels / L; ++block)
      tile(block, Int<L>{});
    if (channels % L)
      tile(channels / L, channels % L);
  };
  int64_t i = 0;
  for (; i + kTileVectors <= run.vectors; i += kTileVectors)
    tiles(Int<kTileVectors>{}, i);
  for (; i < run.vectors + (run.last_lanes > 0); ++i)
    tiles(Int<1>{}, i);
}

template <class T> class Pass {
  static constexpr int L = kLanes<T>;

public:
  Pass(const Call<T> &call, const Stencil &stencil, Direction direction)
      : call_(call), stencil_(stencil), operands_(call, direction),
        forward_(direction == Direction::kForward), prefetches_(comes_from_memory<T>(call.conv, direction)) {
    const std::vector<Axis::Stretch> columns = stencil.columns.stretches();
    for (const Axis::Stretch &rows : stencil.rows.stretches()) {
      const int64_t begin = regions_.size();
      for (const Axis::Stretch &stretch : columns)
        regions_.push_back(region_of(rows, stretch));
      for (int64_t r = rows.targets.begin; r < rows.targets.end; ++r)
        rows_.push_back({stencil.rows.target(*rows.phase, r),
                         r * stencil.rows.source_step,
                         {begin, std::ssize(regions_)}});
    }
    std::ranges::sort(rows_, {}, &Row::target);
  }

  void run(void (*tiles)(const Run<T> &, int64_t, int64_t)) const {
    const int64_t blocks = by_pixel_ ? ceil_div(conv_.groups, L) : 1, size = blocks * (conv_.window + 3);
    const SlabTasks tasks(by_pixel_ ? 1 : conv_.groups, conv_.batch * rows_.size() * pieces_,
                          call_.threads(kTermCost));
    const auto start = [&] {
      thread_local Scratch memory;
      return [&, weights = memory.get<Vec<T>>(size), ahead = Lookahead()](const Unit &unit, T *sums) mutable {
        if (unit.first)
          pack(unit.slab, weights);
        if (prefetches_)
          look_ahead(unit.last ? unit : tasks.after(unit), ahead);
        run_unit(unit, tiles, weights, reinterpret_cast<Vec<T> *>(sums), prefetches_ ? &ahead : nullptr);
      };
    };
    // A row's last vectors are a tile each.
    const int64_t additions =
        stencil_.columns.targets / pieces_ / (by_pixel_ ? kTileVectors : kTileVectors * L) + kTileVectors;
    tasks.run<T>(call_.runtime, operands_.target ? 0 : size * L, additions, start,
                 [&](int64_t slab, T *totals) {
                   const Vec<T> *const sums = reinterpret_cast<Vec<T> *>(totals);
                   for (int64_t c = slab; c < (by_pixel_ ? conv_.groups : slab + 1); ++c)
                     for (int64_t tap = 0; tap < conv_.window; ++tap)
                       call_.result[c * conv_.window + tap] =
                           by_pixel_ ? sums[c / L * (conv_.window + 3) + tap][c % L] : sum(sums[tap]);
                 });
  }

private:
  struct Row {
    int64_t target, source;
    Range regions;
  };

  Region region_of(const Axis::Stretch &rows, const Axis::Stretch &columns) const {
    Region region{columns.targets, columns.phase->first, {}, {}};
    for (const Axis::Tap &i : rows.taps)
      for (const Axis::Tap &j : columns.taps)
        region.reads.push_back({stencil_.source.offset(0, i.offset, j.offset), i.weight + j.weight});
    for (int64_t tap = 0; tap < conv_.window; ++tap)
      if (std::ranges::count(region.reads, tap, &Read::tap) == 0)
        region.padded.push_back(tap);
    return region;
  }

  void pack(int64_t slab, Vec<T> *weights) const {
    const Epilogue<T> *const fused = call_.epilogue;
    for (int64_t c = slab; c < (by_pixel_ ? conv_.groups : slab + 1); c += L) {
      const auto of_lanes = [&](const T *values, int64_t stride) {
        if (!values || !by_pixel_)
          return values ? splat(values[c * stride]) : Vec<T>{};
        Vec<T> lanes{};
        for (int64_t lane = 0; lane < std::min<int64_t>(L, conv_.groups - c); ++lane)
          lanes[lane] = values[(c + lane) * stride];
        return lanes;
      };
      for (int64_t tap = 0; tap < conv_.window; ++tap)
        *weights++ = of_lanes(call_.weight + tap, conv_.window);
      for (const T *values : {forward_ ? call_.operand : nullptr, fused ? fused->scale : nullptr,
                              fused ? fused->shift : nullptr})
        *weights++ = of_lanes(values, 1);
    }
  }

  struct Place {
    int64_t image;
    const Row &row;
    Range columns;
  };

  Place place_of(const Unit &unit) const {
    const int64_t line = unit.round / pieces_, tile = by_pixel_ ? kTileVectors : kTileVectors * L;
    return {line / std::ssize(rows_), rows_[line % rows_.size()],
            part(stencil_.columns.targets, pieces_, unit.round % pieces_, tile)};
  }

  // Of the source, only what the units before have not read.
  void look_ahead(const Unit &unit, Lookahead &ahead) const {
    const auto [n, row, columns] = place_of(unit);
    const int64_t r = row.source / stencil_.rows.source_step;
    const Range channels = by_pixel_ ? Range{0, conv_.groups} : Range{unit.slab, unit.slab + 1};
    Box sources = stencil_.source_box({{n, n + 1}, {r, r + 1}, columns}),
        targets = stencil_.target_box({{n, n + 1}, {}, columns});
    sources.rows.begin = std::max(sources.rows.begin, sources.rows.end - stencil_.rows.source_step);
    if (columns.begin > 0)
      sources.columns.begin = std::max(sources.columns.begin,
                                       sources.columns.end - columns.size() * stencil_.columns.source_step);
    targets.rows = {row.target, row.target + 1};
    ahead.clear();
    ahead.add(operands_.source, stencil_.source, sources, channels);
    ahead.add(operands_.held, stencil_.target, targets, channels);
    ahead.add<T>(operands_.target, stencil_.target, targets, channels);
    ahead.pace(1 + targets.columns.size() * channels.size() / L);
  }

  void run_unit(const Unit &unit, void (*tiles)(const Run<T> &, int64_t, int64_t), const Vec<T> *weights,
                Vec<T> *sums, Lookahead *ahead) const {
    const Axis &x = stencil_.columns;
    const Image &source = stencil_.source, &target = stencil_.target;
    const auto [n, row, piece] = place_of(unit);
    for (int64_t index = row.regions.begin; index < row.regions.end; ++index) {
      const Region &region = regions_[index];
      const int64_t begin = std::max(piece.begin, region.columns.begin),
                    count = std::min(piece.end, region.columns.end) - begin;
      if (count > 0)
        tiles({region, operands_.source, operands_.held, operands_.target,
               by_pixel_ ? x.source_step * source.stride[1] : L,
               by_pixel_ ? x.target_step * target.stride[1] : L, by_pixel_ ? count : count / L,
               by_pixel_ ? 0 : count % L, by_pixel_ ? conv_.groups : L, conv_.window, weights, sums,
               call_.epilogue, ahead},
              source.offset(n, row.source, begin * x.source_step) + unit.slab * source.channel_stride,
              target.offset(n, row.target, region.first + begin * x.target_step) +
                  unit.slab * target.channel_stride);
    }
  }

  const Call<T> &call_;
  const Stencil &stencil_;
  const Operands<T> operands_;
  const bool forward_, prefetches_;
  const Conv &conv_ = call_.conv;
  const bool by_pixel_ = stencil_.target.channels_last();
  const int64_t pieces_ = // of a row
      ceil_div(stencil_.columns.targets,
               std::max<int64_t>(kTileVectors, kUnitBytes / sizeof(T) / (by_pixel_ ? conv_.groups : 1)));
  std::vector<Region> regions_;
  std::vector<Row> rows_;
};

} // namespace

template <class T> bool can_stream(const Conv &conv) {
  // With more taps, frames repay their copies. A row has a region for about every tap, each a tile's work.
  constexpr int64_t kMaxTaps = 9;
  if (conv.in_channels > 1 || conv.out_channels > 1 || conv.window > kMaxTaps ||
      conv.input.channels_last() != conv.output.channels_last())
    return false;
  if (conv.input.channels_last())
    return 2 * conv.groups > kLanes<T>;
  return conv.stride[1] == 1 && conv.output.size[1] >= conv.weight.size[1] * kTileVectors * kLanes<T>;
}

template <class T> void run_streamed(const Call<T> &call, Direction direction) {
  const Stencil stencil = stencil_of(call.conv, direction);
  if (direction == Direction::kInputGrad)
    clear_if_uncovered(call, stencil);
  if (!stencil.empty())
    with_term<T>(direction, call.sign,
                 [&]<class Term>(Term) { Pass<T>(call, stencil, direction).run(run_tiles<Term, T>); });
}

template bool can_stream<float>(const Conv &);
template bool can_stream<double>(const Conv &);
template void run_streamed(const Call<float> &, Direction);
template void run_streamed(const Call<double> &, Direction);

} // namespace adderops::narrow
