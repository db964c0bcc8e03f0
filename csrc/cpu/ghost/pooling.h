// Pooling and gating, for squeeze-and-excite and attention.
#pragma once

#include "cpu/ghost/maps.h"

namespace adderops::ghost {

// One axis of resizing by nearest neighbours, rounded as torch rounds it.
class Nearest {
public:
  Nearest(int64_t small, int64_t large) : small_(small), large_(large), scale_(float(small) / large) {}

  ADDEROPS_INLINE int64_t source(int64_t i) const { return std::min(int64_t(i * scale_), small_ - 1); }
  Range sources(Range some) const { return {source(some.begin), source(some.end - 1) + 1}; }
  Range copies(Range some) const { return {first_copy(some.begin), first_copy(some.end)}; }

private:
  int64_t first_copy(int64_t index) const {
    Range left{0, large_};
    while (left.size()) {
      const int64_t middle = left.begin + left.size() / 2;
      left = source(middle) < index ? Range{middle + 1, left.end} : Range{left.begin, middle};
    }
    return left.begin;
  }

  int64_t small_, large_;
  float scale_;
};

template <class T> struct SizedMaps : Maps<T> {
  int64_t height, width;
};

template <class T> struct Pooling {
  int64_t batch, channels;
  SizedMaps<T> source, other, target;
  const adderops_runtime &runtime;

  void mean() const;
  // The source times the other maps, which go through an adderops_gate or the identity, and are resized by
  // nearest neighbours.
  void gate(int64_t function) const;
  // The gradient of those gates: the products of the source and the other maps, summed over each gate's
  // pixels.
  void dot() const;
};

} // namespace adderops::ghost
