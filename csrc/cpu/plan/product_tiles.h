// The register tiles of product.cpp: a few pixels by the vectors of one panel.
#pragma once

#include <span>

#include "cpu/ghost/matmul.h"

namespace adderops::plan {

using ghost::kPanelVectors;

// The sums, a row of the panel, one broadcast and one temporary fill the registers. A short tile ends a
// strip.
inline constexpr int kTilePixels = kRegisters == 32 ? 8 : 6, kShortTilePixels = 4;

// Adjacent values of a window, from `begin` to `end` after its start.
using Run = Range;

// One strip of pixels against one chunk of a panel.
template <class T> struct TileJob {
  const T *const *windows; // where each pixel's starts. The last repeats as far as a tile reads
  int64_t pixels;
  std::span<const Run> runs;
  int64_t first_channel; // of the group
  const T *weights;
  const T *initial; // each pixel's sum before the first chunk, and null for later ones
  Vec<T> (*sums)[kPanelVectors];
  int64_t ahead; // cache lines after this chunk's weights, which each tile fetches
  const char *next;
};

template <class Term, int P, int V, class T>
ADDEROPS_INLINE void add_tile(const TileJob<T> &job, int64_t first) {
  const Term term{};
  Vec<T> sums[P][V];
  const T *x[P], *weights = job.weights;
  ADDEROPS_UNROLL
  for (int p = 0; p < P; ++p) {
    x[p] = opaque(job.windows[first + p] + job.first_channel);
    ADDEROPS_UNROLL
    for (int v = 0; v < V; ++v)
      sums[p][v] = Vec<T>{};
  }
  const Run *run = job.runs.data(), *const last = run + job.runs.size();
  do {
    int64_t k = run->begin;
    const int64_t end = run->end;
    do {
      Vec<T> w[V];
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        w[v] = opaque(load(weights + v * kLanes<T>));
      ADDEROPS_UNROLL
      for (int p = 0; p < P; ++p) {
        const Vec<T> value = splat(x[p][k]);
        ADDEROPS_UNROLL
        for (int v = 0; v < V; ++v)
          sums[p][v] = opaque(term(sums[p][v], value, w[v]));
      }
      weights += V * kLanes<T>;
    } while (++k != end);
  } while (++run != last);
  const T *const initial = job.initial;
  Vec<T>(*const to)[kPanelVectors] = job.sums + first;
  ADDEROPS_UNROLL
  for (int p = 0; p < P; ++p) {
    ADDEROPS_UNROLL
    for (int v = 0; v < V; ++v)
      to[p][v] = sums[p][v] + (initial ? splat(initial[first + p]) : to[p][v]);
  }
}

template <class Term, int V, class T> __attribute__((noinline)) void add_tiles(const TileJob<T> &job) {
  // With sixteen registers, a term's constant takes the place of a pixel.
  constexpr int kPixels = kTilePixels - (kRegisters == 16 && V > 1 ? Term::kConstants : 0);
  const char *next = job.next;
  for (int64_t first = 0; first < job.pixels;) {
    for (int64_t line = 0; line < job.ahead; ++line, next += ghost::kLine)
      __builtin_prefetch(next, 0, 2);
    const int64_t left = job.pixels - first;
    if (ceil_div(left, kShortTilePixels) == ceil_div(left, kPixels))
      add_tile<Term, kShortTilePixels, V>(job, first), first += kShortTilePixels;
    else
      add_tile<Term, kPixels, V>(job, first), first += kPixels;
  }
}

// For a panel of that many vectors.
template <class Term, class T, int V = kPanelVectors> void add_chunk(const TileJob<T> &job, int64_t vectors) {
  if constexpr (V > 1)
    if (vectors < V)
      return add_chunk<Term, T, V - 1>(job, vectors);
  add_tiles<Term, V>(job);
}

} // namespace adderops::plan
