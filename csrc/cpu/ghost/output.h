// Writing the Ghost operator's output, with the norms as they are packed. The maps may differ in layout.
#pragma once

#include "cpu/ghost/cheap.h"

namespace adderops::ghost {

template <class T>
void write_output(const Cheap<T> &cheap, const Maps<T> &input, const Maps<T> &residual, const Maps<T> &output,
                  const adderops_runtime &runtime);

template <class T>
void write_tile(const Cheap<T> &cheap, const Maps<T> &input, const Maps<T> &residual, const Maps<T> &output,
                Tile tile, Workspace<T> &space);

// Whether write_planes and stream_planes apply. Planes of a few vectors would spend their time loading
// parameters.
template <class T>
bool suits_planes(const Cheap<T> &cheap, const Maps<T> &input, const Maps<T> &residual,
                  const Maps<T> &output) {
  return cheap.can_sweep() && input.channel > 1 && output.channel >= 4 * kLanes<T> &&
         (!residual.data || (residual.channel > 1 && residual.dtype == output.dtype)) &&
         cheap.input[3] <= INT32_MAX - kLanes<T>;
}

// The values of a plane between Traffic steps. Its vectors are quicker than a tile's, so steps are rarer.
inline constexpr int64_t kPlaneStepValues = 16 * kLanes<float>;

// The Traffic steps of an output row, by tiles or by planes.
template <class T> double output_steps(const Cheap<T> &cheap, bool planes) {
  return planes ? 2.0 * cheap.input[1] * cheap.input[3] / kPlaneStepValues : cheap.row_steps();
}

// write_tile for contiguous maps.
void write_planes(const Cheap<float> &cheap, const Maps<float> &input, const Maps<float> &residual,
                  const Maps<float> &output, Tile tile, Workspace<float> &space);

// The whole of a large output, by whole planes. Returns false if the shape does not suit that.
bool stream_planes(const Cheap<float> &cheap, const Maps<float> &input, const Maps<float> &residual,
                   const Maps<float> &output, const adderops_runtime &runtime);

} // namespace adderops::ghost
