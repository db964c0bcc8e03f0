// The parts of the weight gradient: its forms, and the ways of adding some pixels to it.
#pragma once

#include <vector>

#include "chunk.h"
#include "terms.h"
#include "window_walk.h"

namespace adderops {

// Stands in for a slope in the expanded form, whose tiles keep no weights and so have room for more sums.
struct Expanded {};
template <class Slope> constexpr bool kIsExpanded = std::is_same_v<Slope, Expanded>;

enum class Form { kExpanded, kFull, kSign };

template <class T, class Body> void with_form(Form form, const Body &body) {
  form == Form::kExpanded ? body(Expanded{}) : with_slope<Identity, T>(form == Form::kSign, body);
}

template <class Slope, class V> ADDEROPS_INLINE V add_term(const Slope &slope, V sum, V g, V x, V w) {
  if constexpr (kIsExpanded<Slope>)
    return sum + g * x;
  else
    return sum + g * slope(x - w);
}

// Rough cycles for one vector of terms with pixels and with window elements in the lanes, for summing a
// vector's lanes into the gradient, and for packing a channels-last one. Vectors shorter than a cache line
// favour pixels.
struct Cycles {
  double by_pixels, by_windows, sum, pack;
};
inline constexpr Cycles kCycles = kVectorBytes == 64 ? Cycles{0.65, 0.6, 2.7, 9} : Cycles{0.56, 0.75, 1.4, 6};

// Some filters of one group, and where their gradient goes.
template <class T> struct Rows {
  Form form;
  int64_t count, stride;
  const T *weight;
  const T *g_sums; // of each row, for the expanded form
  T *out;          // laid out as `weight` is
  bool overwrite;
};

// With pixels in the lanes.
template <class T> void add_by_pixels(const Chunk<T> &chunk, const Rows<T> &rows);

// One vector of a window, whose elements are neighbours in the weight too.
struct Run {
  int64_t source, weight, lanes;
};

// Appends `count` elements to the runs, filling the last one if they follow it.
template <class T> void append(std::vector<Run> &runs, int64_t source, int64_t weight, int64_t count) {
  while (count > 0) {
    const Run *last = runs.empty() ? nullptr : &runs.back();
    if (!last || last->lanes == kLanes<T> || last->source + last->lanes != source ||
        last->weight + last->lanes != weight)
      runs.push_back({source, weight, 0});
    const int64_t taken = std::min(count, kLanes<T> - runs.back().lanes);
    runs.back().lanes += taken, source += taken, weight += taken, count -= taken;
  }
}

template <class T> struct Windows {
  std::span<const Run> runs;
  std::span<const Pixel> pixels;
  const T *x, *g;   // a whole vector of x can be loaded at every run
  int64_t g_stride; // between rows
};

// With window elements in the lanes.
template <class T>
void add_by_windows(const Windows<T> &windows, const Rows<T> &rows, Lookahead &ahead, Scratch &scratch);

// The two sources of operands. The first returns false, having done nothing, if the second would be faster.
template <class T> bool try_in_place(const Call<T> &call, const Stencil &stencil, Form form);
template <class T> void from_packed_tiles(const Call<T> &call, const Stencil &stencil, Form form);

} // namespace adderops
