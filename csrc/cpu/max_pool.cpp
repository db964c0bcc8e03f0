// Max-pooling for inference: out = the greatest value in each window, or NaN if it holds one. Torch's own
// also finds each maximum's index, which takes several times as long.
//
// A task takes a run of output rows. A vector's lanes are channels, or in contiguous maps a row's pixels.
#include <limits>

#include "cpu/adder/conv.h"
#include "cpu/simd.h"

namespace adderops {
namespace {

using Floats = Vec<float>;
constexpr int L = kLanes<float>;
constexpr float kLowest = -std::numeric_limits<float>::infinity();
// Waking a thread costs about as much as reading this many values.
constexpr int64_t kValuesPerThread = 1 << 15;

ADDEROPS_INLINE Floats greater(Floats a, Floats b) { return b != b ? b : b > a ? b : a; }

struct Pool {
  const adderops_conv &p;
  const float *const from;
  float *const to;
  const Image input{p.input}, output{p.output};
  const int64_t elements = input.elements(p.input.sizes[0]);

  // From the first row or column of the input that an output reads, to past the last.
  ADDEROPS_INLINE Range window(int axis, int64_t index) const {
    const int64_t first = index * p.stride[axis] - p.padding[axis];
    return {std::max<int64_t>(0, first), std::min(input.size[axis], first + p.weight.sizes[2 + axis])};
  }

  void channel_lanes(int64_t image, int64_t y) const {
    const Range rows = window(0, y);
    const int64_t channels = input.channels, pitch = input.size[1] * channels, width = output.size[1];
    const float *first = from + (image * input.size[0] + rows.begin) * pitch;
    float *out = to + (image * output.size[0] + y) * width * channels;
    for (int64_t x = 0; x < width; ++x, out += channels) {
      const Range columns = window(1, x);
      for (int64_t c = 0; c < channels; c += L) {
        const int64_t lanes = std::min<int64_t>(L, channels - c);
        Floats most = splat(kLowest);
        for (int64_t i = 0; i < rows.size(); ++i)
          for (int64_t j = columns.begin; j < columns.end; ++j)
            most = greater(most, load_first(first + i * pitch + j * channels + c, lanes));
        store_first(out + c, most, lanes);
      }
    }
  }

  // Whole vectors are read where the tensor has them, and the lanes beside the row are dropped.
  void pixel_lanes(int64_t plane, int64_t y) const {
    const Range rows = window(0, y);
    const int64_t pitch = input.size[1], width = output.size[1], stride = p.stride[1];
    const int64_t top = (plane * input.size[0] + rows.begin) * pitch, span = (rows.size() - 1) * pitch;
    Vec<int32_t> steps;
    for (int i = 0; i < L; ++i)
      steps[i] = i * std::min<int64_t>(stride, 2);
    for (int64_t x = 0; x < width; x += L) {
      const int64_t lanes = std::min<int64_t>(L, width - x), left = x * stride - p.padding[1],
                    right = left + p.weight.sizes[3];
      Floats most = splat(kLowest);
      if (stride > 2 || top + left < 0 || top + span + right + 2 * L > elements)
        most = one_by_one(from + top, rows.size(), x, lanes);
      else
        for (int64_t column = left; column < right; ++column) {
          Floats down = splat(kLowest);
          for (const float *at = from + top + column, *last = at + span; at <= last; at += pitch)
            down = greater(down, stride == 1 ? load(at)
                                             : shuffle(load(at), load(at + L), [](int i) { return 2 * i; }));
          const auto near = [](int64_t value) { return int32_t(std::clamp<int64_t>(value, 0, 2 * L)); };
          const auto inside = (steps >= near(-column)) & (steps < near(pitch - column));
          most = inside ? greater(most, down) : most;
        }
      store_first(to + (plane * output.size[0] + y) * width + x, most, lanes);
    }
  }

  __attribute__((noinline)) Floats one_by_one(const float *top, int64_t rows, int64_t x,
                                              int64_t lanes) const {
    Floats result{};
    for (int lane = 0; lane < lanes; ++lane) {
      const Range columns = window(1, x + lane);
      Floats most = splat(kLowest);
      for (int64_t i = 0; i < rows; ++i)
        for (int64_t j = columns.begin; j < columns.end; ++j)
          most = greater(most, splat(top[i * input.size[1] + j]));
      result[lane] = most[0];
    }
    return result;
  }
};

} // namespace
} // namespace adderops

const char *adderops_max_pool(const adderops_conv *params, const adderops_conv_tensors *tensors,
                              const adderops_runtime *runtime) {
  using namespace adderops;
  return dispatch(ADDEROPS_FLOAT32, [&](auto) {
    const Pool pool{*params, static_cast<const float *>(tensors->input),
                    static_cast<float *>(tensors->result)};
    const bool channels_last = pool.input.channels_last();
    const int64_t batch = params->input.sizes[0], height = pool.output.size[0],
                  rows = batch * (channels_last ? 1 : pool.input.channels) * height,
                  tasks = std::clamp<int64_t>(pool.elements / kValuesPerThread, 1, 4 * runtime->threads);
    prefer_huge_pages(pool.to, pool.output.elements(batch) * sizeof(float));
    parallel_tasks(*runtime, tasks, tasks, [&](int64_t task) {
      const Range own = part(rows, tasks, task);
      for (int64_t row = own.begin, map = row / height, y = row % height; row < own.end; ++row) {
        channels_last ? pool.channel_lanes(map, y) : pool.pixel_lanes(map, y);
        if (++y == height)
          y = 0, ++map;
      }
    });
  });
}
