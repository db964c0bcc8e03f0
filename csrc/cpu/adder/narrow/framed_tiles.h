// The register tiles of channel lanes. Every term loads its source vector from a frame, at a pixel's offset
// plus a step's, so one tile serves every kernel size, stride and dilation.
#pragma once

#include <span>

#include "cpu/adder/blocks.h"
#include "cpu/adder/lookahead.h"
#include "direct_terms.h"
#include "slab_tasks.h"

namespace adderops::narrow::framed {

struct Pixel {
  int32_t source, target; // offsets
};

template <class T> struct Job { // one phase of it
  std::span<const Pixel> pixels;
  std::span<const int32_t> steps; // offsets of the source, for one turn
  int64_t turns;
  int64_t line_taps,
      columns; // for `run_tile`: the steps in a row of the filter or 0, and the pixels in a row
  int64_t lanes;
  const T *source, *weights; // a vector of weights for each turn and step
  const T *held;             // by target: the residual or null, x, or the output's gradient
  T *out;                    // by target, or laid out as the weights
  const Bits<Vec<T>> *rotations;
  const Vec<T> *affine; // forward: bias, scale and shift
  const Epilogue<T> *epilogue;
  Lookahead *ahead; // or null
};

// A pixel takes a general register. A list of pixels can be read this far past its end.
inline constexpr int kMaxPixels = 10;

// `Long` sums start afresh after `kMaxAdditions` terms.
template <class Term, int P, bool Long, class T>
ADDEROPS_INLINE void target_tile(const Job<T> &job, const Pixel *pixels) {
  constexpr bool kForward = Term::kDirection == Direction::kForward;
  const Term term;
  const int64_t lanes = job.lanes;
  Vec<T> sums[P], x[P], earlier[P] = {};
  const T *from[P], *weights = job.weights;
  ADDEROPS_UNROLL
  for (int p = 0; p < P; ++p) {
    from[p] = opaque(job.source + pixels[p].source);
    sums[p] = kForward ? job.affine[0] : Vec<T>{};
    x[p] = kForward ? Vec<T>{} : load_first(job.held + pixels[p].target, lanes);
  }
  for (int64_t turn = 0, added = 0; turn < job.turns; ++turn) {
    for (const int64_t step : job.steps) {
      const Vec<T> w = opaque(load(weights));
      weights += kLanes<T>;
      ADDEROPS_UNROLL
      for (int p = 0; p < P; ++p)
        sums[p] = term(sums[p], load(from[p] + step), w, x[p], p % 2);
      if (Long && ++added % kMaxAdditions == 0)
        unrolled<P>([&](auto p) ADDEROPS_INLINED { earlier[p] += sums[p], sums[p] = Vec<T>{}; });
    }
    if (job.turns == 1)
      break;
    ADDEROPS_UNROLL
    for (int p = 0; p < P; ++p) {
      sums[p] = permute(sums[p], job.rotations[1]);
      if constexpr (!kForward)
        x[p] = permute(x[p], job.rotations[1]);
      if constexpr (Long)
        earlier[p] = permute(earlier[p], job.rotations[1]);
    }
  }
  if constexpr (Long)
    unrolled<P>([&](auto p) ADDEROPS_INLINED { sums[p] += earlier[p]; });
  if (kForward && job.epilogue)
    job.epilogue->with_finish([&](auto finish) __attribute__((always_inline)) {
      ADDEROPS_UNROLL
      for (int p = 0; p < P; ++p)
        sums[p] = finish(sums[p], job.affine[1], job.affine[2], pixels[p].target, lanes);
    });
  T *const out = job.out;
  ADDEROPS_UNROLL
  for (int p = 0; p < P; ++p)
    store_first(out + pixels[p].target, sums[p], lanes);
}

// The forward pass and the input gradient. `out` may be `held`.
template <class Term, class T, bool Long = false> void sum_targets(const Job<T> &job) {
  // Outputs have the tighter error bound.
  if constexpr (Term::kDirection == Direction::kForward && !Long)
    if (job.turns * std::ssize(job.steps) > kMaxAdditions)
      return sum_targets<Term, T, true>(job);
  // The input gradient also holds x.
  constexpr int P = Term::kDirection == Direction::kForward || kRegisters > 16 ? kMaxPixels : kMaxPixels / 2,
                kShort = P / 2 + 1;
  const Pixel *pixels = job.pixels.data();
  for (int64_t left = job.pixels.size(); left > 0; left -= P, pixels += P) {
    if (job.ahead)
      job.ahead->advance(P);
    left > kShort ? target_tile<Term, P, Long>(job, pixels) : target_tile<Term, kShort, Long>(job, pixels);
  }
}

inline constexpr int kMaxTileSteps = 9;

// The weight gradient of some steps, each of which takes a general register.
template <class Term, int S, class T> void step_tile(const Job<T> &job, int64_t turn, int64_t first) {
  constexpr int L = kLanes<T>;
  constexpr int64_t kPixelsBetweenPrefetches = 32;
  const Term term;
  const int64_t at = (turn * job.steps.size() + first) * L, lanes = job.lanes;
  const T *from[S], *const held = job.held;
  Vec<T> sums[S] = {}, w[S];
  ADDEROPS_UNROLL
  for (int s = 0; s < S; ++s)
    from[s] = opaque(job.source + job.steps[first + s]), w[s] = load(job.weights + at + s * L);
  const Bits<Vec<T>> rotation = job.rotations[turn];
  for (const Pixel *pixel = job.pixels.data(), *const last = pixel + job.pixels.size(); pixel < last;) {
    const Pixel *const end = job.ahead ? pixel + std::min(kPixelsBetweenPrefetches, last - pixel) : last;
    if (job.ahead)
      job.ahead->advance(end - pixel);
    do {
      Vec<T> g = load_first(held + pixel->target, lanes);
      if (turn)
        g = permute(g, rotation);
      ADDEROPS_UNROLL
      for (int s = 0; s < S; ++s)
        sums[s] = term(sums[s], load(from[s] + pixel->source), w[s], g, false);
    } while (++pixel < end);
  }
  ADDEROPS_UNROLL
  for (int s = 0; s < S; ++s)
    store(job.out + at + s * L, load(job.out + at + s * L) + sums[s]);
}

// The maps of most networks are multiples of this wide.
inline constexpr int kRun = 7;

// The weight gradient of two runs of neighbouring pixels. Its terms are short enough for loads to bound
// `step_tile`, and here neighbouring taps share them. A short run reads on past its row, against zeros.
template <class Term, class T>
void run_tile(const Job<T> &job, const Pixel (&firsts)[2], const int64_t (&counts)[2]) {
  constexpr int L = kLanes<T>;
  const Term term;
  Vec<T> g[2 * kRun];
  unrolled<2 * kRun>([&, step = job.pixels[1].target - job.pixels[0].target](auto i) ADDEROPS_INLINED {
    const bool real = i % kRun < counts[i / kRun];
    g[i] = __builtin_expect(real, true)
               ? load_first(job.held + firsts[i / kRun].target + i % kRun * step, job.lanes)
               : Vec<T>{};
  });
  const T *const runs[] = {job.source + firsts[0].source, job.source + firsts[1].source},
                 *weights = job.weights;
  T *sums = job.out;
  const auto add = [&]<int Taps>(Int<Taps>, int64_t step) ADDEROPS_INLINED {
    Vec<T> w[Taps], totals[2 * Taps];
    unrolled<Taps>([&](auto t) ADDEROPS_INLINED {
      w[t] = load(weights + t * L), totals[t] = load(sums + t * L), totals[Taps + t] = -Vec<T>{};
    });
    unrolled<2 * (kRun + Taps - 1)>([&](auto i) ADDEROPS_INLINED {
      constexpr int run = i % 2, column = i / 2;
      const Vec<T> x = opaque(load(runs[run] + step + column * L));
      unrolled<Taps>([&](auto t) ADDEROPS_INLINED {
        if constexpr (column - t >= 0 && column - t < kRun)
          totals[run * Taps + t] = term(totals[run * Taps + t], x, w[t], g[run * kRun + column - t], false);
      });
    });
    unrolled<Taps>([&](auto t) ADDEROPS_INLINED { store(sums + t * L, totals[t] + totals[Taps + t]); });
    weights += Taps * L, sums += Taps * L;
  };
  const int64_t taps = job.line_taps;
  for (int64_t turn = 0; turn < job.turns; ++turn) {
    if (turn)
      unrolled<2 * kRun>([&](auto i) ADDEROPS_INLINED { g[i] = permute(g[i], job.rotations[1]); });
    for (size_t line = 0; line < job.steps.size(); line += taps) {
      int64_t step = job.steps[line], left = taps;
      for (; left > 4 || left == 3; left -= 3, step += 3 * L)
        add(Int<3>{}, step);
      for (; left > 0; left -= 2, step += 2 * L)
        add(Int<2>{}, step);
    }
  }
}

template <class Term, class T> void sum_runs(const Job<T> &job) {
  for (int64_t next = 0, column = 0, end = job.pixels.size(); next < end;) {
    Pixel firsts[2];
    int64_t counts[2];
    for (int run : {0, 1}) {
      counts[run] = next < end ? std::min<int64_t>(kRun, job.columns - column) : 0;
      firsts[run] = next < end ? job.pixels[next] : firsts[0];
      next += counts[run], column = column + kRun < job.columns ? column + kRun : 0;
    }
    if (job.ahead)
      job.ahead->advance(2 * kRun * job.turns * ceil_div(job.steps.size(), kMaxTileSteps));
    run_tile<Term>(job, firsts, counts);
  }
}

template <class Term, class T> void sum_steps(const Job<T> &job) {
  const int64_t steps = job.steps.size();
  for (int64_t turn = 0; turn < job.turns; ++turn)
    for (int64_t first = 0; first < steps;) {
      const int64_t left = steps - first;
      const auto tile = [&]<int S>(Int<S>) { return step_tile<Term, S>(job, turn, first), S; };
      // Eight sums just cover the multiply-add's latency, and few counts end in a much shorter tile.
      first += left % 8 && left >= 9 ? tile(Int<9>{})
               : left >= 8           ? tile(Int<8>{})
               : left >= 7           ? tile(Int<7>{})
               : left >= 4           ? tile(Int<4>{})
               : left >= 3           ? tile(Int<3>{})
                                     : tile(Int<1>{});
    }
}

template <class Term, class T> void sum_weights(const Job<T> &job) {
  if constexpr (kRegisters >= 32 && std::is_same_v<T, float>)
    if (job.line_taps)
      return sum_runs<Term>(job);
  Job<T> piece = job;
  for (int64_t first = 0, size = job.pixels.size(); first < size; first += kMaxAdditions) {
    piece.pixels = job.pixels.subspan(first, std::min(kMaxAdditions, size - first));
    sum_steps<Term>(piece);
  }
}

} // namespace adderops::narrow::framed
