// How one axis of a source is packed so that every tap reads it with unit stride.
#pragma once

#include "stencil.h"

namespace adderops {

// Cell q of a plane holds the source pixel that target q reads at the plane's `offset`. Taps whose offsets
// differ by a multiple of the source step can share a plane, each reading it at its own shift. That saves
// copies, but lengthens every line by a halo whose cells the kernels compute and throw away.
struct Planes {
  struct Plane {
    int64_t offset, halo;
  };
  struct Tap {
    int64_t plane, shift, weight;
  };
  const Axis *axis;
  std::vector<Plane> planes;
  std::vector<Tap> taps;
  int64_t halo = 0;

  Planes(const Axis &of, bool share) : axis(&of) {
    planes.reserve(of.taps.size()), taps.reserve(of.taps.size());
    for (const Axis::Tap &tap : of.taps) {
      const auto fits = [&](const Plane &p) { return (tap.offset - p.offset) % of.source_step == 0; };
      auto plane = share ? std::ranges::find_if(planes, fits) : planes.end();
      if (plane == planes.end())
        plane = planes.insert(plane, {tap.offset, 0});
      plane->halo = (tap.offset - plane->offset) / of.source_step;
      halo = std::max(halo, plane->halo);
      taps.push_back({plane - planes.begin(), plane->halo, tap.weight});
    }
  }

  // The cells of a plane that hold pixels rather than padding.
  Range filled(const Plane &plane, Range targets) const {
    return axis->inside(plane.offset, targets.begin, targets.size() + plane.halo);
  }

  // The distance between lines. Padding at the end of one doubles as padding at the start of the next.
  int64_t pitch(Range targets) const {
    int64_t pitch = targets.size();
    for (const Plane &plane : planes)
      if (plane.halo > 0)
        if (const Range cells = filled(plane, targets); cells.size() > 0)
          pitch = std::max({pitch, cells.end, targets.size() + plane.halo - cells.begin});
    return pitch;
  }
};

} // namespace adderops
