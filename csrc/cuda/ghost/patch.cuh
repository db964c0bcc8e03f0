// A thread's share of the maps: a patch of 4 columns × 4 channels in one row.
//
// In memory a patch is four runs, of channels if those are last and otherwise of columns. So either layout
// moves as vectors, and only this file knows which it is.
#pragma once

#include "../activation.cuh"
#include "../view.cuh"

namespace adderops::ghost {

constexpr int kEdge = 4, kPatch = kEdge * kEdge;
using Patch = float[kPatch]; // element i is column i / 4 of channel i % 4

// Quads of channels that fill a cache line in float32, and the most that a block owns.
constexpr int kLineQuads = 8, kMaxQuads = 12;

// The set of channels that a block owns, and a thread's quad of those.
struct Share {
  ADDEROPS_INLINE Share(int64_t set, int set_quads, int64_t all_channels)
      : first_channel(set * set_quads * kEdge), quads(set_quads),
        channels(int(lesser<int64_t>(quads * kEdge, all_channels - first_channel))) {}

  ADDEROPS_INLINE int64_t channel() const { return first_channel + quad * kEdge; }
  ADDEROPS_INLINE int own_channels() const { return channels - quad * kEdge; }

  int64_t first_channel;
  int64_t part; // among the blocks that own the same channels
  int quads, channels, quad;
};

// How much of a patch lies inside its maps. Either number may be negative.
struct Extent {
  int columns, channels;
};

// Dense maps, or one half of them, with strides in bytes. A cheap half is indexed by the channel that it
// reads and by which of that channel's filters made it.
struct Maps {
  Maps(const void *pointer, const int64_t (&sizes)[4], int64_t type, bool last, int64_t first_channel = 0,
       int64_t filters = 1)
      : dtype(int(type)), channels_last(last) {
    const uint64_t size = dtype == ADDEROPS_FLOAT32 ? 4 : 2;
    column = last ? sizes[1] * size : size, row = sizes[3] * column;
    filter = last ? size : sizes[2] * row, channel = filters * filter;
    sample = sizes[1] * sizes[2] * sizes[3] * size;
    data = pointer ? reinterpret_cast<Address>(pointer) + first_channel * filter : 0;
    between = last ? column : channel, within = last ? channel : column;
    vectors = within == size && (data | row | between) % (kEdge * size) == 0;
  }

  // Tells the compiler what the host knows.
  ADDEROPS_INLINE Maps as_float32() const {
    Maps maps = *this;
    maps.dtype = ADDEROPS_FLOAT32;
    return maps;
  }

  Address data;
  uint64_t sample, channel, filter, row, column;
  uint64_t between, within; // runs
  int dtype;
  bool channels_last;
  bool vectors; // every run is contiguous, aligned, and wholly inside or outside
};

struct Runs {
  ADDEROPS_INLINE Runs(const Maps &maps, Extent extent)
      : length(maps.channels_last ? extent.channels : extent.columns),
        count(length <= 0          ? 0
              : maps.channels_last ? extent.columns
                                   : extent.channels) {}
  const int length, count;
};

ADDEROPS_INLINE void transpose(Patch &patch) {
  unrolled<kPatch>([&](int i) {
    if (const int j = i % kEdge * kEdge + i / kEdge; i < j) {
      const float value = patch[i];
      patch[i] = patch[j], patch[j] = value;
    }
  });
}

// Unlike `read`, it sees what the thread has written.
template <class T> ADDEROPS_INLINE T read_if(bool present, Address address) {
  return present ? __ldca(reinterpret_cast<const T *>(address)) : T{};
}

// Starts to read a patch, with zeros outside. It holds raw bits until `settle`, so nothing waits here.
ADDEROPS_INLINE void fetch(Patch &patch, const Maps &maps, Address at, Extent extent) {
  const Runs runs(maps, extent);
  const bool wide = maps.dtype == ADDEROPS_FLOAT32;
  const auto elements = [&](auto element) {
    unrolled<kPatch>([&](int i) {
      const int run = i / kEdge, j = i % kEdge;
      patch[i] = element(run < runs.count && j < runs.length, at + run * maps.between + j * maps.within);
    });
  };
  if (maps.vectors && wide) {
    unrolled<kEdge>([&](int run) {
      unpack(read_if<float4>(run < runs.count, at + run * maps.between), patch + run * kEdge);
    });
  } else if (maps.vectors) {
    unrolled<kEdge>([&](int run) {
      const float2 pairs = read_if<float2>(run < runs.count, at + run * maps.between);
      unpack({pairs.x, pairs.y, 0, 0}, patch + run * kEdge);
    });
  } else if (wide) {
    elements([](bool present, Address address) { return read_if<float>(present, address); });
  } else {
    elements([](bool present, Address address) {
      return __uint_as_float(read_if<unsigned short>(present, address));
    });
  }
}

ADDEROPS_INLINE void settle(Patch &patch, const Maps &maps) {
  if (maps.dtype != ADDEROPS_FLOAT32) {
    unsigned bits[kPatch];
    if (maps.vectors)
      unrolled<kPatch>(
          [&](int i) { bits[i] = __float_as_uint(patch[i - i % kEdge + i % kEdge / 2]) >> i % 2 * 16; });
    else
      unrolled<kPatch>([&](int i) { bits[i] = __float_as_uint(patch[i]); });
    with_16_bit(maps.dtype,
                [&](auto dtype) { unrolled<kPatch>([&](int i) { patch[i] = widened(bits[i], dtype); }); });
  }
  if (!maps.channels_last)
    transpose(patch);
}

ADDEROPS_INLINE void load(Patch &patch, const Maps &maps, Address at, Extent extent) {
  fetch(patch, maps, at, extent);
  settle(patch, maps);
}

ADDEROPS_INLINE void add(Patch &patch, const Maps &maps, Address at, Extent extent) {
  Patch added;
  load(added, maps, at, extent);
  unrolled<kPatch>([&](int i) { patch[i] += added[i]; });
}

// Leaves the patch spoilt.
ADDEROPS_INLINE void store(Patch &patch, const Maps &maps, Address at, Extent extent) {
  const Runs runs(maps, extent);
  const auto put = [&](auto vector, auto element) {
    if (maps.vectors)
      unrolled<kEdge>([&](int run) {
        if (run < runs.count)
          write(at + run * maps.between, vector(run * kEdge));
      });
    else
      unrolled<kPatch>([&](int i) {
        if (const int run = i / kEdge, j = i % kEdge; run < runs.count && j < runs.length)
          write(at + run * maps.between + j * maps.within, element(i));
      });
  };
  if (!maps.channels_last)
    transpose(patch);
  if (maps.dtype == ADDEROPS_FLOAT32)
    return put([&](int i) { return pack(patch + i); }, [&](int i) { return patch[i]; });
  unsigned short bits[kPatch];
  with_16_bit(maps.dtype,
              [&](auto dtype) { unrolled<kPatch>([&](int i) { bits[i] = narrowed(patch[i], dtype); }); });
  const auto pair = [&](int i) { return __uint_as_float(bits[i] | unsigned(bits[i + 1]) << 16); };
  put([&](int i) { return float2{pair(i), pair(i + 2)}; }, [&](int i) { return bits[i]; });
}

ADDEROPS_INLINE void clear_beyond(Patch &patch, int columns) {
  if (columns < kEdge)
    unrolled<kPatch>([&](int i) { patch[i] = i / kEdge < columns ? patch[i] : 0; });
}

} // namespace adderops::ghost
