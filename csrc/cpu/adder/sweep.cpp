#include "sweep.h"

namespace adderops {
namespace {

// Only huge kernels need a workspace larger than this, and it is not kept.
constexpr size_t kKeptBytes = 8 << 20;

// What a thread keeps between calls.
template <class T> struct Workspace {
  Lookahead ahead;
  Tile<T> tile{ahead};
  Scratch source, targets, arithmetic, slab;
  std::vector<Step> steps;
};

} // namespace

// One block of channels over one slice of the tiles.
template <class T> class Sweep<T>::Task {
public:
  Task(const Sweep &sweep, const std::function<void(const Chunk<T> &)> &arithmetic, int64_t index)
      : sweep_(sweep), arithmetic_(arithmetic), slice_(index % plan_.slices),
        block_(plan_.block(index / plan_.slices)) {}

  void run() {
    work_.ahead.clear();
    Box box{};
    for (int64_t t = tiles_.begin; t < tiles_.end; ++t) {
      const Box before = std::exchange(box, plan_.box(t));
      Tile<T> &tile = work_.tile;
      const int64_t stride = t > tiles_.begin ? tile.source_map.stride() : 0;
      const bool changed = tile.lay_out(box, t > tiles_.begin ? &before : nullptr, stencil_, sweep_.rows_,
                                        sweep_.columns_, pass_.call.epilogue);
      tile.avoid_copies(stencil_, conv_.batch, plan_.source_in_place, plan_.target_in_place);
      if (changed || stride != tile.source_map.stride())
        work_.steps.clear();
      if (plan_.prefetch == Prefetch::kTiles)
        look_a_tile_ahead(t);
      for (int64_t group = block_.groups.begin; group < block_.groups.end; group += plan_.bundle)
        run_bundle(t, group);
    }
    if (work_.source.bytes() + work_.targets.bytes() > kKeptBytes)
      work_.source = {}, work_.targets = {};
  }

private:
  // The channels, counted over all groups, of the bundle that starts at `group`.
  Range channels_of(int64_t group, int64_t per_group, Range within) const {
    const int64_t last = std::min(group + plan_.bundle, block_.groups.end) - 1;
    return {group * per_group + within.begin, last * per_group + std::min(per_group, within.end)};
  }
  Range sources_of(int64_t group, int64_t c) const {
    return channels_of(group, plan_.source_channels, {c, c + plan_.chunk});
  }
  Range targets_of(int64_t group) const { return channels_of(group, plan_.target_channels, block_.channels); }

  void run_bundle(int64_t t, int64_t group) {
    const Tile<T> &tile = work_.tile;
    const Range targets = targets_of(group);
    const int64_t groups = std::min(plan_.bundle, block_.groups.end - group), rows = block_.channels.size();
    const int64_t stride = tile.target_map.stride(),
                  offset = tile.target_origin + targets.begin * stencil_.target.channel_stride;
    const bool in_place = tile.target_map.in_place();
    const int64_t size = targets.size() * tile.target_map.packed_stride();
    T *packed = work_.source.template get<T>(plan_.bundle * plan_.chunk * tile.source_map.packed_stride());
    T *buffers = work_.targets.template get<T>(pass_.operand && pass_.result ? 2 * size : size);
    T *out = in_place && pass_.result ? pass_.result + offset : buffers,
      *copy = pass_.result ? buffers + size : buffers;
    const T *operand = !pass_.operand ? nullptr : in_place ? pass_.operand + offset : copy;
    if (pass_.operand && !in_place)
      tile.target_map.pack(pass_.operand + offset, targets.size(), copy);
    for (int64_t c = 0; c < plan_.source_channels; c += plan_.chunk) {
      const Range sources = sources_of(group, c);
      const int64_t count = std::min(plan_.chunk, plan_.source_channels - c);
      const T *cells = pass_.source + tile.source_origin + sources.begin * stencil_.source.channel_stride;
      if (!tile.source_map.in_place())
        tile.source_map.pack(std::exchange(cells, packed), sources.size(), packed);
      list_steps(count);
      if (plan_.prefetch == Prefetch::kChunks) {
        look_a_chunk_ahead(t, group, c);
        work_.ahead.pace(groups * rows * tile.vectors * work_.steps.size());
      }
      for (int64_t g = 0; g < groups; ++g) {
        int64_t at = g * rows * stride;
        for (const auto [taps, columns] : tile.phases) {
          arithmetic_({.tile = tile,
                       .ahead = work_.ahead,
                       .scratch = work_.arithmetic,
                       .slab = work_.slab,
                       .slice = slice_,
                       .first_tile = t == tiles_.begin,
                       .first_row = targets.begin + g * rows,
                       .rows = rows,
                       .sources = {c, c + count},
                       .cells = cells + g * count * tile.source_map.stride(),
                       .taps = std::span(tile.taps).subspan(taps.begin, taps.size()),
                       .steps = std::span(work_.steps).subspan(taps.begin * count, taps.size() * count),
                       .columns = columns,
                       .vectors = tile.vectors,
                       .operand = operand ? operand + at : nullptr,
                       .out = pass_.result ? out + at : nullptr,
                       .stride = stride,
                       .weight = (group + g) * conv_.out_channels * conv_.window +
                                 block_.channels.begin * target_stride_ + c * source_stride_,
                       .weight_stride = target_stride_,
                       .source_weight_stride = source_stride_});
          at += tile.vectors * kLanes<T>;
        }
      }
    }
    if (const auto *epilogue = pass_.call.epilogue)
      tile.target_map.unpack(out, targets.size(), pass_.result + offset,
                             epilogue->from(targets.begin, offset));
    else if (pass_.result && !in_place)
      tile.target_map.unpack(out, targets.size(), pass_.result + offset);
  }

  // The steps of `count` source channels, phase by phase, in the weight's own order.
  void list_steps(int64_t count) {
    const Tile<T> &tile = work_.tile;
    if (work_.steps.size() == count * tile.taps.size())
      return;
    work_.steps.resize(count * tile.taps.size());
    const int64_t cell_stride = tile.source_map.stride(), weight_stride = source_stride_;
    for (const auto [taps, columns] : tile.phases)
      for (int64_t t = 0; t < taps.size(); ++t) {
        const Step tap = tile.taps[taps.begin + t];
        Step *step = &work_.steps[taps.begin * count + (weight_stride == 1 ? t * count : t)];
        for (int64_t c = 0; c < count; ++c)
          step[weight_stride == 1 ? c : c * taps.size()] = {tap.cell + c * cell_stride,
                                                            tap.weight + c * weight_stride};
      }
  }

  void queue_targets(const T *tensor, int64_t t, Range channels) {
    const Axis &y = stencil_.rows;
    work_.ahead.add(tensor, stencil_.target, stencil_.target_box(plan_.box(t)), channels,
                    y.phases.size() == 1 ? y.target_step : 1);
  }
  void queue_results(int64_t t, Range channels) {
    queue_targets(pass_.result, t, channels);
    if (pass_.call.epilogue)
      queue_targets(pass_.call.epilogue->residual, t, channels);
  }
  void queue_sources(int64_t t, Range channels) {
    work_.ahead.add(pass_.source, stencil_.source, stencil_.source_box(plan_.box(t)), channels,
                    sweep_.rows_.taps == 1 ? stencil_.rows.source_step : 1);
  }

  // Queues this tile's results and all that the next one reads.
  void look_a_tile_ahead(int64_t t) {
    const auto [first, end] = block_.groups;
    const Range targets{targets_of(first).begin, targets_of(end - 1).end};
    work_.ahead.clear();
    queue_results(t, targets);
    if (t + 1 < tiles_.end) {
      queue_targets(pass_.operand, t + 1, targets);
      queue_sources(t + 1, {first * plan_.source_channels, end * plan_.source_channels});
    }
    const Tile<T> &tile = work_.tile;
    const int64_t rows = block_.channels.size(), sources = plan_.source_channels;
    const int64_t copies =
        (sources * tile.source_map.packed_stride() + rows * tile.target_map.packed_stride()) / kLanes<T>;
    work_.ahead.pace((end - first) *
                     (rows * sources * tile.vectors * tile.taps.size() + copies * CellMap<T>::kCopyWork));
  }

  // Queues what is touched after this chunk: the result if the chunk completes it, and the next reads.
  void look_a_chunk_ahead(int64_t t, int64_t group, int64_t c) {
    work_.ahead.clear();
    if ((c += plan_.chunk) >= plan_.source_channels) {
      queue_results(t, targets_of(group));
      c = 0;
      if ((group += plan_.bundle) >= block_.groups.end) {
        if (++t == tiles_.end)
          return;
        group = block_.groups.begin;
      }
      queue_targets(pass_.operand, t, targets_of(group));
    }
    queue_sources(t, sources_of(group, c));
  }

  static Workspace<T> &workspace() {
    thread_local Workspace<T> work;
    return work;
  }

  const Sweep &sweep_;
  const std::function<void(const Chunk<T> &)> &arithmetic_;
  const Pass<T> &pass_ = sweep_.pass_;
  const Plan &plan_ = sweep_.plan_;
  const Conv &conv_ = pass_.call.conv;
  const Stencil &stencil_ = pass_.stencil;
  const int64_t slice_;
  const Block block_;
  const Range tiles_ = part(plan_.tiles(), plan_.slices, slice_);
  const int64_t source_stride_ = stencil_.weight_strides(conv_).source,
                target_stride_ = stencil_.weight_strides(conv_).target;
  Workspace<T> &work_ = workspace();
};

template <class T>
Sweep<T>::Sweep(const Pass<T> &pass)
    : pass_(pass), plan_({pass.stencil, pass.call.conv.batch, pass.call.conv.groups, sizeof(T),
                          // Packing costs about as much as four target channels.
                          pass.call.threads(2 * pass.cost.vector +
                                            4.0 * pass.call.conv.groups / pass.stencil.target.channels),
                          pass.cost, pass.operand && pass.result ? 2 : 1, pass.max_slices,
                          Lookahead::pays(pass.call.conv, sizeof(T))}),
      rows_(pass.stencil.rows, plan_.share_rows), columns_(pass.stencil.columns, plan_.share_columns) {}

template <class T> void Sweep<T>::run(const std::function<void(const Chunk<T> &)> &arithmetic) const {
  parallel_tasks(pass_.call.runtime, plan_.threads, plan_.slices * plan_.blocks(),
                 [&](int64_t task) { Task(*this, arithmetic, task).run(); });
}

template class Sweep<float>;
template class Sweep<double>;

} // namespace adderops
