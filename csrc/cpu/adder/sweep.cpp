#include "sweep.h"

namespace adderops {
namespace {

// Only huge kernels need a workspace larger than this, and it is not kept.
constexpr size_t kKeptBytes = 8 << 20;

// What a thread keeps between calls.
template <class T> struct Workspace {
  Tile<T> tile;
  Lookahead ahead;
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
    for (int64_t t = tiles_.begin; t < tiles_.end; ++t) {
      work_.tile.lay_out(plan_.box(t), stencil_, sweep_.rows_, sweep_.columns_);
      work_.steps.clear();
      for (int64_t group = block_.groups.begin; group < block_.groups.end; group += plan_.bundle)
        run_bundle(t, group);
    }
    if (work_.source.bytes() + work_.targets.bytes() > kKeptBytes)
      work_ = {};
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
    const int64_t stride = tile.target_map.stride(), offset = targets.begin * stencil_.target.channel_stride;
    const int64_t operand_at = pass_.operand && pass_.result ? targets.size() * stride : 0;
    T *cells = work_.source.template get<T>(plan_.bundle * plan_.chunk * tile.source_map.stride());
    T *out = work_.targets.template get<T>(operand_at + targets.size() * stride);
    if (pass_.operand)
      tile.target_map.pack(pass_.operand + offset, targets.size(), out + operand_at);
    for (int64_t c = 0; c < plan_.source_channels; c += plan_.chunk) {
      const Range sources = sources_of(group, c);
      const int64_t count = std::min(plan_.chunk, plan_.source_channels - c);
      tile.source_map.pack(pass_.source + sources.begin * stencil_.source.channel_stride, sources.size(),
                           cells);
      list_steps(count);
      if (far_)
        look_ahead(t, group, c);
      work_.ahead.pace(groups * rows * tile.vectors * work_.steps.size());
      for (int64_t g = 0; g < groups; ++g) {
        T *phase_out = out + g * rows * stride;
        for (const Range taps : tile.phases) {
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
                       .operand = phase_out + operand_at,
                       .out = phase_out,
                       .stride = stride,
                       .weight = (group + g) * conv_.out_channels * conv_.window +
                                 block_.channels.begin * target_stride_ + c * source_stride_,
                       .weight_stride = target_stride_,
                       .source_weight_stride = source_stride_});
          phase_out += tile.vectors * kLanes<T>;
        }
      }
      work_.ahead.clear();
    }
    if (pass_.result) {
      const auto *epilogue = pass_.call.epilogue;
      epilogue ? tile.target_map.unpack(out, targets.size(), pass_.result + offset,
                                        epilogue->from(targets.begin, stencil_.target))
               : tile.target_map.unpack(out, targets.size(), pass_.result + offset);
    }
  }

  // The steps of `count` source channels, phase by phase, in the weight's own order.
  void list_steps(int64_t count) {
    const Tile<T> &tile = work_.tile;
    if (work_.steps.size() == count * tile.taps.size())
      return;
    work_.steps.resize(count * tile.taps.size());
    const int64_t cell_stride = tile.source_map.stride(), weight_stride = source_stride_;
    for (const Range taps : tile.phases)
      for (int64_t t = 0; t < taps.size(); ++t) {
        const Step tap = tile.taps[taps.begin + t];
        Step *step = &work_.steps[taps.begin * count + (weight_stride == 1 ? t * count : t)];
        for (int64_t c = 0; c < count; ++c)
          step[weight_stride == 1 ? c : c * taps.size()] = {tap.cell + c * cell_stride,
                                                            tap.weight + c * weight_stride};
      }
  }

  // Queues what is touched after this chunk: the result if the chunk completes it, and the next reads.
  void look_ahead(int64_t t, int64_t group, int64_t c) {
    Box box = plan_.box(t);
    const auto add_targets = [&](const T *tensor) {
      const Axis &y = stencil_.rows;
      work_.ahead.add(tensor, stencil_.target, stencil_.target_box(box), targets_of(group),
                      y.phases.size() == 1 ? y.target_step : 1);
    };
    if ((c += plan_.chunk) >= plan_.source_channels) {
      add_targets(pass_.result);
      if (pass_.call.epilogue)
        add_targets(pass_.call.epilogue->residual);
      c = 0;
      if ((group += plan_.bundle) >= block_.groups.end) {
        if (++t == tiles_.end)
          return;
        group = block_.groups.begin, box = plan_.box(t);
      }
      add_targets(pass_.operand);
    }
    work_.ahead.add(pass_.source, stencil_.source, stencil_.source_box(box), sources_of(group, c),
                    sweep_.rows_.taps == 1 ? stencil_.rows.source_step : 1);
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
  const bool far_ = Lookahead::pays(conv_, sizeof(T));
  // Between channels, in the weight.
  const bool of_input_ = &stencil_.target == &conv_.input;
  const int64_t source_stride_ = of_input_ ? conv_.window : conv_.weight.channel_stride;
  const int64_t target_stride_ = of_input_ ? conv_.weight.channel_stride : conv_.window;
  Workspace<T> &work_ = workspace();
};

template <class T>
Sweep<T>::Sweep(const Pass<T> &pass)
    : pass_(pass), plan_({pass.stencil, pass.call.conv.batch, pass.call.conv.groups, sizeof(T),
                          // Packing costs about as much as four target channels.
                          pass.call.threads(2 * pass.cost.vector +
                                            4.0 * pass.call.conv.groups / pass.stencil.target.channels),
                          pass.cost, pass.operand && pass.result ? 2 : 1, pass.max_slices}),
      rows_(pass.stencil.rows, plan_.share_rows), columns_(pass.stencil.columns, plan_.share_columns) {}

template <class T> void Sweep<T>::run(const std::function<void(const Chunk<T> &)> &arithmetic) const {
  parallel_tasks(pass_.call.runtime, plan_.threads, plan_.slices * plan_.blocks(),
                 [&](int64_t task) { Task(*this, arithmetic, task).run(); });
}

template class Sweep<float>;
template class Sweep<double>;

} // namespace adderops
