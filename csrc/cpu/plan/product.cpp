// A window's sum of terms, as an implicit matrix product.
//
// A task takes a box of output pixels and some panels of filters. It copies the input under the box to padded
// channels-last rows, where each row of a window is one run of values; a 1x1 layer reads in place. Then a
// strip of pixels meets one chunk of a panel at a time, which stays in L1, and its sums go to the epilogue
// from there.
#include "cpu/plan/product.h"

#include "cpu/adder/plan.h"
#include "cpu/adder/terms.h"
#include "cpu/ghost/tiling.h"
#include "cpu/plan/product_tiles.h"
#include "cpu/tile_axis.h"

namespace adderops::plan {
namespace {

// Enough pixels to hide fetching a panel from memory. Their sums leave most of L1 to the weights.
constexpr int64_t kStripPixels = 96;
// A chunk's weights fill half of L1. Summing by chunks also bounds the rounding of long windows.
constexpr int64_t kChunkDepth = kVectorBytes == 64 ? 144 : 288;
// A box's input stays well inside L2. Rows are cut only where a few of them would fill it.
constexpr int64_t kBoxBytes = 64 << 10, kMostBoxBytes = 256 << 10;
// Larger weights may have left L2 since their last use, so they are prefetched.
constexpr int64_t kNearWeightBytes = 32 << 10;

struct MultiplyAdd {
  static constexpr int kConstants = 0;

  template <class V> ADDEROPS_INLINE V operator()(V sum, V x, V w) const { return sum + x * w; }
};

// totals[i] is the sum of the channels of pixel i. It writes whole vectors.
template <class T> void sum_channels(const T *x, int64_t pixels, int64_t pitch, int64_t channels, T *totals) {
  constexpr int L = kLanes<T>;
  for (int64_t first = 0; first < pixels; first += L) {
    Vec<T> sums[L];
    const T *rows[L];
    ADDEROPS_UNROLL
    for (int i = 0; i < L; ++i)
      sums[i] = Vec<T>{}, rows[i] = x + std::min(first + i, pixels - 1) * pitch;
    each_vector<T>(channels, [&](int64_t c, int64_t lanes) ADDEROPS_INLINED {
      ADDEROPS_UNROLL
      for (int i = 0; i < L; ++i)
        sums[i] += lanes == L ? load(rows[i] + c) : load_first(rows[i] + c, lanes);
    });
    store(totals + first, sum_each(sums));
  }
}

template <class T> class Product {
public:
  using AddChunk = void (*)(const TileJob<T> &, int64_t vectors);

  Product(const T *packed, const Elementwise<T> &epilogue, AddChunk add_chunk, bool expanded)
      : packed_(packed), epilogue_(epilogue), add_chunk_(add_chunk), expanded_(expanded) {
    const int64_t pixels = call_.target.pixels();
    grid_ = {{source_.batch, pointwise_ ? 1 : call_.target.height, pointwise_ ? pixels : call_.target.width},
             {}};
    const double work = double(source_.batch) *
                        std::max<int64_t>(pixels, ceil_div(kTilePixels, source_.batch)) * step_.groups *
                        panels_.vectors * (depth_ + 8);
    threads_ = int64_t(std::clamp(work / ghost::kThreadWork, 1.0, double(call_.runtime.threads)));
    cut();
  }

  void run() const {
    parallel_tasks(call_.runtime, threads_, grid_.tiles() * shares_, [&](int64_t task) {
      run_box(grid_.box(task / shares_, kTilePixels),
              part(step_.groups * panels_.count, shares_, task % shares_));
    });
  }

private:
  // The input under a box. Its sizes count pixels.
  struct Staged {
    const T *data;
    int64_t pitch; // elements from one pixel to the next
    int64_t row, image;
  };

  TileAxis axis(int index, int64_t outputs) const {
    return {params_, index, outputs, index && source_.is_planar() ? 3 : 1};
  }

  // Chooses the boxes, and how many tasks share the panels of each.
  void cut() {
    const auto [batch, height, width] = grid_.sizes;
    const int64_t pixel_bytes = source_.channels * sizeof(T);
    const TileAxis rows = axis(0, height);
    const int64_t row_bytes = axis(1, width).entries(width) * pixel_bytes;
    int64_t *const parts = grid_.parts;
    const int64_t column_parts =
        height == 1 ? ceil_div(rows.entries(1) * row_bytes, kBoxBytes)
                    : ceil_div(rows.entries(std::min<int64_t>(height, 4)) * row_bytes, kMostBoxBytes);
    parts[2] = std::clamp<int64_t>(width / kStripPixels, 1, column_parts);
    // At least as many rows as neighbouring boxes both copy.
    const int64_t fitting = std::max({kBoxBytes * parts[2] / (row_bytes * rows.output_step),
                                      ceil_div(kStripPixels, width), std::min<int64_t>(4, rows.entries(1))});
    parts[1] = std::max<int64_t>(1, height / fitting);
    parts[0] = ceil_div(batch, std::max<int64_t>(1, kStripPixels / (height * width)));
    if (grid_.tiles() % threads_ == 0 || grid_.tiles() >= 8 * threads_)
      return;
    // Threads that share a box each read all its input, and those that share panels all their weights.
    const int64_t panels = step_.groups * panels_.count,
                  input_bytes = batch * rows.entries(height) * row_bytes;
    const bool even = panels % threads_ == 0 || panels >= 4 * threads_;
    if (!even || weight_bytes_ < 2 * input_bytes) {
      const int index = batch >= 4 * threads_ || batch % threads_ == 0 ? 0 : height >= threads_ ? 1 : 2;
      const int64_t most = index == 2 ? ceil_div(width, kTilePixels) : grid_.sizes[index];
      parts[index] = std::min(most, round_up(parts[index], threads_));
    }
    shares_ = std::min(panels, threads_ / std::gcd(threads_, grid_.tiles()));
  }

  Staged stage(const Box &box, const TileAxis &rows, const TileAxis &columns, Buffer &buffer) const {
    const int64_t channels = source_.channels, height = rows.entries(box.rows.size()),
                  width = columns.entries(box.columns.size());
    if (pointwise_ && source_.has_channel_lanes() && (box.images.size() == 1 || width == source_.pixels()))
      return {source_.at(box.images.begin, 0, box.columns.begin), source_.pixel, width, width};
    const int64_t source_width = pointwise_ ? source_.pixels() : source_.width;
    T *const data = buffer.get<T>(box.images.size() * height * width * channels), *to = data;
    const auto pad = [&](int64_t count) { to = std::fill_n(to, count * channels, T(0)); };
    const auto span = [&](int64_t n, int64_t y, int64_t first, int64_t count) {
      const int64_t begin = std::clamp<int64_t>(-first, 0, count),
                    end = std::clamp(source_width - first, begin, count);
      pad(begin);
      if (const int64_t at = y * source_width + first; begin < end)
        interleave(source_, n, channels, {at + begin, at + end}, to);
      to += (end - begin) * channels;
      pad(count - end);
    };
    for (int64_t n = box.images.begin; n < box.images.end; ++n)
      for (int64_t i = 0; i < height; ++i) {
        const int64_t y = rows.source(box.rows.begin, i), first = columns.source(box.columns.begin, 0);
        if (y < 0 || y >= source_.height)
          pad(width);
        else if (!columns.apart)
          span(n, y, first, width);
        else
          for (int64_t x = 0; x < box.columns.size(); ++x)
            for (int64_t tap = 0; tap < columns.kernel; ++tap)
              span(n, y, first + x * columns.stride + tap * columns.dilation, 1);
      }
    return {data, channels, width, height * width};
  }

  // A window's runs in the order of the packed weights, cut where a chunk ends.
  std::span<const Run> list_runs(const Staged &input, const TileAxis &rows, const TileAxis &columns,
                                 Buffer &buffer) const {
    Run *const runs = buffer.get<Run>(rows.kernel * columns.kernel + chunks_);
    const int64_t channels = step_.weight.sizes[1];
    int64_t count = 0, room = 0;
    for (int64_t i = 0; i < rows.kernel; ++i)
      for (int64_t j = 0; j < columns.kernel; ++j) {
        const int64_t first = (i * rows.tap_step * input.row + j * columns.tap_step) * input.pitch;
        for (Run rest{first, first + channels}; rest.size() > 0;) {
          if (!room || runs[count - 1].end != rest.begin)
            runs[count++] = {rest.begin, rest.begin};
          room = room ? room : chunk_depth_;
          const int64_t taken = std::min(room, rest.size());
          runs[count - 1].end = rest.begin += taken, room -= taken;
        }
      }
    return {runs, size_t(count)};
  }

  void run_box(const Box &box, Range panels) const {
    constexpr int L = kLanes<T>;
    Buffer buffers[3];
    const TileAxis rows = axis(0, box.rows.size()), columns = axis(1, box.columns.size());
    const Staged input = stage(box, rows, columns, buffers[0]);
    const std::span<const Run> runs = list_runs(input, rows, columns, buffers[1]);
    const int64_t width = box.columns.size(), staged = box.images.size() * input.image;
    T *totals = nullptr, *line = nullptr;
    if (expanded_) {
      totals = buffers[2].get<T>(staged + input.row + 2 * L), line = totals + staged + L;
      store(totals + staged, Vec<T>{});
      sum_channels(input.data, staged, input.pitch, source_.channels, totals);
    }

    // A strip's outputs are adjacent, so it ends with each row unless the box has whole rows.
    const int64_t adjacent =
        grid_.parts[2] > 1 ? width : width * box.rows.size() * (grid_.parts[1] > 1 ? 1 : box.images.size());
    const int64_t length = round_up(ceil_div(adjacent, ceil_div(adjacent, kStripPixels)), kTilePixels);
    const T *windows[kStripPixels + kTilePixels];
    T initial[kStripPixels + kTilePixels] = {};
    int64_t count = 0, left = adjacent;
    for (int64_t n = 0; n < box.images.size(); ++n)
      for (int64_t y = 0; y < box.rows.size(); ++y) {
        const int64_t first = n * input.image + y * rows.output_step * input.row;
        const int64_t pixel =
            ((box.images.begin + n) * grid_.sizes[1] + box.rows.begin + y) * grid_.sizes[2] +
            box.columns.begin;
        for (int64_t x = 0; expanded_ && x <= (width - 1) * columns.output_step; x += L) {
          Vec<T> total{};
          for (int64_t i = 0; i < rows.kernel; ++i)
            for (int64_t j = 0; j < columns.kernel; ++j)
              total += load(totals + first + x + i * rows.tap_step * input.row + j * columns.tap_step);
          store(line + x, total * T(-0.5));
        }
        for (int64_t x = 0; x < width;) {
          const int64_t more = std::min(width - x, length - count), step = columns.output_step;
          for (int64_t i = 0; i < more; ++i)
            windows[count + i] = input.data + (first + (x + i) * step) * input.pitch;
          for (int64_t i = 0; expanded_ && i < more; ++i)
            initial[count + i] = line[(x + i) * step];
          x += more, count += more, left -= more;
          if (count == length || !left) {
            std::fill_n(windows + count, kTilePixels, windows[count - 1]);
            run_strip(windows, initial, runs, {pixel + x - count, pixel + x}, panels);
            count = 0, left = left ? left : adjacent;
          }
        }
      }
  }

  __attribute__((noinline)) void run_strip(const T *const *windows, const T *initial,
                                           std::span<const Run> runs, Range pixels, Range panels) const {
    constexpr int L = kLanes<T>;
    Vec<T> sums[kStripPixels + kTilePixels][kPanelVectors];
    const int64_t tiles = ceil_div(pixels.size(), kTilePixels);
    // A lone tile streams the weights, which the hardware follows.
    const bool prefetches = weight_bytes_ > kNearWeightBytes && tiles > 2;
    for (int64_t index = panels.begin; index < panels.end; ++index) {
      const int64_t group = index / panels_.count;
      const Range vectors = panels_.vector_range(index % panels_.count);
      const T *weights = packed_ + (group * panels_.vectors + vectors.begin) * L * depth_;
      for (size_t begin = 0, end = 0; begin < runs.size(); begin = end) {
        int64_t depth = 0;
        while (end < runs.size() && depth < chunk_depth_)
          depth += runs[end++].size();
        const int64_t size = depth * vectors.size() * L;
        add_chunk_({.windows = windows,
                    .pixels = pixels.size(),
                    .runs = runs.subspan(begin, end - begin),
                    .first_channel = group * step_.weight.sizes[1],
                    .weights = weights,
                    .initial = begin ? nullptr : initial,
                    .sums = sums,
                    .ahead = prefetches ? ceil_div(size * sizeof(T), tiles * ghost::kLine) : 0,
                    .next = reinterpret_cast<const char *>(weights + size)},
                   vectors.size());
        weights += size;
      }
      for (int64_t v = 0; v < vectors.size(); ++v) {
        Lanes lanes = block_lanes<T>(vectors.begin + v, panels_.columns);
        lanes.first += group * panels_.columns;
        epilogue_.write({reinterpret_cast<T *>(&sums[0][v]), kPanelVectors * L, L}, lanes, pixels);
      }
    }
  }

  const T *const packed_;
  const Elementwise<T> &epilogue_;
  const AddChunk add_chunk_;
  const bool expanded_; // whether each sum starts from -sum(x) / 2
  const StepCall<T> &call_ = epilogue_.call;
  const adderops_plan_step &step_ = call_.step;
  const Value<T> &source_ = call_.source;
  const adderops_conv params_ = conv_params(step_, {}, {});
  // Such a layer takes each map as one row.
  const bool pointwise_ = step_.kernel[0] == 1 && step_.kernel[1] == 1 && step_.stride[0] == 1 &&
                          step_.stride[1] == 1 && source_.pixels() == call_.target.pixels();
  const Panels<T> panels_ = group_panels<T>(step_);
  const int64_t depth_ = step_.kernel[0] * step_.kernel[1] * step_.weight.sizes[1];
  const int64_t chunks_ = ceil_div(depth_, kChunkDepth), chunk_depth_ = ceil_div(depth_, chunks_);
  const int64_t weight_bytes_ = step_.groups * panels_.vectors * depth_ * kVectorBytes;
  Grid grid_;
  int64_t threads_, shares_ = 1;
};

} // namespace

template <class T>
int64_t pack_panels(const adderops_plan_step &step, const Panels<T> &panels, const void *weight, T *packed,
                    const adderops_runtime &runtime) {
  const Image filters(step.weight);
  const int64_t depth = filters.elements(1), size = step.groups * panels.vectors * kLanes<T> * depth;
  if (packed)
    share_out(runtime, step.groups, panels.count, depth * kLanes<T>, [&](int64_t group, Range some) {
      for (int64_t panel = some.begin; panel < some.end; ++panel) {
        const Range columns = panels.column_range(panel);
        const int64_t pitch = round_up(columns.size(), kLanes<T>);
        T *to = packed + (group * panels.vectors * kLanes<T> + columns.begin) * depth;
        for (int64_t i = 0; i < filters.size[0]; ++i)
          for (int64_t j = 0; j < filters.size[1]; ++j, to += filters.channels * pitch) {
            // One tap's weights, as maps whose channels are the filters and whose pixels are the inputs.
            const Maps<T> tap{weight, 0, filters.batch_stride, filters.channel_stride,
                              filters.offset(group * panels.columns, i, j)};
            ghost::Traffic idle;
            pack_panel(tap, 0, columns, {0, filters.channels}, to, idle);
          }
      }
    });
  return size;
}

template <class T> void sum_products(const T *packed, const Elementwise<T> &epilogue) {
  Product<T>(packed, epilogue, add_chunk<MultiplyAdd, T>, false).run();
}

void sum_minima(const float *packed, const Elementwise<float> &epilogue) {
  with_ports<float>([&](auto on_fma) {
    Product<float>(packed, epilogue, add_chunk<Minimum<float, on_fma>, float>, true).run();
  });
}

template int64_t pack_panels(const adderops_plan_step &, const Panels<float> &, const void *, float *,
                             const adderops_runtime &);
template int64_t pack_panels(const adderops_plan_step &, const Panels<double> &, const void *, double *,
                             const adderops_runtime &);
template void sum_products(const float *, const Elementwise<float> &);
template void sum_products(const double *, const Elementwise<double> &);

} // namespace adderops::plan
