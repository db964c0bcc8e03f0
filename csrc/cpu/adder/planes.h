// How one axis of a source is packed so that every tap reads it with unit stride.
#pragma once

#include <numeric>

#include "stencil.h"

namespace adderops {

// Cell q of a plane holds the source pixel that target q reads at the plane's `offset`. Taps whose offsets
// differ by a multiple of the source step can share a plane, each reading it at its own shift. That saves
// copies, but lengthens every line by a halo whose cells the kernels compute and throw away.
struct Planes {
  struct Plane {
    int64_t offset, halo;
  };
  struct Place {
    int64_t plane, shift;
  };
  const Axis &axis;
  const bool shared;
  std::vector<Plane> planes; // by ascending offset
  int64_t taps = 0, halo = 0;

  Planes(const Axis &of, bool share) : axis(of), shared(share) {
    std::vector<int64_t> offsets;
    for (const Axis::Phase &phase : axis.phases)
      for (const Axis::Tap &tap : phase.taps)
        offsets.push_back(tap.offset);
    std::ranges::sort(offsets);
    taps = offsets.size();
    if (shared && taps > 1 && axis.source_step > 1) {
      first_ = offsets[0], spacing_ = offsets[1] - offsets[0];
      period_ = axis.source_step / std::gcd(axis.source_step, spacing_);
    }
    for (const int64_t offset : offsets) {
      const Place place = find(offset);
      if (place.plane == std::ssize(planes))
        planes.push_back({offset, 0});
      planes[place.plane].halo = place.shift;
      halo = std::max(halo, place.shift);
    }
  }

  Place find(int64_t offset) const {
    if (!shared)
      return {std::ranges::lower_bound(planes, offset, {}, &Plane::offset) - planes.begin(), 0};
    const int64_t plane = period_ == 1 ? 0 : (offset - first_) / spacing_ % period_;
    return {plane, plane == std::ssize(planes) ? 0 : (offset - planes[plane].offset) / axis.source_step};
  }

  // The cells of a plane that hold pixels rather than padding.
  Range filled(const Plane &plane, Range targets) const {
    return axis.inside(plane.offset, targets.begin, targets.size() + plane.halo);
  }

  // The distance between lines. Padding at the end of one doubles as padding at the start of the next.
  int64_t pitch(Range targets) const {
    int64_t pitch = targets.size();
    for (const Plane &plane : planes)
      if (plane.halo > 0) {
        const Range cells = filled(plane, targets);
        if (cells.size() > 0)
          pitch = std::max({pitch, cells.end, targets.size() + plane.halo - cells.begin});
      }
    return pitch;
  }

private:
  // An axis with a source step has evenly spaced taps, which take the shared planes in turn.
  int64_t first_ = 0, spacing_ = 1, period_ = 1;
};

} // namespace adderops
