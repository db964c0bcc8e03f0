// out = act((x - mean) * scale + bias) + residual, its statistics and its gradients, in memory order.
//
// The maps are read as a matrix whose columns fall into slots, each with its own vector of parameters. A slot
// is a whole plane of contiguous maps. Otherwise it is one vector of a row that holds some whole pixels, or a
// sample of tiny planes. So nothing is transposed, and few channels still fill the lanes.
#include "cpu/ghost/norm.h"

#include <numeric>

#include "cpu/activation.h"
#include "cpu/ghost/affine.h"
#include "cpu/ghost/tiling.h"

namespace adderops::ghost {
namespace {

// Vectors that a patch sums in a register.
constexpr int64_t kPatchVectors = 128;
// The rows of a patch are streams for the prefetchers to follow.
constexpr int64_t kPatchRows = 8;
// Slices of the sums, until those within each would grow longer than the sum of all.
constexpr int64_t kSlices = 32;
// Squares are summed about a guess at the mean. Four deviations off, cancellation would cost a digit.
constexpr double kFarOff = 4 * 4;

// Some rows of one slot.
template <class T> struct Patch {
  int64_t slot, slice, offset, rows, length, stride;
  int64_t ahead; // how far on the values lie that are worth prefetching

  // Calls body(offset, count) for each vector.
  template <class Body> ADDEROPS_INLINE void each(const Body &body) const {
    const int64_t end = offset + rows * stride, step = stride, size = length;
    if (size == kLanes<T>)
      for (int64_t row = offset; row < end; row += step)
        body(row, kLanes<T>);
    else
      for (int64_t row = offset; row < end; row += step)
        each_vector<T>(size, [&](int64_t i, int64_t count) ADDEROPS_INLINED { body(row + i, count); });
  }

  template <class S> ADDEROPS_INLINE Vec<T> load(const S *maps, int64_t i, int64_t count) const {
    __builtin_prefetch(reinterpret_cast<const void *>(uintptr_t(maps + i) + ahead * sizeof(S)));
    return load_stored(maps + i, count);
  }
  template <class S> ADDEROPS_INLINE void store(S *maps, int64_t i, int64_t count, Vec<T> value) const {
    __builtin_prefetch(reinterpret_cast<const void *>(uintptr_t(maps + i) + ahead * sizeof(S)));
    store_stored(maps + i, value, count);
  }
};

template <class T> class Slots {
public:
  Slots(const adderops_ghost &ghost, const adderops_runtime &runtime)
      : runtime_(runtime), channels_(ghost.input[1]) {
    const int64_t pixels = ghost.input[2] * ghost.input[3], plane = ghost.channels_last ? 1 : pixels;
    size_ = ghost.input[0] * channels_ * pixels, period_ = channels_ * plane;
    if (plane >= kLanes<T>) {
      span_ = plane;
      step_rows_ = std::clamp<int64_t>(kPatchVectors * kLanes<T> / plane, 1, kPatchRows);
    } else {
      const int64_t aligned = std::lcm<int64_t>(period_, kLanes<T>);
      if (period_ < kPatchRows * kLanes<T> && size_ >= kPatchVectors * aligned)
        period_ = aligned;
      span_ = kLanes<T>;
      step_rows_ = std::max(kPatchVectors / count(), kPatchRows);
      channel_of_.resize(period_);
      for (int64_t i = 0, channel = 0; i < period_; channel = channel + 1 < channels_ ? channel + 1 : 0)
        for (int64_t p = 0; p < plane; ++p)
          channel_of_[i++] = channel;
    }
    pieces_ = ceil_div(span_, kPatchVectors * kLanes<T>);
    steps_ = ceil_div(size_ / period_, step_rows_) * pieces_ + (size_ % period_ > 0);
    const uint64_t worth = std::clamp<int64_t>(size_ / count() / (kPatchVectors * kLanes<T>), 1, kSlices);
    slices_ = std::min(steps_, std::max<int64_t>(std::bit_floor(worth), std::sqrt(steps_)));
  }

  int64_t count() const { return ceil_div(period_, span_); }
  int64_t size() const { return size_; }

  // make(read) for each slot, with `read` as affine.h takes it.
  template <class Make> auto each_slot(const Make &make) const {
    const auto reader = [this](int64_t slot) {
      return [this, slot](const void *all, T otherwise) {
        const T *values = static_cast<const T *>(all);
        if (!values || channel_of_.empty())
          return splat(values ? values[slot] : otherwise);
        const Lanes lanes = block_lanes<T>(slot, period_);
        if (period_ == channels_)
          return load_first(values + lanes.first, lanes.count);
        Vec<T> result = splat(otherwise);
        for (int64_t lane = 0; lane < lanes.count; ++lane)
          result[lane] = values[channel_of_[lanes.first + lane]];
        return result;
      };
    };
    std::vector<decltype(make(reader(0)))> made(count());
    for (int64_t slot = 0; slot < count(); ++slot)
      made[slot] = make(reader(slot));
    return made;
  }

  template <class Body> void each_patch(const Body &body) const {
    const int64_t threads = std::clamp<int64_t>(moving<T>(size_) / kThreadWork, 1, runtime_.threads);
    const int64_t groups =
        slices_ < 2 * threads ? std::min(count(), threads / std::gcd(threads, slices_)) : 1;
    const int64_t rows = size_ / period_;
    const int64_t ahead = span_ == kLanes<T> && count() <= 16 ? step_rows_ * period_ : 16 * kLanes<T>;
    parallel_tasks(runtime_, threads, slices_ * groups, [&](int64_t task) {
      const int64_t slice = task / groups;
      const Range slots = part(count(), groups, task % groups);
      for (int64_t step = slice * steps_ / slices_; step < (slice + 1) * steps_ / slices_; ++step) {
        const int64_t top = std::min(rows, step / pieces_ * step_rows_);
        const Range piece = part(span_, pieces_, step % pieces_, kLanes<T>);
        const bool whole = top < rows; // or else the part of a row that ends the maps
        const int64_t height = whole ? std::min(step_rows_, rows - top) : 1,
                      end = whole ? period_ : size_ % period_;
        for (int64_t slot = slots.begin; slot < slots.end && slot * span_ < end; ++slot) {
          const int64_t start = slot * span_ + piece.begin;
          body(Patch<T>{slot, slice, top * period_ + start, height, std::min(piece.size(), end - start),
                        period_, ahead});
        }
      }
    });
  }

  // For each channel, the totals of the NormSums that body(patch) gives.
  template <class Body> std::vector<std::pair<double, double>> sum_patches(const Body &body) const {
    const int64_t slots = count();
    std::vector<NormSums<T>> sums(slices_ * slots);
    each_patch([&](const Patch<T> patch) { sums[patch.slice * slots + patch.slot].add(body(patch)); });
    for (int64_t i = sums.size() - 1; i >= slots; --i)
      sums[i - slots].add(sums[i]);
    std::vector<std::pair<double, double>> totals(channels_);
    for (int64_t c = 0; channel_of_.empty() && c < channels_; ++c)
      totals[c] = {sum(sums[c].total), sum(sums[c].along)};
    for (size_t i = 0; i < channel_of_.size(); ++i) {
      totals[channel_of_[i]].first += sums[i / kLanes<T>].total[i % kLanes<T>];
      totals[channel_of_[i]].second += sums[i / kLanes<T>].along[i % kLanes<T>];
    }
    return totals;
  }

private:
  const adderops_runtime &runtime_;
  int64_t channels_, size_, period_, span_; // values in all, in a row, and in a row of one slot
  int64_t step_rows_, pieces_, steps_, slices_;
  std::vector<int64_t> channel_of_; // by column, unless the slots are planes
};

// For each channel, the median of three of its values.
template <class T> std::vector<T> guess_means(const adderops_ghost &ghost, const void *input) {
  const auto maps = Maps<T>::dense(input, ghost.input, ghost.channels_last, ghost.dtype);
  const int64_t channels = ghost.input[1], pixels = ghost.input[2] * ghost.input[3];
  std::vector<T> guesses(channels);
  for (int64_t block = 0; block * kLanes<T> < channels; ++block) {
    const Lanes lanes = block_lanes<T>(block, channels);
    Vec<T> three[3];
    for (Vec<T> *value = three; const double fraction : {0.213, 0.537, 0.871}) { // seldom on a border
      const int64_t index = fraction * ghost.input[0] * pixels, p = index % pixels;
      gather(maps, index / pixels, lanes, {p, p + 1}, Pixels<T>::of(value++));
    }
    const auto [a, b, c] = three;
    store_first(&guesses[lanes.first], max(min(a, b), min(max(a, b), c)), lanes.count);
  }
  return guesses;
}

// Writes the input's gradient, given term(affine, grad, x) for its part outside the bracket.
template <class T, class S, class G, class Term>
void write_gradient(const FirstNorm<T> &norm, const Slots<T> &slots, const std::vector<Affine<T>> &affines,
                    const G *grad, const Term term) {
  const auto brackets =
      slots.each_slot([&](const auto &read) { return Bracket<T>::of(norm.ghost, norm.tensors, 0, read); });
  const S *input = static_cast<const S *>(norm.tensors.input);
  S *result = static_cast<S *>(norm.tensors.input_grad);
  const bool batch = norm.ghost.batch_statistics[0];
  prefer_huge_pages(result, slots.size() * sizeof(S));
  slots.each_patch([&](const Patch<T> patch) {
    patch.each([=, affine = affines[patch.slot], bracket = brackets[patch.slot]](int64_t i, int64_t count)
                   ADDEROPS_INLINED {
                     const Vec<T> x = patch.load(input, i, count);
                     const Vec<T> direct = term(affine, patch.load(grad, i, count), x);
                     patch.store(result, i, count, batch ? direct - bracket(x - affine.mean) : direct);
                   });
  });
}

template <class T> std::vector<Affine<T>> affines_of(const FirstNorm<T> &norm, const Slots<T> &slots) {
  return slots.each_slot(
      [&](const auto &read) { return Affine<T>::of(norm.tensors.norm[0], norm.ghost.eps[0], read); });
}

} // namespace

template <class T> void FirstNorm<T>::measure() const {
  const Slots<T> slots(ghost, runtime);
  const double share = double(ghost.input[1]) / slots.size();
  std::vector<T> guesses = guess_means<T>(ghost, tensors.input);
  T *const means = static_cast<T *>(tensors.norm[0].mean), *const vars =
                                                               static_cast<T *>(tensors.norm[0].var);
  Bits<Vec<T>> lanes;
  for (int lane = 0; lane < kLanes<T>; ++lane)
    lanes[lane] = lane;
  for (bool last : {false, true}) {
    const auto centres = slots.each_slot([&](const auto &read) { return read(guesses.data(), 0); });
    std::vector<std::pair<double, double>> totals;
    with_storage<T>(ghost.dtype, [&]<class S>(S) {
      totals = slots.sum_patches([&](const Patch<T> patch) {
        NormSums<T> sums;
        const S *input = static_cast<const S *>(tensors.input);
        patch.each([&, centre = centres[patch.slot]](int64_t i, int64_t count) ADDEROPS_INLINED {
          Vec<T> distance = patch.load(input, i, count) - centre;
          if (count < kLanes<T>)
            distance = lanes < int(count) ? distance : Vec<T>{};
          sums.add(distance, distance);
        });
        return sums;
      });
    });
    bool again = false;
    for (int64_t c = 0; c < ghost.input[1]; ++c) {
      const double shift = totals[c].first * share, var = totals[c].second * share - shift * shift;
      means[c] = guesses[c] + shift, vars[c] = var < 0 ? 0 : var;
      if (shift * shift > kFarOff * var)
        guesses[c] = means[c], again = true;
    }
    if (last || !again)
      return;
  }
}

template <class T> void FirstNorm<T>::forward() const {
  const Slots<T> slots(ghost, runtime);
  const std::vector<Affine<T>> affines = affines_of(*this, slots);
  with_storage<T>(ghost.dtype, [&]<class S>(S) {
    const S *input = static_cast<const S *>(tensors.input),
            *residual = static_cast<const S *>(tensors.residual);
    S *output = static_cast<S *>(tensors.output);
    prefer_huge_pages(output, slots.size() * sizeof(S));
    with_activation<T>(ghost.activation, [&](const auto act) {
      slots.each_patch([&](const Patch<T> patch) {
        patch.each([=, affine = affines[patch.slot]](int64_t i, int64_t count) ADDEROPS_INLINED {
          const Vec<T> value = act(affine(patch.load(input, i, count)));
          patch.store(output, i, count, residual ? value + patch.load(residual, i, count) : value);
        });
      });
    });
  });
}

template <class T> void FirstNorm<T>::backward() const {
  const Slots<T> slots(ghost, runtime);
  const std::vector<Affine<T>> affines = affines_of(*this, slots);
  with_storage<T>(ghost.dtype, [&]<class S>(S) {
    const S *input = static_cast<const S *>(tensors.input), *grad = static_cast<const S *>(tensors.output);
    with_activation<T>(ghost.activation, [&](const auto act) {
      if (const adderops_norm_grad &results = tensors.norm_grad[0]; results.weight) {
        const auto totals = slots.sum_patches([&](const Patch<T> patch) {
          NormSums<T> sums;
          patch.each([=, &sums, affine = affines[patch.slot]](int64_t i, int64_t count) ADDEROPS_INLINED {
            const Vec<T> x = patch.load(input, i, count);
            sums.add(act.chain(patch.load(grad, i, count), affine(x)), x - affine.mean);
          });
          return sums;
        });
        const T *vars = static_cast<const T *>(tensors.norm[0].var);
        for (int64_t c = 0; c < ghost.input[1]; ++c) {
          static_cast<T *>(results.bias)[c] = totals[c].first;
          static_cast<T *>(results.weight)[c] =
              totals[c].second / (vars ? std::sqrt(vars[c] + ghost.eps[0]) : 1);
        }
      }
      write_gradient<T, S>(*this, slots, affines, grad,
                           [act](const Affine<T> &affine, Vec<T> g, Vec<T> x)
                               ADDEROPS_INLINED { return act.chain(g, affine(x)) * affine.scale; });
    });
  });
}

template <class T> void FirstNorm<T>::subtract_bracket(const T *partial) const {
  const Slots<T> slots(ghost, runtime);
  with_storage<T>(ghost.dtype, [&]<class S>(S) {
    write_gradient<T, S>(*this, slots, affines_of(*this, slots), partial,
                         [](const Affine<T> &, Vec<T> g, Vec<T>) ADDEROPS_INLINED { return g; });
  });
}

template struct FirstNorm<float>;
template struct FirstNorm<double>;

} // namespace adderops::ghost
