#include "sliding_plan.h"

#ifdef __AVX2__
namespace adderops::narrow::sliding {
namespace {

constexpr int64_t kBytes = sizeof(float);

// A unit's share of the larger activation. Blocks visit a channels-last band one after another, so it is
// sized to the second-level cache, and is smaller if the next band is prefetched beside it.
constexpr int64_t kRowBandBytes = 256 << 10, kBandBytes = 64 << 10;
// Larger channels-last tensors are prefetched. That costs a few percent if they are in the last-level cache,
// and saves more than half the time if they are not.
constexpr int64_t kCachedBytes = 4 << 20;
// Every band of columns starts by reading lines that the one above has read.
constexpr int64_t kMinBandLines = 16;
// Small planes come in slabs that are long runs in memory. Those and their weights fit the first-level cache.
constexpr int64_t kSlabBytes = 24 << 10, kMaxSlabWalks = 24;
// Larger planes have rows that fill their vectors well enough, and would take long to list.
constexpr int64_t kMaxPlanePixels = 4096;
// With more channels in a group, frames repay their transposing.
constexpr int64_t kMaxGroup = 4;
// Of rows and of dilation: bounds the lists of strips and legs.
constexpr int64_t kMaxWidth = 4096;
// Terms of a strip's weight gradient, which is summed in one go.
constexpr int64_t kMaxStripTerms = 1024;

} // namespace

bool Plan::suits(const Conv &conv, Direction direction) {
  const int64_t stride = conv.stride[0], widest = std::max(conv.in_channels, conv.out_channels);
  if (conv.weight.size[0] != conv.weight.size[1] || stride > 2 || conv.stride[1] != stride ||
      std::max(conv.dilation[0], conv.dilation[1]) > (stride == 1 ? kMaxWidth : 1) ||
      conv.input.channels_last() != conv.output.channels_last())
    return false;
  for (const Image *image : {&conv.input, &conv.output})
    if (image->elements(1) > INT32_MAX || image->size[1] > kMaxWidth ||
        std::min(image->size[0], image->size[1]) < 2)
      return false;
  if (direction == Direction::kWeightGrad && walks_rows(conv) && 2 * conv.output.size[1] > kMaxStripTerms)
    return false;
  return conv.input.channels_last() ? widest == 1 && (stride == 1 || walks_rows(conv)) : widest <= kMaxGroup;
}

bool Plan::walks_rows(const Conv &conv) { return conv.input.channels_last() && 2 * conv.groups > L; }

bool Plan::walks_planes(const Conv &conv) {
  const int64_t half = conv.weight.size[0] / 2;
  for (int axis : {0, 1})
    if (conv.stride[axis] > 1 || conv.padding[axis] != half * conv.dilation[axis] ||
        conv.output.size[axis] != conv.input.size[axis])
      return false;
  return kVectorBytes == 64 && !conv.input.channels_last() && half * conv.dilation[1] <= L &&
         conv.input.pixels() <= kMaxPlanePixels;
}

bool Plan::pairs_planes(const Conv &conv) {
  const int64_t columns = conv.output.size[1], channels = conv.output.channels;
  return kPairs && 5 * round_up(columns, L / 2) * round_up(channels, 2) < 4 * round_up(columns, L) * channels;
}

Plan::Plan(const Call<float> &call, Direction direction)
    : conv(call.conv), source(direction == Direction::kInputGrad ? conv.output : conv.input),
      target(direction == Direction::kInputGrad ? conv.input : conv.output),
      up(direction == Direction::kInputGrad && stride == 2),
      turned(direction == Direction::kInputGrad && !up), threads(call.threads(kTermCost)),
      // The processor's own prefetcher keeps up with cached rows, but not with short walks down columns.
      prefetches(!by_rows ||
                 source.elements(conv.batch) + target.elements(conv.batch) > kCachedBytes / kBytes) {
  by_rows ? list_rows() : flat ? list_plane() : list_columns();
  choose_units();
  list_legs();
}

void Plan::choose_units() {
  const int64_t image = std::max(source.elements(1), target.elements(1)) * kBytes;
  if (by_rows) {
    const int64_t to_share = threads > 1 ? ceil_div(4 * threads, conv.batch) : 1;
    // Every band goes through all the weights, so it should be several times their size.
    const int64_t weights = blocks * kernel * kernel * kVectorBytes;
    const int64_t bytes = std::max(prefetches ? kBandBytes : kRowBandBytes, 8 * weights);
    bands = std::min(std::max(ceil_div(image, bytes), to_share), std::ssize(strips));
    return;
  }
  const int64_t plane = mixed ? image : image / std::max(source.channels, target.channels);
  if (!flat)
    bands = std::max(ceil_div(target.size[0], kMaxStripTerms),
                     std::min(ceil_div(plane, kBandBytes), target.size[0] / kMinBandLines));
  slabs = ceil_div(blocks, std::clamp<int64_t>(kSlabBytes / (plane * width), 1, kMaxSlabWalks / turns));
}

void Plan::list_rows() {
  const int64_t dilation = conv.dilation[0], height = target.size[0];
  const auto add = [&](int64_t row, int64_t source_row, int64_t source_step) {
    Strip &strip = strips.emplace_back();
    const auto access = [](const Image &image, int64_t row) {
      return 0 <= row && row < image.size[0] ? Access{int32_t(row * image.stride[0]), lanes_between(0, L)}
                                             : Access{};
    };
    for (int i = 0; i < rows_read(kernel, stride, up); ++i)
      strip.sources[i] = access(source, source_row + i * source_step);
    for (int r : {0, 1})
      strip.targets[r] = access(target, row + r * dilation);
  };
  strips.reserve(height / 2 + std::min(dilation, height));
  if (up)
    for (int64_t row = -(padding(0) % 2); row < height; row += 2)
      add(row, (row + padding(0)) / 2, -1);
  else
    for (int64_t first = 0; first < height; first += 2 * dilation)
      for (int64_t row = first; row < std::min(height, first + dilation); ++row)
        add(row, row * stride - padding(0), dilation);
}

void Plan::list_columns() {
  // Mixed channels count as columns, of which a strip has whole pixels.
  const int64_t pixel = mixed ? width : 1, pieces = 1 + paired, lanes = L / pieces / pixel * pixel,
                columns = target.size[1] * pixel;
  strips.reserve(ceil_div(columns, lanes));
  for (int64_t column = 0; column < columns; column += lanes) {
    Strip &strip = strips.emplace_back();
    const auto load = [&](int64_t index, int64_t first, int64_t count) {
      if (const uint32_t inside = lanes_between(-first, std::min(count, source.size[1] * pixel - first)))
        strip.sources[index] = {int32_t(first), inside};
    };
    const int64_t first = column * stride - padding(1) * pixel;
    if (up) {
      strip.first_tap = padding(1) % 2;
      load(0, (column + padding(1)) / 2 - (taps - 1), L / 2 + taps);
    } else if (stride == 2) {
      for (int64_t i = 0; i < round_up(kernel, 2); ++i)
        load(i, first + (i & ~1) + (paired ? 0 : i % 2 * L), L);
    } else {
      for (int64_t i = 0; i < kernel; ++i)
        load(i, first + i * conv.dilation[1] * pixel, lanes);
    }
    for (int64_t piece = 0; piece < pieces; ++piece)
      strip.targets[piece] = {int32_t(column - piece * lanes),
                              lanes_between(0, std::min(lanes, columns - column)) << piece * lanes};
  }
}

void Plan::list_plane() {
  const int64_t size = target.pixels(), columns = target.size[1], half = kernel / 2;
  plane_lanes.resize(ceil_div(size, L) + 1);
  for (int64_t at = 0, column = 0; at < size; at += L, column = (column + L) % columns) {
    PlaneLanes &lanes = plane_lanes[at / L];
    for (int64_t i = 0; i < kernel; ++i) {
      const int64_t first = at + (i - half) * conv.dilation[0] * columns,
                    shift = (i - half) * conv.dilation[1];
      lanes.rows[i] = lanes_between(-first, size - std::max(first, at));
      for (int64_t row = -column; row < L; row += columns)
        lanes.columns[i] |=
            lanes_between(row + std::max<int64_t>(0, -shift), row + columns - std::max<int64_t>(0, shift));
    }
    lanes.inside = (lanes.rows[0] & lanes.rows[kernel - 1]) == lanes_between(0, L);
  }
}

void Plan::list_legs() {
  const int axis = by_rows;
  const int64_t dilation = conv.dilation[axis], queue = up ? kernel : ceil_div(kernel, stride);
  const int64_t line_bytes = source.stride[axis] * kBytes, target_bytes = target.stride[axis] * kBytes;
  for (int64_t band = 0; band < (by_rows ? 1 : bands); ++band) {
    const Range targets = part(target.size[axis], by_rows ? 1 : bands, band);
    for (int64_t begin = targets.begin; begin < std::min(targets.end, targets.begin + dilation); ++begin) {
      const int64_t line = up ? (begin + padding(axis) - kernel + 2) >> 1 : begin * stride - padding(axis);
      const int64_t first = up ? 2 * line + kernel - 1 - padding(axis) - begin : 0;
      legs.push_back({begin * target.stride[axis], line * line_bytes,
                      (first - (queue - 1) * dilation) * target_bytes, (targets.end - begin) * target_bytes});
    }
    band_legs.push_back(legs.size());
  }
}

} // namespace adderops::narrow::sliding
#endif
