// The inner loops of sliding windows. A walk takes a strip (sliding_strips.h) along one axis. It loads each
// line of the source once and adds its terms to every target that reads it, so the targets under way pass
// through the registers like a queue. A line of padding costs one addition at most.
#pragma once

#include <span>

#include "cpu/adder/lookahead.h"
#include "direct_terms.h"
#include "sliding_strips.h"

namespace adderops::narrow::sliding {

struct Job { // some blocks of one unit
  std::span<const Block> blocks;
  std::span<const Strip> strips;
  std::span<const Leg> legs;
  std::span<const PlaneLanes> plane;
  int32_t column_dilation;
  int64_t source_step, target_step,
      source_span;            // in bytes: between a leg's lines and targets, and of all lines
  const float *source, *held; // of the image
  float *out;
  V *sums; // laid out as the weights, block after block
  // If `prefetches`, the addresses to fetch next: in the source, in what is held, and in the result.
  bool prefetches;
  uintptr_t ahead[3];
};

constexpr int packed_size(int along, int across) { return along * (across + 1) + 3; }

// A job's prefetches, in registers.
template <Direction Which> class Ahead {
public:
  ADDEROPS_INLINE explicit Ahead(const Job &job)
      : source_(job.ahead[0]), held_(job.ahead[1]), out_(job.ahead[2]) {}
  ADDEROPS_INLINE void save(Job &job) const {
    job.ahead[0] = source_, job.ahead[1] = held_, job.ahead[2] = out_;
  }

  // In vectors.
  template <int Sources, int Targets> ADDEROPS_INLINE void fetch() {
    next<Sources>(source_);
    next<Which == Direction::kForward ? 0 : Targets>(held_);
    next<Which == Direction::kWeightGrad ? 0 : Targets>(out_);
  }

private:
  template <int Vectors> ADDEROPS_INLINE static void next(uintptr_t &address) {
    unrolled<ceil_div(Vectors * kVectorBytes, kCacheLine)>(
        [&](auto i) ADDEROPS_INLINED { prefetch(address + i * kCacheLine); });
    address += Vectors * kVectorBytes;
  }

  uintptr_t source_, held_, out_;
};

// A block's weights, in registers if they fit, and the sums of their gradient.
template <class Term, int Along, int Across> class Filter {
  static constexpr bool kKept = 3 * Along * Across < kRegisters,
                        kSums = Term::kDirection == Direction::kWeightGrad;
  static constexpr int place(int i, int j) { return i * (Across + 1) + j; }

public:
  ADDEROPS_INLINE explicit Filter(const Block &block) : weights_(block.weights) {
    unrolled<Along * Across>(
        [&](auto i) ADDEROPS_INLINED { kept_[i] = weights_[place(i / Across, i % Across)], sums_[i] = V{}; });
  }

  // Where a target's sum starts.
  ADDEROPS_INLINE V initial() const {
    return Term::kDirection == Direction::kForward ? weights_[place(Along, 0)] : V{};
  }

  // Adds to the job's sums, and moves it on to those of the next block.
  ADDEROPS_INLINE void save(Job &job) const {
    if constexpr (kSums) {
      unrolled<Along * Across>([&, sums = job.sums](auto i)
                                   ADDEROPS_INLINED { sums[place(i / Across, i % Across)] += sums_[i]; });
      job.sums += packed_size(Along, Across);
    }
  }

  // Once a step, or the optimiser would copy weights that do not fit to the stack.
  ADDEROPS_INLINE void reload() { weights_ = kKept ? weights_ : opaque(weights_); }

  // The term of one tap, between a source and a target's sum and value.
  template <int I, int J> ADDEROPS_INLINE void add(V &sum, V source, V value, bool odd) {
    const V w = weight(I, J);
    if constexpr (kSums)
      sums_[I * Across + J] = term_(sums_[I * Across + J], source, w, value, odd);
    else
      sum = term_(sum, source, w, value, odd);
  }

  // Of one row of weights: from some sources, and from zeros.
  template <int I> ADDEROPS_INLINE V distance(const V (&sources)[Across]) const {
    V sum = abs(sources[0] - weight(I, 0));
    unrolled<Across - 1>([&](auto j)
                             ADDEROPS_INLINED { sum += abs(sources[j + 1] - weight(I, j + 1)) * term_.one; });
    return sum;
  }
  ADDEROPS_INLINE V padding_of(int i) const { return weights_[place(i, Across)]; }

  // The terms of a line of padding. The weight gradient only sums the values, for the caller to finish.
  template <int I> ADDEROPS_INLINE void add_padding(const Job &job, V &sum, V value) const {
    if constexpr (Term::kDirection == Direction::kForward)
      sum -= padding_of(I);
    else if constexpr (kSums)
      job.sums[place(I, Across)] += value;
  }

private:
  ADDEROPS_INLINE V weight(int i, int j) const {
    return kKept ? kept_[i * Across + j] : weights_[place(i, j)];
  }

  Term term_{};
  const V *weights_;
  V kept_[Along * Across], sums_[Along * Across];
};

// The tap between one of a step's lines and the target that is `age` places from the newest.
template <int K, int Stride, bool Up> constexpr int tap_along(int line, int age) {
  return Up ? K - 1 - age : line + Stride * age;
}

// The loop is short enough for every instruction to count, so its two offsets double as its counters.
template <class Term, class Across, int K, int Stride, bool Up>
ADDEROPS_INLINE void walk_block(Job &job, const Block &block) {
  using Target = typename Across::Target;
  constexpr bool kForward = Term::kDirection == Direction::kForward,
                 kWeightGrad = Term::kDirection == Direction::kWeightGrad;
  // Each step admits and retires kAdmitted targets and reads kLines lines.
  constexpr int kAdmitted = Up ? Stride : 1, kLines = Up ? 1 : Stride, kQueue = ceil_div(K, kLines);
  constexpr int R = Target::kCount, kTaps = Across::kTaps;
  Filter<Term, K, kTaps> filter(block);
  Ahead<Term::kDirection> ahead(job);
  const V bias = filter.initial();

  for (const Leg &leg : job.legs)
    for (const Strip &strip : job.strips) {
      const int64_t step = job.target_step, span = leg.span, lag = (kQueue - 1) * step;
      // Not const, which would keep GCC from moving their members to registers.
      Across source(job.source + block.source, strip, block);
      Target out(kWeightGrad ? nullptr : job.out + block.target + leg.start, strip, block),
          held(kForward ? nullptr : job.held + block.target + leg.start, strip, block);
      V sums[kQueue * R], values[kQueue * R]; // the newest first; a value is x, or the output's gradient
      unrolled<kQueue * R>([&](auto i) ADDEROPS_INLINED { sums[i] = values[i] = V{}; });
      int64_t line = leg.line, oldest = leg.oldest;
      do {
        asm("" : "+r"(line), "+r"(oldest)); // or the optimiser would keep a counter for each use
        filter.reload();
        if (job.prefetches)
          ahead.template fetch<Up ? 1 : Stride * Stride * R, kAdmitted * R>();
        const auto real = [&](int64_t at) ADDEROPS_INLINED {
          return __builtin_expect(uint64_t(at) < uint64_t(span), true);
        };
        unrolled<kAdmitted>([&](auto n) ADDEROPS_INLINED {
          const int64_t at = oldest + lag - n * step;
          unrolled<R>([&](auto r) ADDEROPS_INLINED { sums[n * R + r] = bias, values[n * R + r] = V{}; });
          if (!kForward && real(at))
            unrolled<R>([&](auto r) ADDEROPS_INLINED { values[n * R + r] = held.get(at, r); });
          if (!kWeightGrad && R == 1 && __builtin_expect(block.adds, false) && real(at))
            sums[n * R] = out.get(at, 0);
        });
        unrolled<kLines>([&](auto phase) ADDEROPS_INLINED {
          if (__builtin_expect(uint64_t(line) < uint64_t(job.source_span), true)) {
            V inputs[Across::kSources];
            unrolled<Across::kSources>([&](auto i) ADDEROPS_INLINED { inputs[i] = source.get(line, i); });
            unrolled<kQueue * kTaps * R>([&](auto each) ADDEROPS_INLINED {
              constexpr int age = each / R % kQueue, j = each / R / kQueue, at = age * R + each % R;
              constexpr int i = tap_along<K, Stride, Up>(decltype(phase)::value, age),
                            from = Across::source_of(each % R, j);
              if constexpr (i < K && from >= 0)
                filter.template add<i, j>(sums[at], inputs[from], values[at], each % 2);
            });
          } else
            unrolled<kQueue * R>([&](auto each) ADDEROPS_INLINED {
              constexpr int i = tap_along<K, Stride, Up>(decltype(phase)::value, each / R);
              if constexpr (i < K)
                filter.template add_padding<i>(job, sums[each], values[each]);
            });
          line += job.source_step;
        });
        unrolled<kAdmitted>([&](auto n) ADDEROPS_INLINED {
          if (!kWeightGrad && real(oldest))
            unrolled<R>([&](auto r) ADDEROPS_INLINED { out.put(oldest, r, sums[(kQueue - 1 - n) * R + r]); });
          oldest += step;
        });
        unrolled<(kQueue - kAdmitted) * R>([&](auto i) ADDEROPS_INLINED {
          constexpr int to = kQueue * R - 1 - i, from = to - kAdmitted * R;
          sums[to] = sums[from], values[to] = values[from];
        });
      } while (oldest < span);
    }
  ahead.save(job);
  filter.save(job);
}

template <class Term, class Across, int K, int Stride, bool Up = false> void walk(Job &job) {
  for (const Block &block : job.blocks)
    walk_block<Term, Across, K, Stride, Up>(job, block);
}

// A fused layer's epilogue, over the targets that a walk has just left in the first-level cache.
template <class Target> void finish(const Job &job, const Block &block, const V *affine, int64_t activation) {
  with_activation<float>(activation, [&](auto activate) {
    const V scale = affine[0], shift = affine[1];
    const bool adds = job.held;
    const int64_t step = job.target_step;
    for (const Leg &leg : job.legs)
      for (const Strip &strip : job.strips) {
        const int64_t start = block.target + leg.start, span = leg.span;
        Target out(job.out + start, strip, block), residual(adds ? job.held + start : nullptr, strip, block);
        for (int64_t at = 0; at < span; at += step)
          unrolled<Target::kCount>([&](auto r) ADDEROPS_INLINED {
            const V y = out.get(at, r) * scale + shift;
            out.put(at, r, activate(adds ? y + residual.get(at, r) : y));
          });
      }
  });
}

} // namespace adderops::narrow::sliding
