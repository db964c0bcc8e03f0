// Pooling and gating, for squeeze-and-excite and attention.
#pragma once

#include "cpu/ghost/maps.h"

namespace adderops::ghost {

template <class T> struct SizedMaps : Maps<T> {
  int64_t height, width;
};

template <class T> struct Pooling {
  int64_t batch, channels;
  SizedMaps<T> source, other, target;
  const adderops_runtime &runtime;

  void mean() const;
  // Means of 2x2 pixels.
  void halve() const;
  // The source times the other maps, which go through an activation's gate, unless it is the identity, and
  // are resized by nearest neighbours.
  void gate(int64_t activation) const;
  // The gradient of those gates: the products of the source and the other maps, summed over each gate's
  // pixels.
  void dot() const;
};

} // namespace adderops::ghost
