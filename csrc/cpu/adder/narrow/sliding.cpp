// The three passes of depthwise layers with the usual small square filters, in float32 on x86. Memory bounds
// them about as much as arithmetic does, so they read and write every tensor in place, from inside the
// arithmetic. This file packs the weights, and hands the units of sliding_plan.h to the walks of
// sliding_walks.h and sliding_planes.h.
//
// Contiguous layers may also have a few channels in each group. Their targets take one walk for each source.
#include "slab_tasks.h"

#ifdef __AVX2__
#include "cpu/adder/staging.h"
#include "sliding_planes.h"

namespace adderops::narrow {
namespace {

using namespace sliding;

using Walk = void (*)(Job &);

class Pass {
public:
  Pass(const Call<float> &call, Direction direction) : call_(call), direction_(direction) {}

  void run(Walk walk) const {
    const SlabTasks tasks(plan_.slabs, conv_.batch * plan_.bands, plan_.threads);
    const int64_t walks = ceil_div(plan_.blocks, plan_.slabs) * plan_.turns, size = walks * walk_size();
    const auto start = [&] {
      thread_local Scratch memory[2];
      V *const packed = memory[0].get<V>(size);
      Block *const blocks = memory[1].get<Block>(walks);
      return [=, this, &tasks](const Unit &unit, float *sums) {
        if (unit.first)
          pack(unit.slab, blocks, packed);
        run_unit(unit, tasks.after(unit), walk, blocks, reinterpret_cast<V *>(sums));
      };
    };
    // Each strip adds its lines of padding.
    const int64_t additions = 1 + std::ssize(plan_.strips) / (plan_.by_rows ? plan_.bands : 1);
    tasks.run<float>(call_.runtime, operands_.target ? 0 : size * L, additions, start,
                     [&](int64_t slab, float *totals) { unpack(slab, reinterpret_cast<V *>(totals)); });
  }

private:
  int64_t walk_size() const { return packed_size(plan_.kernel, plan_.taps); }

  Range channels_of(int64_t block) const {
    return {block * plan_.width, std::min(target_.channels, (block + 1) * plan_.width)};
  }
  int64_t source_of(int64_t target, int64_t turn) const {
    return (plan_.group_targets == 1 ? target : target / plan_.group_targets) * plan_.turns + turn;
  }

  // The offset in the weight of the filter between a target channel and one of its sources.
  int64_t filter_of(int64_t target, int64_t turn) const {
    if (direction_ != Direction::kInputGrad)
      return target * conv_.window + turn * conv_.weight.channel_stride;
    return source_of(target, turn) * conv_.window +
           target % plan_.group_targets * conv_.weight.channel_stride;
  }

  // The offset in a filter of a tap along and a tap across the walk.
  int64_t tap_of(int64_t along, int64_t across) const {
    const int axis = plan_.by_rows || plan_.flat;
    const int64_t offset = along * conv_.weight.stride[axis] + across * conv_.weight.stride[!axis];
    return plan_.turned ? (plan_.kernel - 1) * (conv_.weight.stride[0] + conv_.weight.stride[1]) - offset
                        : offset;
  }

  // The first value in the lanes of a contiguous block's first plane, and the second in the others.
  static V in_halves(float first, float second) {
    return lane_numbers() < L / 2 ? splat(first) : splat(second);
  }

  // Fills in each walk's Block and weights.
  void pack(int64_t slab, Block *block, V *weights) const {
    const Range blocks = plan_.blocks_of(slab);
    const bool interleaved = source_.channels_last();
    for (int64_t index = blocks.begin; index < blocks.end; ++index) {
      const Range channels = channels_of(index);
      const int64_t first = channels.begin, last = channels.end - 1;
      const auto of_lanes = [&](const float *values) {
        return !values       ? V{}
               : interleaved ? permute(load_first(values + first, channels.size()), lane_channels_)
                             : in_halves(values[first], values[last]);
      };
      const Epilogue<float> *const fused = call_.epilogue;
      const V affine[] = {of_lanes(direction_ == Direction::kForward ? call_.operand : nullptr),
                          of_lanes(fused ? fused->scale : nullptr), of_lanes(fused ? fused->shift : nullptr)};
      for (int64_t turn = 0; turn < plan_.turns; ++turn, weights += walk_size()) {
        *block++ = {source_of(first, turn) * source_.channel_stride,
                    first * target_.channel_stride,
                    (source_of(last, turn) - source_of(first, turn)) * source_.channel_stride,
                    (last - first) * target_.channel_stride,
                    lanes_between(0, plan_.by_rows ? channels.size() : L),
                    lanes_between(0, (last - first) * L),
                    turn > 0,
                    turn + 1 == plan_.turns,
                    weights};
        std::ranges::copy(affine, weights + walk_size() - 3);
        const float *const filters[] = {call_.weight + filter_of(first, turn),
                                        call_.weight + filter_of(last, turn)};
        V taps[5 * 5];
        if (interleaved)
          transpose_runs<true>(filters[0], conv_.window, channels.size(), conv_.window,
                               [&](int64_t tap) { return reinterpret_cast<float *>(taps + tap); });
        for (int64_t i = 0; i < plan_.kernel; ++i) {
          V padded{};
          for (int64_t j = 0; j < plan_.taps; ++j) {
            V w;
            if (interleaved)
              w = permute(taps[tap_of(i, j)], lane_channels_);
            else if (plan_.up)
              w = ((lane_numbers() + plan_.strips[0].first_tap) & 1) == 0
                      ? splat(filters[0][tap_of(i, 2 * j)])
                      : splat(filters[0][tap_of(i, std::min(2 * j + 1, plan_.kernel - 1))]);
            else
              w = in_halves(filters[0][tap_of(i, j)], filters[1][tap_of(i, j)]);
            weights[i * (plan_.taps + 1) + j] = w, padded += abs(w);
          }
          weights[i * (plan_.taps + 1) + plan_.taps] = padded;
        }
      }
    }
  }

  // Writes a slab's weight gradient. The lines of padding have so far only summed the output's gradient.
  void unpack(int64_t slab, const V *sums) const {
    const Range blocks = plan_.blocks_of(slab);
    const auto put = [&](int64_t at, float inside, float padded) {
      const float w = call_.weight[at];
      call_.result[at] = inside - padded * (call_.sign ? (w > 0) - (w < 0) : w);
    };
    for (int64_t index = blocks.begin; index < blocks.end; ++index) {
      const Range channels = channels_of(index);
      for (int64_t turn = 0; turn < plan_.turns; ++turn, sums += walk_size())
        for (int64_t c = 0; c < channels.size(); ++c) {
          const Bits<V> own = lane_channels_ == int(c);
          const auto total = [&](int64_t i) { return plan_.by_rows ? sums[i][c] : sum(own ? sums[i] : V{}); };
          const int64_t filter = filter_of(channels.begin + c, turn);
          for (int64_t i = 0; i < plan_.kernel; ++i) {
            const float padded = total(i * (plan_.taps + 1) + plan_.taps);
            for (int64_t j = 0; j < plan_.taps; ++j)
              put(filter + tap_of(i, j), total(i * (plan_.taps + 1) + j), padded);
          }
        }
    }
  }

  // Points the job at the start of what the next unit reads and writes.
  void look_ahead(const Unit &next, Job &job) const {
    const int64_t image = next.round / plan_.bands, band = plan_.band(next.round % plan_.bands).begin,
                  row = plan_.by_rows ? 2 * band : band;
    const int64_t channel = plan_.blocks_of(next.slab).begin * plan_.width;
    const int64_t line = row == 0 ? 0 : plan_.up ? row / 2 + 1 : row * plan_.stride + plan_.padding(0);
    const int64_t source = source_.offset(image, line, 0) + source_of(channel, 0) * source_.channel_stride,
                  target = target_.offset(image, row, 0) + channel * target_.channel_stride;
    job.prefetches = true;
    job.ahead[0] = uintptr_t(operands_.source) + source * sizeof(float);
    job.ahead[1] = uintptr_t(operands_.held) + target * sizeof(float);
    job.ahead[2] = uintptr_t(operands_.target) + target * sizeof(float);
  }

  // A walk keeps the weight gradient in registers over all its strips, each of which adds `length` terms.
  static void walk_in_pieces(Walk walk, Job &job, int64_t length) {
    const std::span strips = job.strips;
    V *const sums = job.sums;
    const size_t step = ceil_div(2 * kMaxAdditions, length);
    for (size_t first = 0; first < strips.size(); first += step) {
      job.strips = strips.subspan(first, std::min(step, strips.size() - first)), job.sums = sums;
      walk(job);
    }
  }

  void run_unit(const Unit &unit, const Unit &next, Walk walk, const Block *first, V *sums) const {
    const int axis = plan_.by_rows;
    const int64_t image = unit.round / plan_.bands, band = plan_.by_rows ? 0 : unit.round % plan_.bands,
                  at = image * target_.batch_stride;
    const Range strips =
        plan_.by_rows ? plan_.band(unit.round % plan_.bands) : Range{0, std::ssize(plan_.strips)};
    const std::span blocks(first, plan_.blocks_of(unit.slab).size() * plan_.turns);
    Job job{blocks,
            {plan_.strips.data() + strips.begin, plan_.strips.data() + strips.end},
            {plan_.legs.data() + plan_.band_legs[band], plan_.legs.data() + plan_.band_legs[band + 1]},
            plan_.plane_lanes,
            int32_t(conv_.dilation[1]),
            source_.stride[axis] * conv_.dilation[axis] * int64_t(sizeof(float)),
            target_.stride[axis] * conv_.dilation[axis] * int64_t(sizeof(float)),
            source_.stride[axis] * source_.size[axis] * int64_t(sizeof(float)),
            operands_.source + image * source_.batch_stride,
            operands_.held ? operands_.held + at : nullptr,
            operands_.target ? operands_.target + at : nullptr,
            sums,
            false,
            {}};
    if (plan_.prefetches)
      look_ahead(unit.last ? unit : next, job);
    if (sums && !plan_.flat)
      return walk_in_pieces(walk, job, plan_.by_rows ? 2 * target_.size[1] : plan_.band(band).size());
    if (!call_.epilogue)
      return walk(job);
    // A contiguous unit is small enough to stay in the first-level cache until its epilogue.
    if (!plan_.by_rows)
      walk(job);
    for (const Block &block : blocks) {
      if (plan_.by_rows)
        job.blocks = {&block, 1}, walk(job);
      if (block.completes && plan_.flat)
        call_.epilogue->apply(call_.result, target_,
                              {at + block.target, at + block.target + target_.pixels()});
      else if (block.completes)
        (plan_.by_rows  ? finish<Targets<2, false>>
         : plan_.paired ? finish<Targets<1, kPairs>>
                        : finish<Targets<1, false>>)(job, block, block.weights + walk_size() - 2,
                                                     call_.epilogue->activation);
    }
  }

  const Call<float> &call_;
  const Direction direction_;
  const Conv &conv_ = call_.conv;
  const Operands<float> operands_{call_, direction_};
  const Plan plan_{call_, direction_};
  const Image &source_ = plan_.source, &target_ = plan_.target;
  // Each lane's, within its block.
  const Bits<V> lane_channels_ = plan_.paired ? lane_numbers() / (L / 2) : lane_numbers() % int(plan_.width);
};

template <class Term, int K> Walk walk_for(const Conv &conv) {
  constexpr bool kUp = Term::kDirection == Direction::kInputGrad;
  const bool strided = conv.stride[0] == 2;
  if (Plan::walks_rows(conv))
    return strided ? walk<Term, Rows<K, 2, kUp>, K, 2, kUp> : walk<Term, Rows<K, 1, false>, K, 1>;
  if constexpr (kUp)
    if (strided)
      return walk<Term, RepeatedColumns<K>, K, 2, true>;
#ifdef __AVX512F__
  if (Plan::walks_planes(conv)) {
    // Frames fill their lanes on the smallest planes too, which repays transposing for the larger filter.
    if (Term::kDirection == Direction::kForward && conv.dilation[1] == 1 &&
        (K == 3 || conv.input.pixels() >= 8 * L))
      return walk_planes_forward<K>;
    if constexpr (K == 3)
      return walk_planes<Term, K>;
  }
#endif
  if constexpr (K == 3) {
    if (!strided)
      return walk<Term, Columns<K>, K, 1>;
    if constexpr (!kUp)
      return Plan::pairs_planes(conv) ? walk<Term, AlternateColumns<K, kPairs>, K, 2>
                                      : walk<Term, AlternateColumns<K, false>, K, 2>;
  }
  return nullptr;
}

} // namespace

bool try_sliding(const Call<float> &call, Direction direction) {
  const int64_t kernel = call.conv.weight.size[0];
  Walk walk = nullptr;
  if (Plan::suits(call.conv, direction))
    with_term<float, InMemory::kWeight>(direction, call.sign, [&]<class Term>(Term) {
      if (kernel == 3)
        walk = walk_for<Term, 3>(call.conv);
      // The sums of 25 weights leave too few registers.
      if constexpr (Term::kDirection != Direction::kWeightGrad)
        if (kernel == 5)
          walk = walk_for<Term, 5>(call.conv);
    });
  if (walk)
    Pass(call, direction).run(walk);
  return walk;
}

} // namespace adderops::narrow
#endif
