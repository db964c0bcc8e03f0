// A quantized layer with output channels in the lanes: sum(abs(level(x) - w)), eight bytes at a time.
//
// A task takes a tile of output pixels, and rounds the input under them to bytes (levels.h). For a strip of
// those pixels and one panel of channels at a time, it then sums distances in registers (sums.h) and finishes
// the sums while they are in the L1 cache.
#include <array>

#include "cpu/adder/blocks.h"
#include "finish.h"
#include "forward.h"
#include "levels.h"
#include "sums.h"

namespace adderops::quantized {
namespace {

// A tile's levels stay well inside the L2 cache. They may fill it where smaller tiles would repeat work.
constexpr int64_t kTileBytes = 128 << 10, kMostTileBytes = 512 << 10;
// Enough to hide fetching a panel's weights from memory.
constexpr int64_t kStrip = 64;
// Waking a thread costs about as much as this many steps of one pixel and panel.
constexpr int64_t kStepsPerThread = 8000;

struct Plan {
  const adderops_conv &conv;
  const Image input, output;
  const Filters filters;
  const bool planar; // the output and the residual
  int64_t threads;
  int64_t size[3], tile[3]; // images, rows and columns; a tile of several images has all of each
  int64_t shares = 1;       // of the panels, where the tiles are too few for the threads

  Plan(const adderops_conv &p, int64_t most_threads)
      : conv(p), input(p.input), output(p.output), filters(p),
        planar(output.channels > 1 && output.pixels() > 1 && output.channel_stride != 1),
        size{p.output.sizes[0], output.size[0], output.size[1]}, tile{size[0], size[1], size[2]} {
    // Rounding and finishing count as a few steps.
    const double steps = double(size[0]) * output.pixels() * filters.panels * (filters.steps + 4);
    threads = int64_t(std::clamp(steps / kStepsPerThread, 1.0, double(most_threads)));
    const int64_t wanted = threads == 1 ? 1 : threads * (steps > 16.0 * kStepsPerThread * threads ? 4 : 1);
    tile[0] = std::min(size[0], ceil_div(kStrip, output.pixels()));
    // Wide rows are cut first, or most of a tile would be the rows that it shares with its neighbours.
    const int64_t rows = std::min(size[1], 4 * (axis(0).entries(1) - 1));
    while (rows > 1 && tile[2] >= 4 * kStrip && axis(0).entries(rows) * row_bytes() > kMostTileBytes)
      tile[2] = round_up(ceil_div(tile[2], 2), kStrip);
    for (int axis = 0; axis < 3;)
      if (tile[axis] == 1)
        ++axis;
      else if (!halve(axis, wanted))
        break;
    shares = std::min(filters.panels, ceil_div(threads, tiles()));
  }

  // If the tile is too large or the tiles too few. Otherwise only if that rounds little more of the input.
  bool halve(int axis, int64_t wanted) {
    const int64_t whole = tile[axis], before = bytes(), half = ceil_div(whole, 2);
    const bool must = before > kMostTileBytes || (tiles() < wanted && pixels() >= kStrip);
    tile[axis] = axis == 2 && half > kTilePixels ? round_up(half, kTilePixels) : half;
    if (must ||
        (before > kTileBytes && pixels() >= kStrip && 1.0 * bytes() / tile[axis] <= 1.2 * before / whole))
      return true;
    tile[axis] = whole;
    return false;
  }

  TileAxis axis(int index) const {
    return {conv, index, tile[1 + index], index && !input.channels_last() ? 3 : 1};
  }
  int64_t pixels() const { return tile[0] * tile[1] * tile[2]; }
  int64_t parts(int axis) const { return ceil_div(size[axis], tile[axis]); }
  int64_t tiles() const { return parts(0) * parts(1) * parts(2); }
  int64_t row_bytes() const { return axis(1).entries(tile[2]) * input.channels; }
  int64_t bytes() const { return tile[0] * axis(0).entries(tile[1]) * row_bytes(); }
};

using StripSums = Sums[kStrip + kPanel]; // a transposed square may reach past the strip

template <Form Kind>
void sum_strip(const Chunk chunk, const uint8_t *levels, const int64_t *windows, int64_t count,
               StripSums *sums) {
  in_blocks<kTilePixels, 2, 1>(count, [&](auto pixels, int64_t p) {
    if constexpr (Kind == Form::kDepthwise)
      sum_depthwise_tile<pixels>(chunk, levels, windows + p, sums[0] + p, sums[1] + p);
    else
      sum_tile<Kind, pixels>(chunk, levels, windows + p, sums[0] + p);
  });
}

constexpr std::array kSum{sum_strip<Form::kShared>, sum_strip<Form::kPaired>, sum_strip<Form::kSingle>,
                          sum_strip<Form::kDepthwise>};

class Run {
public:
  Run(const Plan &plan, const adderops_quantized_tensors &tensors)
      : plan_(plan), tensors_(tensors), filters_(plan.filters), rows_(plan.axis(0)), columns_(plan.axis(1)),
        pitch_(plan.row_bytes()), image_(rows_.entries(plan.tile[1]) * pitch_) {
    static thread_local Scratch scratch;
    offsets_ = scratch.get<int64_t>(filters_.steps);
    filters_.each_step([&](int64_t step, int64_t row, int64_t column, int64_t byte) {
      offsets_[step] =
          row * rows_.tap_step * pitch_ + column * columns_.tap_step * plan.input.channels + byte;
    });
  }

  void operator()(int64_t task) const {
    const Range panels = part(filters_.panels, plan_.shares, task % plan_.shares);
    Range tile[3];
    task /= plan_.shares;
    for (int axis = 2; axis >= 0; task /= plan_.parts(axis--)) {
      const int64_t begin = task % plan_.parts(axis) * plan_.tile[axis];
      tile[axis] = {begin, std::min(begin + plan_.tile[axis], plan_.size[axis])};
    }
    static thread_local Scratch scratch;
    // Masked steps read past the last pixel: the last panel may lack groups.
    uint8_t *levels = scratch.get<uint8_t>(plan_.tile[0] * image_ + filters_.span_inputs + kVectorBytes);
    stage(tile, levels);

    int64_t windows[kStrip], count = 0;
    int64_t pixel = (tile[0].begin * plan_.size[1] + tile[1].begin) * plan_.size[2] + tile[2].begin;
    const auto flush = [&] {
      if (count)
        strip(levels, windows, {pixel, pixel + count}, panels);
      pixel += std::exchange(count, 0);
    };
    const int64_t advance = columns_.output_step * plan_.input.channels, width = tile[2].size();
    for (int64_t n = 0; n < tile[0].size(); ++n)
      for (int64_t y = 0; y < tile[1].size(); ++y) {
        for (int64_t x = 0, window = n * image_ + y * rows_.output_step * pitch_; x < width;) {
          const int64_t more = std::min(width - x, kStrip - count);
          for (int64_t i = 0; i < more; ++i, window += advance)
            windows[count + i] = window;
          x += more, count += more;
          if (count == kStrip)
            flush();
        }
        if (width < plan_.size[2]) { // a strip's outputs are adjacent
          flush();
          pixel += plan_.size[2] - width;
        }
      }
    flush();
  }

private:
  void stage(const Range (&tile)[3], uint8_t *levels) const {
    const Image &input = plan_.input;
    const Stager stager(input, tensors_.weights.grid);
    const int64_t rows = rows_.entries(tile[1].size()), columns = columns_.entries(tile[2].size());
    for (int64_t n = tile[0].begin; n < tile[0].end; ++n, levels += image_)
      for (int64_t i = 0; i < rows; ++i) {
        const int64_t y = rows_.source(tile[1].begin, i);
        const float *row = y < 0 || y >= input.size[0]
                               ? nullptr
                               : static_cast<const float *>(tensors_.input) + input.offset(n, y, 0);
        stager.row(row, columns_, tile[2].begin, columns, levels + i * pitch_);
      }
  }

  __attribute__((noinline)) void strip(const uint8_t *levels, const int64_t *windows, Range pixels,
                                       Range panels) const {
    StripSums sums[2];
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const Range channels = filters_.outputs_of(panel);
      const uint8_t *weights = tensors_.weights.packed + panel * filters_.panel_bytes,
                    *x = levels + filters_.first_input(panel);
      for (int64_t step = 0; step < filters_.steps; step += kChunkSteps) {
        const int64_t steps = std::min(kChunkSteps, filters_.steps - step);
        const Chunk chunk{weights + filters_.step_offset(step),
                          offsets_ + step,
                          std::clamp<int64_t>(filters_.whole - step, 0, steps),
                          steps,
                          filters_.bundle_inputs,
                          step == 0};
        kSum[int(filters_.form(channels))](chunk, x, windows, pixels.size(), sums);
      }
      for (int64_t first = channels.begin, half = 0; first < channels.end; first += kPanel, ++half)
        with_activation<float>(plan_.conv.activation, [&](const auto &activation) {
          finish(sums[half], pixels, first, std::min<int64_t>(kPanel, channels.end - first), activation);
        });
    }
  }

  template <class Activation>
  __attribute__((noinline)) void finish(const Sums *sums, Range pixels, int64_t first, int64_t channels,
                                        const Activation activation) const {
    const int64_t all = plan_.output.channels, plane = plan_.output.pixels();
    const Finish put(tensors_, plan_.planar ? kStrip : kStrip * all);
    const Finish::Affine affine = put.affine(first, channels);
    if (!plan_.planar) {
      for (int64_t p = 0, at = pixels.begin * all + first; p < pixels.size(); ++p, at += all)
        put(sums[p], affine, activation, at, channels);
      return;
    }
    for (int64_t p = pixels.begin, count; p < pixels.end; p += count) {
      const int64_t n = p / plane, within = p % plane;
      count = std::min<int64_t>({kPanel, pixels.end - p, plane - within});
      Sums square[kPanel];
      ADDEROPS_UNROLL
      for (int i = 0; i < kPanel; ++i)
        square[i] = sums[p - pixels.begin + i];
      transpose(square);
      for (int i = 0; i < channels; ++i)
        put(square[i], affine.of_lane(i), activation, (n * all + first + i) * plane + within, count);
    }
  }

  const Plan &plan_;
  const adderops_quantized_tensors &tensors_;
  const Filters &filters_;
  const TileAxis rows_, columns_;
  const int64_t pitch_, image_; // bytes of levels
  int64_t *offsets_;
};

} // namespace

void filter_lanes(const adderops_conv &params, const adderops_quantized_tensors &tensors,
                  const adderops_runtime &runtime) {
  const Plan plan(params, runtime.threads);
  parallel_tasks(runtime, plan.threads, plan.tiles() * plan.shares, Run(plan, tensors));
}

} // namespace adderops::quantized
