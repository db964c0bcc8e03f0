// The values that steps read and write, and the copies between their layouts and dtypes.
#pragma once

#include "cpu/ghost/pooling.h"

namespace adderops::plan {

using ghost::Access, ghost::block_lanes, ghost::Buffer, ghost::each_vector, ghost::Lanes, ghost::Maps,
    ghost::Pixels, ghost::Strip;

// Some samples of a value. Maps of one pixel or one channel count as channels-last. An absent one has no
// data.
template <class T> struct Value : ghost::SizedMaps<T> {
  int64_t batch, channels;

  static Value dense(const void *data, const int64_t (&sizes)[4], bool channels_last, int64_t dtype) {
    return {{Maps<T>::dense(data, sizes, channels_last || sizes[1] == 1, dtype), sizes[2], sizes[3]},
            sizes[0],
            sizes[1]};
  }

  int64_t pixels() const { return this->height * this->width; }
  bool is_planar() const { return this->channel > 1; }
  // Whether vectors of channels can be read and written in place.
  bool has_channel_lanes() const { return !is_planar() && !this->narrow(); }
  T *start() const { return this->data ? this->at(0, 0, 0) : nullptr; }

  adderops_layout layout() const {
    return {{batch, channels, this->height, this->width},
            {this->sample, channels == 1 ? pixels() : this->channel, this->width * this->pixel, this->pixel}};
  }

  // Stand-ins, for kernels that take only some forms. Each is the value itself if that has the form, and
  // otherwise uninitialised memory of the buffer.
  Value as_dense(bool planar, Buffer &buffer) const {
    const bool fits = is_planar() == planar || channels == 1 || pixels() == 1;
    if (!this->data || (fits && !this->narrow() && !this->is_slice))
      return *this;
    return dense(buffer.get<T>(batch * channels * pixels()), {batch, channels, this->height, this->width},
                 !planar, ADDEROPS_FLOAT32);
  }
  Value with_channel_lanes(Buffer &buffer) const {
    return has_channel_lanes() ? *this : as_dense(false, buffer);
  }
};

// Does nothing if both are the same memory, as a value and its stand-in often are.
template <class T> void copy(const Value<T> &from, const Value<T> &to, const adderops_runtime &runtime);

// Calls body(n, range) for pieces of [0, size) in every sample. Each item stands for `values` read or
// written.
template <class Body>
void share_out(const adderops_runtime &runtime, int64_t batch, int64_t size, int64_t values,
               const Body &body) {
  // Waking a thread costs about as much as moving this many values.
  constexpr int64_t kValuesPerThread = 1 << 14, kTasksPerThread = 4;
  const int64_t total = batch * size,
                useful = std::clamp<int64_t>(total * values / kValuesPerThread, 1, total);
  const int64_t threads = std::min(useful, runtime.threads);
  const int64_t tasks = threads * (threads > 1 && useful >= 16 * threads ? kTasksPerThread : 1);
  parallel_tasks(runtime, threads, tasks, [&](int64_t task) {
    for (Range rest = part(total, tasks, task); rest.size() > 0;) {
      const int64_t n = rest.begin / size, end = std::min(rest.end, (n + 1) * size);
      body(n, Range{rest.begin - n * size, end - n * size});
      rest.begin = end;
    }
  });
}

// Calls body(lanes, pixels) for every vector of channels, a few pixels at a time, whose lines stay in L1.
template <class T, class Body> void each_block(int64_t channels, Range pixels, const Body &body) {
  constexpr int64_t kPixels = 64;
  for (int64_t first = pixels.begin; first < pixels.end; first += kPixels)
    for (int64_t block = 0; block * kLanes<T> < channels; ++block)
      body(block_lanes<T>(block, channels), Range{first, std::min(pixels.end, first + kPixels)});
}

} // namespace adderops::plan
