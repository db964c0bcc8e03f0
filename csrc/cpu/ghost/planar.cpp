// The output of the usual Ghost module (see sweep.h) for contiguous maps, with pixels in the lanes, so that
// nothing is transposed and no lane is idle. A band of y is laid flat in L1. Each column of taps is summed
// down it, and the left and right sums then move over by one lane, except across the end of a row.
#include "cpu/ghost/output.h"

namespace adderops::ghost {
namespace {

using T = float;

// Whole planes are taken a few at a time, about this many bytes, so that memory sees long runs.
constexpr int64_t kGroupBytes = 32 << 10;
// Larger planes would not fit in L2 with their results and their successors.
constexpr int64_t kPlaneBytes = 128 << 10;

// For some of the tile's lanes. `outputs` are where the primary and the cheap channels go.
template <class In, class Out>
void write_band(const Cheap<T> &cheap, const Maps<T> &input, const Maps<T> &residual,
                const Maps<T> (&outputs)[2], Tile tile, Range lanes, Traffic &traffic) {
  using V = Vec<T>;
  using Index = Scalar<Bits<V>>;
  constexpr int kCount = kLanes<T>;
  const int64_t width = cheap.input[3], size = tile.rows.size() * width, start = tile.rows.begin * width;
  const Range reach = cheap.reach(tile.rows);
  const int64_t lead = round_up(width, kCount), length = lead + round_up(size, kCount) + kCount + width;
  Buffer buffer;
  T *const y = buffer.get<T>(length) + lead;
  std::fill(y - width, y, T(0));
  std::fill(y + size, y - lead + length, T(0));
  Bits<V> first_columns;
  for (int lane = 0; lane < kCount; ++lane)
    first_columns[lane] = lane % width;
  const Index last = width - 1, advance = kCount % width;
  const Clamp<T> act(cheap.activation);
  const Affine<T> firsts = cheap.first(tile.block), seconds = cheap.second(tile.block, 0);

  for (int64_t lane = lanes.begin; lane < lanes.end; ++lane) {
    const auto of_lane = [&](const Affine<T> &all) {
      return Affine<T>{splat(all.mean[lane]), splat(all.scale[lane]), splat(all.bias[lane])};
    };
    const auto writer = [&](int64_t channel) {
      const Out *extra = residual.data ? residual.at<Out>(tile.sample, channel, start) : nullptr;
      return [extra, to = outputs[channel >= cheap.input[1]].at<Out>(tile.sample, channel, start)](
                 int64_t p, int64_t count, V value) ADDEROPS_INLINED {
        store_stored(to + p, extra ? value + load_stored(extra + p, count) : value, count);
      };
    };
    const int64_t channel = tile.block * kCount + lane;
    const In *x = input.at<In>(tile.sample, channel, start);
    const Affine<T> first = of_lane(firsts), second = of_lane(seconds);
    const auto fill = [&](int64_t p, int64_t count) ADDEROPS_INLINED {
      const V value = act(first(load_stored(x + p, count)));
      store_first(y + p, value, count);
      return value;
    };
    if (reach.begin < tile.rows.begin)
      each_vector<T>(width, [&](int64_t p, int64_t count) ADDEROPS_INLINED { fill(p - width, count); });
    each_vector<T>(size, [&, write = writer(channel)](int64_t p, int64_t count) ADDEROPS_INLINED {
      if (p % kPlaneStepValues == 0)
        traffic.step();
      write(p, count, fill(p, count));
    });
    if (reach.end > tile.rows.end)
      each_vector<T>(width, [&](int64_t p, int64_t count) ADDEROPS_INLINED { fill(size + p, count); });
    if (cheap.input[1] + channel >= cheap.output[1])
      continue;

    V taps[9];
    ADDEROPS_UNROLL
    for (int tap = 0; tap < 9; ++tap)
      taps[tap] = splat(cheap.weights(tile.block, 0)[tap * kCount + lane]);
    struct Sums {
      V left, centre, right;
    };
    const auto sums_at = [&](int64_t p) ADDEROPS_INLINED {
      const V above = load(y + p - width), here = load(y + p), below = load(y + p + width);
      const auto down = [&](int j) ADDEROPS_INLINED {
        return above * taps[j] + here * taps[3 + j] + below * taps[6 + j];
      };
      return Sums{down(0), down(1), down(2)};
    };
    Bits<V> columns = first_columns;
    V before{};
    Sums sums = sums_at(0);
    each_vector<T>(
        size, [&, write = writer(cheap.input[1] + channel)](int64_t p, int64_t count) ADDEROPS_INLINED {
          if (p % kPlaneStepValues == 0)
            traffic.step();
          const Sums next = sums_at(p + kCount);
          const V left = shuffle(before, sums.left, [](int i) { return kLanes<T> - 1 + i; });
          const V right = shuffle(sums.right, next.right, [](int i) { return i + 1; });
          write(p, count,
                act(second(sums.centre + (columns == 0 ? V{} : left) + (columns == last ? V{} : right))));
          before = sums.left, sums = next, columns += advance;
          columns = columns > last ? columns - last - 1 : columns;
        });
  }
}

} // namespace

void write_planes(const Cheap<T> &cheap, const Maps<T> &input, const Maps<T> &residual, const Maps<T> &output,
                  Tile tile, Workspace<T> &space) {
  with_storage<T>(output.dtype, [&]<class S>(S) {
    (input.narrow() ? write_band<S, S> : write_band<T, S>)(cheap, input, residual, {output, output}, tile,
                                                           {0, cheap.primary(tile.block).count},
                                                           space.traffic);
  });
}

bool stream_planes(const Cheap<T> &cheap, const Maps<T> &input, const Maps<T> &residual,
                   const Maps<T> &output, const adderops_runtime &runtime) {
  const int64_t channels = cheap.input[1], plane = input.channel, plane_bytes = plane * sizeof(T);
  const int64_t bytes = cheap.output[0] * cheap.output[1] * plane_bytes;
  if (bytes < kStreamBytes || plane_bytes > kPlaneBytes || cheap.output[1] != 2 * channels || output.narrow())
    return false;
  prefer_huge_pages(output.at(0, 0, 0), bytes);
  // A power of two, so that no group straddles two blocks.
  const int64_t group =
      std::bit_floor(uint64_t(std::clamp<int64_t>(kGroupBytes / plane_bytes, 1, kLanes<T>)));
  const int64_t groups = ceil_div(channels, group), total = cheap.input[0] * groups,
                tasks = std::min(total, 4 * runtime.threads);
  const auto size_of = [&](int64_t index) { return std::min(group, channels - index % groups * group); };
  const auto runs_of = [&](const Maps<T> &maps, int64_t index, int64_t halves) {
    return runs(maps.at(index / groups, index % groups * group, 0), size_of(index) * plane, halves,
                channels * plane);
  };
  parallel_tasks(runtime, runtime.threads, tasks, [&](int64_t task) {
    Traffic traffic{.active = true};
    Buffer buffers[2];
    const Range own = part(total, tasks, task);
    for (int64_t index = own.begin; index < own.end; ++index) {
      const int64_t first = index % groups * group, size = size_of(index), lane = first % kLanes<T>;
      const int64_t steps = 2 * size * ceil_div(plane, kPlaneStepValues);
      traffic.in.clear();
      if (index + 1 < own.end) {
        traffic.in.add(runs_of(input, index + 1, 1));
        if (residual.data)
          traffic.in.add(runs_of(residual, index + 1, 2));
      }
      traffic.in.spread_over(steps);
      T *buffer = buffers[index % 2].get<T>(2 * size * plane);
      const Maps<T> outputs[2] = {{buffer, 0, plane, 1, -first * plane},
                                  {buffer, 0, plane, 1, (size - channels - first) * plane}};
      write_band<T, T>(cheap, input, residual, outputs,
                       {index / groups, first / kLanes<T>, {0, cheap.input[2]}}, {lane, lane + size},
                       traffic);
      traffic.out.start(buffer, runs_of(output, index, 2), steps);
    }
    traffic.out.finish();
  });
  return true;
}

} // namespace adderops::ghost
