// The three passes of depthwise and narrow-group layers, in either layout, with neighbouring target channels
// in the lanes. framed_plan.h cuts the layer into jobs. A job copies its sources into a frame (frame.h), runs
// register tiles over that (framed_tiles.h), and meanwhile prefetches for the next unit.
//
// Channels-last targets are read and written in place. Others go through frames too.
#include <optional>

#include "direct_terms.h"
#include "frame.h"
#include "framed_plan.h"
#include "framed_tiles.h"
#include "slab_tasks.h"

namespace adderops::narrow {
namespace {

using namespace framed;

// The target pixels of a box that use the same taps, and where their steps are.
struct Phase {
  int64_t row, column; // of the first, within the box
  Range steps;
};

// What the tasks of a call share.
template <class T> struct Pass {
  using Shape = typename Frame<T>::Shape;
  static constexpr int L = kLanes<T>;

  const Call<T> &call;
  const Stencil &stencil;
  const Direction direction;
  const Conv &conv = call.conv;
  const int64_t threads = call.threads(kTermCost);
  const FramedPlan plan{conv, stencil, L, threads};
  const SlabTasks tasks{plan.slabs, plan.rounds, threads};
  const bool prefetches = comes_from_memory<T>(conv, direction);
  const Box full{{0, plan.extents[0]}, {0, plan.extents[1]}, {0, plan.extents[2]}};
  const Box reach = sources_of(full);
  const bool in_place = stencil.target.channels_last() && plan.slots == 1 &&
                        stencil.target.offset(plan.extents[0] - 1, plan.extents[1] * stencil.rows.target_step,
                                              stencil.target.size[1]) < INT32_MAX;

  const Operands<T> operands{call, direction};
  std::vector<Phase> phases;
  std::vector<int32_t> steps; // offsets in the source frame
  struct Tap {
    int64_t plane, weight;
  };
  std::vector<Tap> taps; // of each step
  Bits<Vec<T>> rotations[L];

  Pass(const Call<T> &of, const Stencil &with, Direction which) : call(of), stencil(with), direction(which) {
    const auto taps_at = [](const Axis &axis, int64_t first) -> std::span<const Axis::Tap> {
      const auto phase = std::ranges::find(axis.phases, first, &Axis::Phase::first);
      return phase == axis.phases.end() ? std::span<const Axis::Tap>{} : phase->taps;
    };
    steps.reserve(plan.planes * conv.weight.pixels()), taps.reserve(steps.capacity());
    const auto [images, rows, columns] = shape_of(reach);
    for (int64_t row = 0; row < stencil.rows.target_step; ++row)
      for (int64_t column = 0; column < stencil.columns.target_step; ++column) {
        const int64_t begin = steps.size();
        for (int64_t plane = 0; plane < plan.planes; ++plane)
          for (const Axis::Tap &i : taps_at(stencil.rows, row))
            for (const Axis::Tap &j : taps_at(stencil.columns, column)) {
              const int64_t line = plane * images * rows + i.offset - reach.rows.begin;
              steps.push_back(int32_t((line * columns + j.offset - reach.columns.begin) * L));
              taps.push_back({plane, i.weight + j.weight});
            }
        phases.push_back({row, column, {begin, std::ssize(steps)}});
      }
    for (int64_t turn = 0; turn < plan.ring; ++turn)
      for (int lane = 0; lane < L; ++lane)
        rotations[turn][lane] = plan.rotated(lane, turn);
  }

  static Shape shape_of(const Box &box) { return {box.images.size(), box.rows.size(), box.columns.size()}; }

  // Padding included.
  Box sources_of(const Box &box) const {
    return {box.images, stencil.rows.reach(box.rows), stencil.columns.reach(box.columns)};
  }

  // The taps in a row of the filter, if the weight gradient should share loads among them, and else 0.
  int64_t line_taps(int64_t columns) const {
    const bool adjacent = conv.stride[1] == 1 && conv.dilation[1] == 1 && conv.weight.size[1] > 1;
    return adjacent && 4 * columns >= 3 * round_up(columns, kRun) ? conv.weight.size[1] : 0;
  }

  // The elements of a block's packed weights, which go by phase, turn, step and lane.
  int64_t block_size() const { return plan.ring * steps.size() * L; }

  // Calls body(offset in a block's packed weights, offset in the weight) for the lanes of the first slot.
  template <class Body> void each_weight(int64_t block, const Body &body) const {
    const Range channels = plan.channels_of({block, block + 1});
    const bool backward = direction == Direction::kInputGrad;
    const int64_t within = conv.weight.channel_stride, source_stride = backward ? conv.window : within;
    int64_t filters[L];
    for (int64_t lane = 0, k = channels.begin; k < channels.end; ++lane, ++k)
      filters[lane] = !backward                 ? k * conv.window
                      : plan.group_targets == 1 ? k * plan.group_sources * conv.window
                                                : k / plan.group_targets * plan.group_sources * conv.window +
                                                      k % plan.group_targets * within;
    int64_t at = 0;
    for (const Phase &phase : phases)
      for (int64_t turn = 0; turn < plan.ring; ++turn) {
        int64_t firsts[L];
        for (int64_t lane = 0; lane < channels.size(); ++lane)
          firsts[lane] = filters[plan.rotated(lane, turn)] + plan.source_of(0, lane) * source_stride;
        for (int64_t step = phase.steps.begin; step < phase.steps.end; ++step, at += L) {
          const int64_t tap = taps[step].weight + plan.source_of(taps[step].plane, 0) * source_stride;
          if (channels.size() == L) {
            ADDEROPS_UNROLL
            for (int lane = 0; lane < L; ++lane)
              body(at + lane, firsts[lane] + tap);
          } else
            for (int64_t lane = 0; lane < channels.size(); ++lane)
              body(at + lane, firsts[lane] + tap);
        }
      }
  }
};

struct Workspace {
  Scratch source, target, weights, channels, affine, pixels;
  std::vector<Range> phase_pixels;
  Lookahead ahead;
};

Workspace &workspace() {
  thread_local Workspace work;
  return work;
}

template <class T> class Task {
  using Index = typename Frame<T>::Index;
  static constexpr int L = kLanes<T>;

public:
  Task(const Pass<T> &pass, void (*tiles)(const Job<T> &)) : pass_(pass), tiles_(tiles) {
    if (!pass.in_place)
      target_.emplace(stencil_.target, pass.shape_of(stencil_.target_box(pass.full)), 1, plan_.width,
                      work_.target);
  }

  void operator()(const Unit &unit, T *sums) {
    const Range blocks = plan_.blocks_of(unit.slab);
    if (unit.first)
      pack(blocks);
    const int64_t start = place(unit.round);
    work_.ahead.clear();
    if (pass_.prefetches && !unit.last)
      look_ahead(pass_.tasks.after(unit));
    const int64_t visits = sums ? plan_.ring * ceil_div(pass_.steps.size(), kMaxTileSteps) : 1;
    work_.ahead.pace(blocks.size() * visits * shape_[0] * shape_[1] * shape_[2]);
    for (int64_t i = 0; i < blocks.size(); ++i)
      run_job(blocks.begin + i, i, start, sums);
  }

private:
  // For each block: its weights, its channels in the target and in each plane, and its affine maps.
  void pack(Range blocks) {
    const Call<T> &call = pass_.call;
    for (int64_t i = 0; i < blocks.size(); ++i) {
      const Range channels = plan_.channels_of({blocks.begin + i, blocks.begin + i + 1});
      T *const weights = weights_ + i * pass_.block_size();
      if (channels.size() < L)
        std::fill_n(weights, pass_.block_size(), T(0));
      pass_.each_weight(blocks.begin + i, [weights, weight = call.weight](int64_t to, int64_t from) {
        weights[to] = weight[from];
      });
      Bits<Vec<T>> in_slot{};
      if (plan_.slots > 1) {
        for (int lane = 0; lane < L; ++lane)
          in_slot[lane] = lane % plan_.width;
        for (T *vector = weights; vector < weights + pass_.block_size(); vector += L)
          store(vector, permute(load(vector), in_slot));
      }
      const auto of_lanes = [&](const T *values) {
        const Vec<T> value = values ? load_first(values + channels.begin, channels.size()) : Vec<T>{};
        return plan_.slots > 1 ? permute(value, in_slot) : value;
      };
      if (pass_.direction == Direction::kForward)
        affine_[3 * i] = of_lanes(call.operand);
      if (call.epilogue)
        affine_[3 * i + 1] = of_lanes(call.epilogue->scale),
                        affine_[3 * i + 2] = of_lanes(call.epilogue->shift);

      Index *const lists = channels_ + i * (1 + plan_.planes) * L;
      int64_t group = channels.begin / plan_.group_targets, member = channels.begin % plan_.group_targets;
      for (int64_t lane = 0; lane < channels.size(); ++lane) {
        lists[lane] = channels.begin + lane;
        for (int64_t plane = 0; plane < plan_.planes; ++plane)
          lists[(1 + plane) * L + lane] = group * plan_.group_sources + plan_.source_of(plane, lane);
        if (++member == plan_.group_targets)
          member = 0, ++group;
      }
    }
  }

  // Moves the frames to a round's boxes, and returns the first box's offset in the target.
  int64_t place(int64_t round) {
    Box sources[L], targets[L];
    typename Frame<T>::Shape shape{};
    for (int64_t slot = 0; slot < plan_.slots; ++slot) {
      const Box box = plan_.box(round, slot);
      sources[slot] = pass_.sources_of(box), targets[slot] = stencil_.target_box(box);
      for (int axis : {0, 1, 2})
        shape[axis] = std::max(shape[axis], pass_.shape_of(targets[slot])[axis]);
    }
    source_.place({sources, sources + plan_.slots});
    if (target_)
      target_->place({targets, targets + plan_.slots});
    if (std::exchange(shape_, shape) != shape)
      list_pixels();
    return stencil_.target.offset(targets[0].images.begin, targets[0].rows.begin, targets[0].columns.begin);
  }

  void list_pixels() {
    const Axis &y = stencil_.rows, &x = stencil_.columns;
    const int64_t source_step = x.source_step * L,
                  target_step = x.target_step * (target_ ? L : stencil_.target.stride[1]);
    Pixel *pixel = pixels_;
    work_.phase_pixels.clear();
    for (const Phase &phase : pass_.phases) {
      const int64_t begin = pixel - pixels_, columns = ceil_div(shape_[2] - phase.column, x.target_step);
      for (int64_t n = 0; n < shape_[0]; ++n)
        for (int64_t r = 0, row = phase.row; row < shape_[1]; ++r, row += y.target_step, pixel += columns) {
          const int32_t from = source_.offset(n, r * y.source_step, 0),
                        to = target_ ? target_->offset(n, row, phase.column)
                                     : stencil_.target.offset(n, row, phase.column);
          for (int32_t q = 0; q < columns; ++q)
            pixel[q] = {int32_t(from + q * source_step), int32_t(to + q * target_step)};
        }
      work_.phase_pixels.push_back({begin, pixel - pixels_});
      if (pixel > pixels_ + begin)
        pixel = std::fill_n(pixel, kMaxPixels, pixel[-1]);
    }
  }

  void look_ahead(const Unit &unit) {
    const Range targets = plan_.channels_of(plan_.blocks_of(unit.slab));
    const Range sources{targets.begin / plan_.group_targets * plan_.group_sources,
                        ceil_div(targets.end, plan_.group_targets) * plan_.group_sources};
    for (int64_t slot = 0; slot < plan_.slots; ++slot) {
      const Box box = plan_.box(unit.round, slot);
      work_.ahead.add(pass_.operands.source, stencil_.source, stencil_.source_box(box), sources);
      work_.ahead.add(pass_.operands.held, stencil_.target, stencil_.target_box(box), targets);
      work_.ahead.add<T>(pass_.operands.target, stencil_.target, stencil_.target_box(box), targets);
    }
  }

  // `index` counts within the slab.
  void run_job(int64_t block, int64_t index, int64_t start, T *sums) {
    const Range channels = plan_.channels_of({block, block + 1});
    const Index *const lists = channels_ + index * (1 + plan_.planes) * L;
    source_.read(pass_.operands.source, lists + L, channels.size());
    if (target_ && pass_.operands.held)
      target_->read(pass_.operands.held, lists, channels.size());
    start += channels.begin;
    const T *const held = !pass_.operands.held ? nullptr
                          : target_            ? target_->data()
                                               : pass_.operands.held + start;
    T *const out = sums      ? sums + index * pass_.block_size()
                   : target_ ? target_->data()
                             : pass_.call.result + start;
    const Epilogue<T> *const fused = pass_.call.epilogue;
    const Epilogue<T> epilogue{nullptr, nullptr, held, fused ? fused->activation : 0};
    for (size_t i = 0; i < pass_.phases.size(); ++i) {
      const Range pixels = work_.phase_pixels[i], steps = pass_.phases[i].steps;
      tiles_({{pixels_ + pixels.begin, pixels_ + pixels.end},
              std::span(pass_.steps).subspan(steps.begin, steps.size()),
              plan_.ring,
              pass_.line_taps(shape_[2]),
              shape_[2],
              target_ ? L : channels.size(),
              source_.data(),
              weights_ + index * pass_.block_size() + plan_.ring * steps.begin * L,
              held,
              out,
              pass_.rotations,
              affine_ + 3 * index,
              fused ? &epilogue : nullptr,
              pass_.prefetches ? &work_.ahead : nullptr});
    }
    if (target_ && !sums)
      target_->write(pass_.call.result, lists, channels.size());
  }

  const Pass<T> &pass_;
  void (*const tiles_)(const Job<T> &);
  const FramedPlan &plan_ = pass_.plan;
  const Stencil &stencil_ = pass_.stencil;
  Workspace &work_ = workspace();
  Frame<T> source_{stencil_.source, pass_.shape_of(pass_.reach), plan_.planes, plan_.width, work_.source};
  std::optional<Frame<T>> target_;
  T *const weights_ = work_.weights.get<T>(plan_.slab * pass_.block_size());
  Index *const channels_ = work_.channels.get<Index>(plan_.slab * (1 + plan_.planes) * L);
  Vec<T> *const affine_ = work_.affine.get<Vec<T>>(3 * plan_.slab);
  Pixel *const pixels_ = work_.pixels.get<Pixel>(
      pass_.phases.size() * (plan_.extents[0] * plan_.extents[1] * plan_.extents[2] + kMaxPixels));
  typename Frame<T>::Shape shape_{}; // that `pixels_` lists
};

template <class T>
void run(const Call<T> &call, const Stencil &stencil, Direction direction, void (*tiles)(const Job<T> &)) {
  const Pass<T> pass(call, stencil, direction);
  const FramedPlan &plan = pass.plan;
  const auto unpack = [&](int64_t slab, T *totals) {
    const Range blocks = plan.blocks_of(slab);
    for (int64_t block = blocks.begin; block < blocks.end; ++block, totals += pass.block_size()) {
      for (int64_t at = 0; at < pass.block_size() && plan.slots > 1; at += kLanes<T>)
        for (int64_t lane = plan.slots * plan.width - 1; lane >= plan.width; --lane)
          totals[at + lane - plan.width] += totals[at + lane];
      pass.each_weight(
          block, [result = call.result, totals](int64_t from, int64_t to) { result[to] = totals[from]; });
    }
  };
  pass.tasks.template run<T>(
      call.runtime, pass.operands.target ? 0 : plan.slab * pass.block_size(),
      ceil_div(plan.extents[0] * plan.extents[1] * plan.extents[2], 2), // by `run_tile`
      [&] { return Task<T>(pass, tiles); }, unpack);
}

} // namespace

template <class T> bool can_frame(const Conv &conv) {
  // The terms of an input's gradient are summed in one go, which bounds their number.
  constexpr int64_t kMaxTerms = 1024;
  const int64_t widest = std::max(conv.in_channels, conv.out_channels);
  // Channels-last pixels are copied one by one, so they must not be too short.
  if (conv.input.channels_last() && 4 * conv.output.channels <= kLanes<T>)
    return false;
  return widest * conv.weight.pixels() <= kMaxTerms && conv.groups < INT32_MAX / widest &&
         FramedPlan::fits(conv);
}

template <class T> void run_framed(const Call<T> &call, Direction direction) {
  const Stencil stencil = stencil_of(call.conv, direction);
  if (stencil.empty())
    return clear_if_uncovered(call, stencil);
  with_term<T>(direction, call.sign, [&]<class Term>(Term) {
    if constexpr (Term::kDirection == Direction::kWeightGrad)
      run<T>(call, stencil, direction, sum_weights<Term>);
    else
      run<T>(call, stencil, direction, sum_targets<Term, T>);
  });
}

template bool can_frame<float>(const Conv &);
template bool can_frame<double>(const Conv &);
template void run_framed(const Call<float> &, Direction);
template void run_framed(const Call<double> &, Direction);

} // namespace adderops::narrow
