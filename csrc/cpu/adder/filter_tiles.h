// The register tiles of filter_lanes.cpp: a few pixels by a few vectors of target channels.
#pragma once

#include <span>

#include "epilogue.h"
#include "lookahead.h"
#include "terms.h"

#ifdef __AVX512F__
namespace adderops::filter_tiles {

inline constexpr int L = kLanes<float>;

struct Pixel {
  int32_t source, target; // offsets, the former of the tap at offset 0
  float window_sum;
};

struct Read { // some neighbouring source values, against neighbouring rows of packed weights
  int64_t source, row, count;
};

struct Job { // one region against one chunk
  std::span<const Pixel> pixels;
  std::span<const Read> reads;
  const float *source, *weights, *held;
  float *out;
  int64_t channels;
  bool first, last;                // chunk
  const float *constant;           // forward: what the weights alone add
  const Epilogue<float> *epilogue; // forward
  Lookahead &ahead;
};

// A short last tile repeats its last pixel.
template <class Term, int P, int V>
__attribute__((noinline)) void register_tile(const Job &job, int64_t first) {
  const Term term;
  const int64_t count = std::min<int64_t>(P, job.pixels.size() - first);
  const Pixel *pixels = job.pixels.data() + first;
  const auto lanes = [&](int v) { return std::clamp<int64_t>(job.channels - v * L, 0, L); };
  Vec<float> sums[P][V] = {}, x[P][V] = {};
  const float *from[P];
  int64_t at = job.reads.empty() ? 0 : job.reads.front().source;
  ADDEROPS_UNROLL
  for (int p = 0; p < P; ++p) {
    const Pixel &pixel = pixels[std::min<int64_t>(p, count - 1)];
    from[p] = opaque(job.source + (job.reads.empty() ? 0 : pixel.source + at));
    ADDEROPS_UNROLL
    for (int v = 0; v < V; ++v)
      if constexpr (!Term::kForward)
        x[p][v] = load_first(job.held + pixel.target + v * L, lanes(v));
  }
  job.ahead.advance(count);
  for (const Read &read : job.reads) {
    const float *weights = job.weights + read.row * V * L;
    int64_t i = read.source - at;
    const int64_t end = i + read.count;
    do {
      Vec<float> w[V];
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        w[v] = opaque(load(weights + v * L));
      ADDEROPS_UNROLL
      for (int p = 0; p < P; ++p) {
        const Vec<float> value = splat(from[p][i]);
        ADDEROPS_UNROLL
        for (int v = 0; v < V; ++v)
          sums[p][v] = term(p * V + v, sums[p][v], value, w[v], x[p][v]);
      }
      weights += V * L;
    } while (++i != end);
  }
  const auto put = [&](auto finish) {
    ADDEROPS_UNROLL
    for (int v = 0; v < V; ++v) {
      const int64_t used = lanes(v);
      const auto finish_vector = finish(v, used);
      const Vec<float> constant = Term::kForward ? load(job.constant + v * L) : Vec<float>{};
      ADDEROPS_UNROLL
      for (int p = 0; p < P; ++p)
        if (p < count) {
          const int64_t offset = pixels[p].target + v * L;
          const Vec<float> before =
              job.first ? splat(-pixels[p].window_sum) : load_first(job.out + offset, used);
          store_first(
              job.out + offset,
              finish_vector(before + (Term::kForward ? 2 * sums[p][v] + constant : sums[p][v]), offset),
              used);
        }
    }
  };
  if (Term::kForward && job.last && job.epilogue)
    job.epilogue->with_finish([&](auto finish) __attribute__((always_inline)) {
      put([&](int v, int64_t used) {
        const Vec<float> scale = load_first(job.epilogue->scale + v * L, used),
                         shift = load_first(job.epilogue->shift + v * L, used);
        return [=](Vec<float> y, int64_t offset) { return finish(y, scale, shift, offset, used); };
      });
    });
  else
    put([](int, int64_t) { return [](Vec<float> y, int64_t) { return y; }; });
}

template <class Term, int V> void run_job(const Job &job) {
  if constexpr (V > 1)
    if (job.channels <= (V - 1) * L)
      return run_job<Term, V - 1>(job);
  constexpr int P =
      V <= (Term::kForward ? 3 : 1) ? 8 : 6; // bound by general registers, and else by vector ones
  for (int64_t first = 0; first < std::ssize(job.pixels); first += P)
    std::ssize(job.pixels) - first > P / 2 ? register_tile<Term, P, V>(job, first)
                                           : register_tile<Term, P / 2, V>(job, first);
}

} // namespace adderops::filter_tiles
#endif
