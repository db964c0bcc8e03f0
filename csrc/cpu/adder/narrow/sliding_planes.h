// Walks along a whole contiguous plane, for layers that keep its size. A vector is 16 consecutive pixels,
// whatever rows they lie in, so small maps leave hardly any lane idle. Each row of taps is one stream of
// loads, and lanes of neighbouring vectors stand in for the pixels to the left and right.
#pragma once

#include "sliding_walks.h"

#ifdef __AVX512F__
namespace adderops::narrow::sliding {

// One block's streams. `at` is a vector's offset in its plane, in bytes.
template <Direction Which, int K> class Streams {
public:
  ADDEROPS_INLINE Streams(const Job &job, const Block &block) {
    const auto pointer = [](uintptr_t address)
                             ADDEROPS_INLINED { return opaque(reinterpret_cast<char *>(address)); };
    const int64_t source = block.source * sizeof(float), target = block.target * sizeof(float);
    unrolled<K>([&](auto i) ADDEROPS_INLINED {
      rows_[i] = pointer(uintptr_t(job.source) + source + (i - K / 2) * job.source_step);
    });
    held_ = pointer(uintptr_t(job.held) + target), out_ = pointer(uintptr_t(job.out) + target);
    const Block &first = job.blocks.front();
    unrolled<3>([&](auto i) ADDEROPS_INLINED {
      ahead_[i] = pointer(
          job.ahead[i] + (i ? target - first.target * sizeof(float) : source - first.source * sizeof(float)));
    });
  }

  ADDEROPS_INLINE const float *held(int64_t at) const { return reinterpret_cast<float *>(held_ + at); }
  ADDEROPS_INLINE float *out(int64_t at) const { return reinterpret_cast<float *>(out_ + at); }

  // The sources straight above and below a vector of targets. Also fetches the same place of the next unit.
  ADDEROPS_INLINE void read(const PlaneLanes &lanes, int64_t at, V (&values)[K]) const {
    unrolled<3>([&](auto i) ADDEROPS_INLINED {
      if (i != (Which == Direction::kForward ? 1 : Which == Direction::kWeightGrad ? 2 : 3))
        __builtin_prefetch(ahead_[i] + at, 0, 2);
    });
    const auto row = [&](int i) ADDEROPS_INLINED { return reinterpret_cast<float *>(rows_[i] + at); };
    // A masked load takes an arithmetic port too.
    if (__builtin_expect(lanes.inside, true))
      unrolled<K>([&](auto i) ADDEROPS_INLINED { values[i] = load(row(i)); });
    else
      unrolled<K>([&](auto i) ADDEROPS_INLINED { values[i] = LaneMask(lanes.rows[i]).load(row(i)); });
  }

private:
  char *rows_[K], *held_, *out_, *ahead_[3];
};

// Moves the sources to their targets' lanes, once for every tap.
template <class Term, int K> void walk_planes(Job &job) {
  constexpr int kCentre = K / 2;
  constexpr Direction kDirection = Term::kDirection;
  Bits<V> picks[K];
  unrolled<K>([&](auto j) ADDEROPS_INLINED {
    picks[j] = lane_numbers() + ((j < kCentre ? L : 0) + (j - kCentre) * job.column_dilation);
  });
  for (const Block &block : job.blocks) {
    Filter<Term, K, K> filter(block);
    Streams<kDirection, K> streams(job, block);
    const V initial = filter.initial();
    const bool adds = kDirection != Direction::kWeightGrad && block.adds;
    const PlaneLanes *lanes = job.plane.data(), *const last = &job.plane.back();
    V before[K], here[K], after[K];
    unrolled<K>([&](auto i) ADDEROPS_INLINED { before[i] = V{}; });
    streams.read(*lanes, 0, here);
    for (int64_t at = 0; lanes < last; ++lanes, at += kVectorBytes) {
      asm("" : "+r"(at)); // or the optimiser would advance every stream's pointer
      streams.read(lanes[1], at + kVectorBytes, after);
      const LaneMask own(lanes->rows[kCentre]);
      const V value = kDirection == Direction::kForward ? V{} : own.load(streams.held(at));
      V total = __builtin_expect(adds, false) ? own.load(streams.out(at)) : initial;
      unrolled<K>([&](auto column) ADDEROPS_INLINED {
        constexpr int j = column;
        V sum = -V{}; // of its own, since long chains fill the scheduler
        unrolled<K>([&](auto i) ADDEROPS_INLINED {
          V source = here[i];
          if constexpr (j != kCentre)
            source = _mm512_maskz_permutex2var_ps(lanes->columns[j], j < kCentre ? before[i] : here[i],
                                                  __m512i(picks[j]), j < kCentre ? here[i] : after[i]);
          filter.template add<j, i>(j == 0 ? total : sum, source, value, (i + j) % 2);
        });
        total += sum;
      });
      if constexpr (kDirection != Direction::kWeightGrad)
        own.store(streams.out(at), total);
      unrolled<K>([&](auto i) ADDEROPS_INLINED { before[i] = here[i], here[i] = after[i]; });
    }
    filter.save(job);
  }
}

// The forward pass without dilation sums each column of taps where its sources lie, and moves only the sums.
template <int K> void walk_planes_forward(Job &job) {
  constexpr int kCentre = K / 2;
  for (const Block &block : job.blocks) {
    Filter<ForwardTerm<float, InMemory::kWeight>, K, K> filter(block);
    Streams<Direction::kForward, K> streams(job, block);
    const V bias = filter.initial();
    const bool adds = block.adds;
    const PlaneLanes *lanes = job.plane.data(), *const last = &job.plane.back() - 1;
    V padded[K], before[K], here[K], total;
    unrolled<K>([&](auto j) ADDEROPS_INLINED { padded[j] = filter.padding_of(j), here[j] = V{}; });

    const auto sum_columns = [&](const PlaneLanes &of, int64_t at) ADDEROPS_INLINED {
      V sources[K];
      streams.read(of, at, sources);
      filter.reload();
      unrolled<K>([&](auto j) ADDEROPS_INLINED {
        before[j] = here[j], here[j] = filter.template distance<j>(sources);
      });
    };
    const auto subtract = [&](const PlaneLanes &of, auto column) ADDEROPS_INLINED {
      constexpr int j = column;
      total -= V(_mm512_mask_alignr_epi32(__m512i(padded[j]), of.columns[j], __m512i(here[j]),
                                          __m512i(before[j]), (j - kCentre + L) % L));
    };
    // A vector takes its left columns with its own sums, and its right ones with those of the next vector.
    const auto begin = [&](const PlaneLanes &of, int64_t at) ADDEROPS_INLINED {
      total = (__builtin_expect(adds, false) ? LaneMask(of.rows[kCentre]).load(streams.out(at)) : bias) -
              here[kCentre];
      unrolled<kCentre>([&](auto j) ADDEROPS_INLINED { subtract(of, j); });
    };
    const auto complete = [&](const PlaneLanes &of) ADDEROPS_INLINED {
      unrolled<kCentre>([&](auto j) ADDEROPS_INLINED { subtract(of, Int<K - 1 - j>{}); });
      return total;
    };

    int64_t at = 0;
    sum_columns(*lanes, 0), begin(*lanes, 0);
    for (; lanes < last; ++lanes, at += kVectorBytes) {
      asm("" : "+r"(at));
      sum_columns(lanes[1], at + kVectorBytes);
      store(streams.out(at), complete(*lanes));
      begin(lanes[1], at + kVectorBytes);
    }
    unrolled<K>([&](auto j) ADDEROPS_INLINED { before[j] = here[j]; });
    LaneMask(lanes->rows[kCentre]).store(streams.out(at), complete(*lanes));
  }
}

} // namespace adderops::narrow::sliding
#endif
