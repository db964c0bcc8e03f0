// The register tiles of product.cpp: a few pixels by the vectors of one panel.
#pragma once

#include <span>

#include "cpu/ghost/matmul.h"

namespace adderops::plan {

using ghost::kPanelVectors;

// The sums, a row of the panel, one broadcast and one temporary fill the registers. Short tiles take the
// rest.
inline constexpr int kTilePixels = kRegisters == 32 ? 8 : 6, kShortTilePixels = 4;

template <class T> using PanelSums = Vec<T>[kPanelVectors];

template <class T> struct Pixel {
  const T *window; // where it starts in the input
  int32_t slot;    // of its sums
  T initial;
};

// Adjacent values of a window, from `begin` to `end` after its start, against the panel's rows from `row` on.
struct Run : Range {
  int64_t row;
};

// Weights that are fetched towards L2 while the tiles run.
struct Ahead {
  uintptr_t next;
  int64_t lines; // for each tile
};

// Some pixels against some runs of their windows.
template <class T> struct TileJob {
  std::span<const Pixel<T>> pixels; // followed by spare ones, as far as a tile reads
  std::span<const Run> runs;
  int64_t first_channel; // of the group
  const T *panel;
  const Vec<T> *initial; // with each pixel's own, what the sums start from; or null to add to them
  PanelSums<T> *sums;
  Ahead &ahead;
};

template <class Term, int P, int V, class T>
ADDEROPS_INLINE void add_tile(const TileJob<T> &job, const Pixel<T> *pixels) {
  // A lone pixel only waits for its weights, which arrive in time if asked for this many bytes early.
  constexpr int kStreamDistance = 2048;
  const Term term{};
  Vec<T> sums[P][V];
  const T *x[P];
  ADDEROPS_UNROLL
  for (int p = 0; p < P; ++p) {
    x[p] = opaque(pixels[p].window + job.first_channel);
    ADDEROPS_UNROLL
    for (int v = 0; v < V; ++v)
      sums[p][v] = Vec<T>{};
  }
  const Run *run = job.runs.data(), *const last = run + job.runs.size();
  do {
    const T *weights = job.panel + run->row * V * kLanes<T>;
    const int64_t end = run->end;
    int64_t k = run->begin;
    do {
      Vec<T> w[V];
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v) {
        w[v] = opaque(load(weights + v * kLanes<T>));
        if (P == 1 && v * kVectorBytes % ghost::kLine == 0)
          __builtin_prefetch(
              reinterpret_cast<const void *>(uintptr_t(weights) + v * kVectorBytes + kStreamDistance));
      }
      ADDEROPS_UNROLL
      for (int p = 0; p < P; ++p) {
        const Vec<T> value = splat(x[p][k]);
        ADDEROPS_UNROLL
        for (int v = 0; v < V; ++v)
          sums[p][v] = term(sums[p][v], value, w[v]);
      }
      weights += V * kLanes<T>;
    } while (++k != end);
  } while (++run != last);
  const Vec<T> *const initial = job.initial;
  PanelSums<T> *const all = job.sums;
  ADDEROPS_UNROLL
  for (int p = 0; p < P; ++p) {
    Vec<T> *const to = all[pixels[p].slot];
    const Vec<T> own = splat(pixels[p].initial);
    ADDEROPS_UNROLL
    for (int v = 0; v < V; ++v)
      to[v] = sums[p][v] + (initial ? initial[v] + own : to[v]);
  }
}

template <class Term, int V, class T> __attribute__((noinline)) void add_tiles(const TileJob<T> &job) {
  // With sixteen registers, a term's constant takes the place of a pixel.
  constexpr int kPixels = kTilePixels - (kRegisters == 16 && V > 1 ? Term::kConstants : 0);
  const Pixel<T> *pixels = job.pixels.data();
  for (int64_t left = job.pixels.size(), taken; left > 0; left -= taken, pixels += taken) {
    for (int64_t line = 0; line < job.ahead.lines; ++line)
      __builtin_prefetch(reinterpret_cast<const void *>(job.ahead.next + line * ghost::kLine), 0, 2);
    job.ahead.next += job.ahead.lines * ghost::kLine;
    if (left == 1)
      add_tile<Term, 1, V>(job, pixels), taken = 1;
    else if (ceil_div(left, kShortTilePixels) == ceil_div(left, kPixels))
      add_tile<Term, kShortTilePixels, V>(job, pixels), taken = kShortTilePixels;
    else
      add_tile<Term, kPixels, V>(job, pixels), taken = kPixels;
  }
}

// For a panel of that many vectors.
template <class Term, class T, int V = kPanelVectors> void add_terms(const TileJob<T> &job, int64_t vectors) {
  if constexpr (V > 1)
    if (vectors < V)
      return add_terms<Term, T, V - 1>(job, vectors);
  add_tiles<Term, V>(job);
}

} // namespace adderops::plan
