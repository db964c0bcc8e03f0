// A quantized layer with neighbouring pixels in 16-bit lanes, from abs(x - w) = x + w - 2 min(x, w). The
// parts may wrap around, since the whole sum fits. Nothing is transposed, so this suits contiguous maps.
//
// A task takes a tile of one image's outputs, for some of the filters. It rounds a group's input to padded
// planes of bytes, and reads each plane as one long line: so a vector may span several narrow rows, and its
// lanes that fall between two rows are dropped. At stride 2 the lanes take every other byte.
#include "cpu/adder/blocks.h"
#include "filters.h"
#include "finish.h"
#include "forward.h"
#include "levels.h"

namespace adderops::quantized {
namespace {

using Words = Vec<uint16_t>;
constexpr int64_t kWidth = kLanes<uint16_t>;

// A register tile, whose sums fill five eighths of the registers.
constexpr int kFilters = 4, kVectors = kRegisters / 8;
// A tile's sums for that many filters stay in the L1 cache, and its levels in L2.
constexpr int64_t kTileLanes = 4096, kTileBytes = 128 << 10;
// Leaves a tile enough rows that few are rounded twice.
constexpr int64_t kTileColumns = 768;
// Enough to repay rounding a group's input again.
constexpr int64_t kSharedFilters = 32;
// Waking a thread costs about as much as this many vector operations.
constexpr double kOperationsPerThread = 40000;

struct Plan {
  const adderops_conv &conv;
  const Image input, output;
  const Filters filters;
  int64_t rows, columns; // of a tile's outputs
  int64_t pitch, line;   // from one row to the next: bytes of levels, and lanes

  explicit Plan(const adderops_conv &p) : conv(p), input(p.input), output(p.output), filters(p) {
    const int64_t channels = filters.weight.channels;
    const int64_t most = std::min(output.size[0] > 1 ? kTileColumns : kTileLanes,
                                  kTileBytes / (channels * reach(0, 1) * p.stride[1]) + kPanel);
    columns = std::min(output.size[1], round_up(evenly(output.size[1], most), kPanel));
    pitch = round_up(reach(1, columns), p.stride[1]), line = pitch / p.stride[1] * p.stride[0];
    const int64_t fitting = (kTileBytes / (channels * pitch) - reach(0, 1)) / p.stride[0] + 1;
    rows = evenly(output.size[0], std::max<int64_t>(1, std::min(fitting, kTileLanes / line)));
  }

  static int64_t evenly(int64_t size, int64_t most) { return ceil_div(size, ceil_div(size, most)); }

  // The input's rows or columns under this many outputs.
  int64_t reach(int axis, int64_t outputs) const {
    return (outputs - 1) * conv.stride[axis] + (filters.weight.size[axis] - 1) * conv.dilation[axis] + 1;
  }
  int64_t plane() const { return reach(0, rows) * pitch; }
  int64_t lanes() const { return (rows - 1) * line + columns; }

  // An estimate for one image, in vector operations.
  double operations() const {
    const int64_t vectors =
        round_up(std::min(ceil_div(lanes(), kWidth), rows * ceil_div(columns, kWidth)), kVectors);
    const int64_t each = filters.group_outputs;
    const double sums = 2.0 * vectors * filters.window * (each + ceil_div(each, kFilters));
    const double rounding =
        filters.weight.channels * reach(0, rows) * (8.0 * ceil_div(reach(1, columns), kPanel) + 8);
    const double finishing = each * rows * (10.0 * ceil_div(columns, kPanel) + 4);
    return ((sums + rounding + finishing) * conv.groups + 200) * output.pixels() / (rows * columns);
  }
};

// The same estimate for filter lanes, which transpose both ways.
double filter_lane_operations(const Plan &plan) {
  const Filters &filters = plan.filters;
  const int64_t vectors = filters.depthwise || filters.span_outputs > Filters::kHalf ? 2 : 1;
  const double sums = 2.0 * vectors * filters.steps + (filters.steps - filters.whole) * (1 + filters.paired);
  const double finishing = filters.depthwise ? 56 : 24;
  const double rounding = 18.0 * ceil_div(plan.input.channels, kPanel) * plan.input.size[0] *
                          round_up(plan.input.size[1], kPanel);
  return (sums + finishing) * filters.panels * plan.output.pixels() + rounding;
}

// Where a tile's vectors start, as lanes, and what they read.
struct Reads {
  const uint8_t *levels;
  const int64_t *offsets; // of each term
  const int32_t *starts;
  int64_t terms, vectors;
};

// Fills `Count` lines of sums, which lie `apart`.
template <int Count, int Stride>
__attribute__((noinline)) void sum(const Reads reads, const uint32_t *lists, uint16_t *sums, int64_t apart) {
  const auto weight = [&](int k, int64_t term) {
    return Words(lists[k * (reads.terms + 1) + term] + Vec<uint32_t>{});
  };
  for (const int32_t *start = reads.starts; start < reads.starts + reads.vectors; start += kVectors) {
    Words least[Count][kVectors] = {}, plain[kVectors] = {};
    const uint8_t *x[kVectors];
    ADDEROPS_UNROLL
    for (int v = 0; v < kVectors; ++v)
      x[v] = opaque(reads.levels + start[v] * Stride);
    for (int64_t term = 0; term < reads.terms; ++term) {
      Shorts values[kVectors];
      ADDEROPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const uint8_t *from = x[v] + reads.offsets[term];
        values[v] = Stride == 1 ? load_widened(from) : Shorts(load(from)) & 0xff;
        plain[v] = opaque(plain[v] + Words(values[v]));
      }
      ADDEROPS_UNROLL
      for (int k = 0; k < Count; ++k) {
        const Shorts w = Shorts(weight(k, term));
        ADDEROPS_UNROLL
        for (int v = 0; v < kVectors; ++v)
          least[k][v] = opaque(least[k][v] + Words(min(values[v], w)));
      }
    }
    ADDEROPS_UNROLL
    for (int k = 0; k < Count; ++k) {
      ADDEROPS_UNROLL
      for (int v = 0; v < kVectors; ++v)
        store(sums + k * apart + start[v], plain[v] + weight(k, reads.terms) - least[k][v] - least[k][v]);
    }
  }
}

class Tile {
public:
  Tile(const Plan &plan, const adderops_quantized_tensors &tensors, int64_t image, Range rows, Range columns)
      : plan_(plan), tensors_(tensors), image_(image), rows_(rows), columns_(columns) {}

  void run(Range outputs) const {
    static thread_local Scratch level_memory, sum_memory;
    const Filters &filters = plan_.filters;
    const int64_t bytes = filters.weight.channels * plan_.plane() + kVectorBytes + 1,
                  apart = round_up(plan_.lanes(), kWidth) + kWidth;
    uint8_t *levels = level_memory.get<uint8_t>(bytes);
    uint16_t *sums = sum_memory.get<uint16_t>(kFilters * apart);
    std::memset(levels, grid_.zero(), bytes);

    int64_t offsets[Filters::kListedWindow], terms = 0;
    filters.each_term([&](int64_t channel, int64_t row, int64_t column) {
      offsets[terms++] = channel * plan_.plane() + row * plan_.conv.dilation[0] * plan_.pitch +
                         column * plan_.conv.dilation[1];
    });
    int32_t starts[kTileLanes / kWidth + kVectors];
    const Reads reads{levels, offsets, starts, terms, list_vectors(starts)};

    for (int64_t begin = outputs.begin, end; begin < outputs.end; begin = end) {
      const int64_t group = begin / filters.group_outputs;
      end = std::min(outputs.end, (group + 1) * filters.group_outputs);
      stage(group, levels);
      in_blocks<kFilters, 3, 2, 1>(end - begin, [&](auto count, int64_t k) {
        const int64_t first = begin + k;
        const uint8_t *lists = tensors_.weights.packed + filters.list_offset(first);
        (plan_.conv.stride[1] == 1 ? sum<count, 1> : sum<count, 2>)(reads,
                                                                    reinterpret_cast<const uint32_t *>(lists),
                                                                    sums, apart);
        finish(sums, apart, first, count);
      });
    }
  }

private:
  // Returns their number, which repeats of the last one make a multiple of kVectors.
  int64_t list_vectors(int32_t *starts) const {
    int64_t count = 0;
    for (int64_t row = 0, lane = 0; row < rows_.size(); ++row)
      for (lane = std::max(lane, row * plan_.line); lane < row * plan_.line + columns_.size(); lane += kWidth)
        starts[count++] = lane;
    for (; count % kVectors; ++count)
      starts[count] = starts[count - 1];
    return count;
  }

  // Leaves the padding as it is: what a row writes past its end is the level of zero too.
  __attribute__((noinline)) void stage(int64_t group, uint8_t *levels) const {
    const Image &input = plan_.input;
    int64_t first[2];
    Range inside[2];
    for (int axis : {0, 1}) {
      const Range outputs = axis ? columns_ : rows_;
      first[axis] = outputs.begin * plan_.conv.stride[axis] - plan_.conv.padding[axis];
      inside[axis] = {std::max<int64_t>(0, first[axis]),
                      std::min(input.size[axis], first[axis] + plan_.reach(axis, outputs.size()))};
    }
    const Grid grid = grid_;
    const int64_t channels = plan_.filters.weight.channels, pitch = plan_.pitch, width = input.size[1],
                  count = inside[1].size();
    for (int64_t c = 0; c < channels && count > 0; ++c) {
      const float *plane = static_cast<const float *>(tensors_.input) +
                           (image_ * input.channels + group * channels + c) * input.pixels();
      uint8_t *to = levels + c * plan_.plane() + inside[1].begin - first[1];
      for (int64_t y = inside[0].begin; y < inside[0].end; ++y)
        grid.round(plane + y * width + inside[1].begin, count, to + (y - first[0]) * pitch);
    }
  }

  __attribute__((noinline)) void finish(const uint16_t *sums, int64_t apart, int64_t first, int count) const {
    const Image &output = plan_.output;
    const int64_t width = output.size[1], line = plan_.line, rows = rows_.size(), columns = columns_.size();
    const Finish put(tensors_, 16 * kPanel);
    const Finish::Affine all = put.affine(first, count);
    with_activation<float>(plan_.conv.activation, [&](const auto activation) {
      for (int k = 0; k < count; ++k) {
        const Finish::Affine affine = all.of_lane(k);
        const uint16_t *from = sums + k * apart;
        int64_t at =
            (image_ * output.channels + first + k) * output.pixels() + rows_.begin * width + columns_.begin;
        for (int64_t row = 0; row < rows; ++row, from += line, at += width) {
          int64_t x = 0;
          for (; x + kPanel <= columns; x += kPanel)
            put(load_widened(from + x), affine, activation, at + x, kPanel);
          if (x < columns)
            put(load_widened(from + x), affine, activation, at + x, columns - x);
        }
      }
    });
  }

  const Plan &plan_;
  const adderops_quantized_tensors &tensors_;
  const int64_t image_;
  const Range rows_, columns_;
  const Grid grid_{tensors_.weights.grid};
};

} // namespace

bool prefers_pixel_lanes(const adderops_conv &p) {
  const Image input(p.input), weight(p.weight), output(p.output);
  if (input.channels_last() || output.channels_last() || p.stride[0] > 2 || p.stride[1] > 2)
    return false;
  const auto extent = [&](int axis) { return (weight.size[axis] - 1.0) * p.dilation[axis] + 1; };
  if (weight.channels * extent(0) * extent(1) > kTileBytes / 4)
    return false;
  const Plan plan(p);
  return plan.filters.listed && plan.operations() < filter_lane_operations(plan);
}

void pixel_lanes(const adderops_conv &params, const adderops_quantized_tensors &tensors,
                 const adderops_runtime &runtime) {
  Plan plan(params);
  const int64_t batch = params.input.sizes[0], *size = plan.output.size;
  const int64_t threads =
      int64_t(std::clamp(plan.operations() * batch / kOperationsPerThread, 1.0, double(runtime.threads)));
  // Threads share out filters rather than rows where they can, since parts of a small plane share cache
  // lines.
  const int64_t outputs = plan.filters.outputs, each = plan.filters.group_outputs;
  const int64_t unit = each > kSharedFilters ? kSharedFilters : each,
                across = ceil_div(size[1], plan.columns);
  const int64_t shares = threads == 1 ? 1 : std::min(ceil_div(outputs, unit), ceil_div(4 * threads, batch));
  plan.rows = std::min(plan.rows, ceil_div(size[0], ceil_div(threads, batch * across * shares)));
  const int64_t down = ceil_div(size[0], plan.rows), tiles = batch * down * across;
  parallel_tasks(runtime, threads, tiles * shares, [&](int64_t task) {
    const int64_t column = task % across * plan.columns, row = task / across % down * plan.rows,
                  share = task / (across * down);
    Tile(plan, tensors, share / shares, {row, std::min(size[0], row + plan.rows)},
         {column, std::min(size[1], column + plan.columns)})
        .run(part(outputs, shares, share % shares, unit));
  });
}

} // namespace adderops::quantized
