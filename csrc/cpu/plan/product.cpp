// A window's sum of terms, as an implicit matrix product.
//
// A task takes a box of output pixels and some panels of filters. The box's pixels are sorted into regions by
// the taps that lie inside the input, so that padding costs no terms. All of them meet one chunk of a panel
// at a time, which stays in L1, and then the panel's sums go to the epilogue.
#include "cpu/plan/product.h"

#include "cpu/adder/terms.h"
#include "cpu/ghost/tiling.h"
#include "cpu/plan/product_input.h"
#include "cpu/plan/product_tiles.h"
#include "cpu/plan/windows.h"

namespace adderops::plan {
namespace {

// A box has enough pixels to hide fetching a panel from memory, and more while its input stays well inside
// L2.
constexpr int64_t kLeastBoxPixels = 96, kMostBoxPixels = 256, kBoxBytes = 256 << 10;
// Rows of a box, so that those which its neighbours also copy are not most of it.
constexpr int64_t kLeastBoxRows = 4;
// A chunk's weights fill half of L1. Summing by chunks also bounds the rounding of long windows.
constexpr int64_t kChunkDepth = kVectorBytes == 64 ? 144 : 288;
// Larger weights may have left L2 since their last use, so they are prefetched.
constexpr int64_t kNearWeightBytes = 32 << 10;
// Fetching a weight takes about as long as its terms for this many pixels.
constexpr int64_t kFetchPixels = 4;
// An edge gets its own region if its pixels fill their tiles. Columns also split off corners, which never do.
constexpr int64_t kLeastEdgePixels[2] = {7, 12};
// Shorter windows save less than their regions cost, and wider ones would have too many.
constexpr int64_t kLeastSplitDepth = 64, kMostSplitKernel = 7;

struct MultiplyAdd {
  static constexpr int kConstants = 0;

  template <class V> ADDEROPS_INLINE V operator()(V sum, V x, V w) const { return sum + x * w; }
};

// Neighbouring rows or columns of a box that read the same taps.
struct Band {
  Range outputs, taps;
};

template <class T> struct Region {
  Range rows, columns; // of taps
  std::span<const Pixel<T>> pixels;
  std::span<const Run> runs; // in the order of the panel's rows, and cut where a chunk ends
  size_t done;               // runs of the panel at hand
};

template <class T> class Product {
public:
  using AddTerms = void (*)(const TileJob<T> &, int64_t vectors);

  // `padded_terms` is null, unless the terms are minima.
  Product(const T *panels, const T *padded_terms, const Elementwise<T> &epilogue, AddTerms add_terms)
      : packed_(panels), padded_terms_(padded_terms), epilogue_(epilogue), add_terms_(add_terms) {
    const Value<T> &target = call_.target;
    grid_ = {{target.batch, pointwise_ ? 1 : target.height, pointwise_ ? target.pixels() : target.width}, {}};
    // A lone pixel waits for its weights as long as a tile takes, and the epilogue counts as a few terms.
    const double work = double(std::max<int64_t>(target.batch * target.pixels(), kTilePixels)) *
                        step_.groups * panels_.vectors * (depth_ + 8);
    threads_ = int64_t(std::clamp(work / ghost::kThreadWork, 1.0, double(call_.runtime.threads)));
    cut();
  }

  void run() const {
    parallel_tasks(call_.runtime, threads_, grid_.tiles() * shares_, [&](int64_t task) {
      run_box(grid_.box(task / shares_), part(step_.groups * panels_.count, shares_, task % shares_));
    });
  }

private:
  // Chooses the boxes, and how many tasks share the panels of each.
  void cut() {
    const auto [batch, height, width] = grid_.sizes;
    const TileAxis rows = input_axis(call_, 0, height), columns = input_axis(call_, 1, width);
    const int64_t pixel_bytes = rows.output_step * columns.output_step * call_.source.channels * sizeof(T);
    const int64_t pixels = std::clamp(kBoxBytes / pixel_bytes, kLeastBoxPixels, kMostBoxPixels);
    const int64_t least_rows = rows.kernel > 1 ? std::min(height, kLeastBoxRows) : 1;
    int64_t *const parts = grid_.parts;
    parts[2] = std::max<int64_t>(1, width * least_rows / pixels);
    parts[1] = ceil_div(height, std::max(least_rows, pixels * parts[2] / width));
    parts[0] = ceil_div(batch, std::max<int64_t>(1, pixels / (height * width)));
    if (threads_ > 1 && grid_.tiles() < 8 * threads_)
      balance(pixel_bytes);
  }

  // Threads that share a box each copy all its input, and those that take smaller boxes each fetch all the
  // weights. This keeps the mix whose slowest thread has the fewest vector operations.
  void balance(int64_t pixel_bytes) {
    const Grid whole = grid_;
    const int64_t panels = step_.groups * panels_.count, batch = whole.sizes[0];
    double least = INFINITY;
    for (int64_t shares = 1; shares <= std::min(panels, threads_); ++shares) {
      Grid grid = whole;
      if (const int64_t boxes = threads_ / shares; grid.tiles() % boxes) {
        const int axis = batch >= 4 * boxes || batch % boxes == 0 || whole.sizes[1] * whole.sizes[2] == 1 ? 0
                         : whole.sizes[1] > 1                                                             ? 1
                                                                                                          : 2;
        grid.parts[axis] = std::min(grid.sizes[axis], round_up(grid.parts[axis], boxes));
      }
      const int64_t pixels = size(grid.box(0));
      const double vectors = double(ceil_div(panels, shares)) * panels_.vectors / panels_.count;
      const double task =
          vectors * depth_ * (pixels + kFetchPixels) + ghost::moving<T>(pixels * pixel_bytes / sizeof(T));
      if (const double slowest = task * ceil_div(grid.tiles() * shares, threads_); slowest < least)
        least = slowest, grid_ = grid, shares_ = shares;
    }
  }

  // Returns how many there are. `edge` is the number of the box's pixels in one row or column.
  int64_t list_bands(int axis, Range outputs, int64_t edge, Band *bands) const {
    const Range all{0, step_.kernel[axis]};
    bands[0] = {{0, outputs.size()}, all};
    if (all.end == 1 || all.end > kMostSplitKernel || depth_ < kLeastSplitDepth ||
        edge < kLeastEdgePixels[axis])
      return 1;
    int64_t count = 0;
    for (int64_t i = 0; i < outputs.size(); ++i) {
      const Range inside =
          Taps(step_, axis, axis ? call_.source.width : call_.source.height, outputs.begin + i);
      const Range taps = inside.size() > 0 ? inside : all; // a region needs a run, if only of zeros
      if (!count || bands[count - 1].taps != taps)
        bands[count++] = {{i, i}, taps};
      ++bands[count - 1].outputs.end;
    }
    return count;
  }

  std::span<const Run> list_runs(const BoxInput<T> &input, Range rows, Range columns, Run *runs) const {
    const int64_t channels = step_.weight.sizes[1];
    int64_t count = 0, chunk_end = 0;
    for (int64_t i = rows.begin; i < rows.end; ++i)
      for (int64_t j = columns.begin; j < columns.end; ++j) {
        const int64_t first = input.tap(i, j) * input.pitch();
        for (Run rest{{first, first + channels}, (i * step_.kernel[1] + j) * channels}; rest.size() > 0;) {
          const Run *last = runs + count - (count > 0);
          if (rest.row >= chunk_end || last->end != rest.begin || last->row + last->size() != rest.row)
            runs[count++] = {{rest.begin, rest.begin}, rest.row};
          while (rest.row >= chunk_end)
            chunk_end += chunk_depth_;
          const int64_t taken = std::min(chunk_end - rest.row, rest.size());
          runs[count - 1].end = rest.begin += taken, rest.row += taken;
        }
      }
    return {runs, size_t(count)};
  }

  // A pixel's slot is its place in the box. The spare pixels share the slot after the last.
  std::span<const Pixel<T>> list_pixels(const BoxInput<T> &input, const T *window_sums, const Box &box,
                                        Range rows, Range columns, Pixel<T> *pixels) const {
    const int64_t step = input.columns.output_step, pitch = input.pitch();
    const T *const data = input.data();
    Pixel<T> *next = pixels;
    for (int64_t n = 0; n < box.images.size(); ++n)
      for (int64_t y = rows.begin; y < rows.end; ++y) {
        const int64_t slot = (n * box.rows.size() + y) * box.columns.size();
        for (int64_t x = columns.begin, at = input.window(n, y, x); x < columns.end; ++x, at += step)
          *next++ = {data + at * pitch, int32_t(slot + x), window_sums ? window_sums[at] : 0};
      }
    std::fill_n(next, kTilePixels, Pixel<T>{data, int32_t(size(box)), 0});
    return {pixels, next};
  }

  static int64_t size(const Box &box) { return box.images.size() * box.rows.size() * box.columns.size(); }

  void run_box(const Box &box, Range panels) const {
    BoxInput<T> input(call_, box, pointwise_);
    const T *const window_sums = padded_terms_ ? input.window_sums() : nullptr;
    Band rows[2 * kMostSplitKernel + 1], columns[2 * kMostSplitKernel + 1];
    const int64_t down = list_bands(0, box.rows, box.images.size() * box.columns.size(), rows),
                  across = list_bands(1, box.columns, box.images.size() * box.rows.size(), columns);
    Buffer buffers[4];
    const std::span regions(buffers[0].get<Region<T>>(down * across), down * across);
    Pixel<T> *pixels = buffers[1].get<Pixel<T>>(size(box) + regions.size() * kTilePixels);
    Run *runs = buffers[2].get<Run>(regions.size() * (step_.kernel[0] * step_.kernel[1] + chunks_));
    for (int64_t index = 0; index < down * across; ++index) {
      const Band &row = rows[index / across], &column = columns[index % across];
      regions[index] = {row.taps, column.taps,
                        list_pixels(input, window_sums, box, row.outputs, column.outputs, pixels),
                        list_runs(input, row.taps, column.taps, runs), 0};
      pixels += regions[index].pixels.size() + kTilePixels, runs += regions[index].runs.size();
    }
    PanelSums<T> *const sums = buffers[3].get<PanelSums<T>>(size(box) + 1);
    for (int64_t index = panels.begin; index < panels.end; ++index) {
      const int64_t group = index / panels_.count;
      const Range vectors = panels_.vector_range(index % panels_.count);
      sum_panel(regions, size(box), group, vectors, sums);
      finish_panel(box, group, vectors, sums);
    }
  }

  void sum_panel(std::span<Region<T>> regions, int64_t pixels, int64_t group, Range vectors,
                 PanelSums<T> *sums) const {
    const T *const panel = packed_ + (group * panels_.vectors + vectors.begin) * kLanes<T> * depth_;
    const int64_t row_bytes = vectors.size() * kVectorBytes, tiles = ceil_div(pixels, kTilePixels);
    // One or two tiles stream the weights, which the hardware follows.
    const bool prefetches = weight_bytes_ > kNearWeightBytes && tiles > 2;
    const int64_t lines = prefetches ? ceil_div(chunk_depth_ * row_bytes, tiles * ghost::kLine) : 0;
    for (Region<T> &region : regions)
      region.done = 0;
    for (int64_t end = chunk_depth_; end < depth_ + chunk_depth_; end += chunk_depth_) {
      Ahead ahead{uintptr_t(panel) + std::min(end, depth_) * row_bytes, lines};
      for (Region<T> &region : regions) {
        const size_t first = region.done;
        while (region.done < region.runs.size() && region.runs[region.done].row < end)
          ++region.done;
        if (region.done == first)
          continue;
        PanelSums<T> initial = {};
        if (!first && padded_terms_)
          add_padded_terms(region, vectors, initial);
        add_terms_({.pixels = region.pixels,
                    .runs = region.runs.subspan(first, region.done - first),
                    .first_channel = group * step_.weight.sizes[1],
                    .panel = panel,
                    .initial = first ? nullptr : initial,
                    .sums = sums,
                    .ahead = ahead},
                   vectors.size());
      }
    }
  }

  void add_padded_terms(const Region<T> &region, Range vectors, Vec<T> *sums) const {
    for (int64_t i = 0; i < step_.kernel[0]; ++i)
      for (int64_t j = 0; j < step_.kernel[1]; ++j)
        if (i < region.rows.begin || i >= region.rows.end || j < region.columns.begin ||
            j >= region.columns.end)
          for (int64_t v = vectors.begin; v < vectors.end; ++v)
            sums[v - vectors.begin] +=
                load(padded_terms_ + ((i * step_.kernel[1] + j) * panels_.vectors + v) * kLanes<T>);
  }

  // The epilogue takes adjacent outputs: all of a box of whole rows, or else one row at a time.
  void finish_panel(const Box &box, int64_t group, Range vectors, PanelSums<T> *sums) const {
    const int64_t adjacent =
        grid_.parts[2] > 1 ? box.columns.size() : size(box) / (grid_.parts[1] > 1 ? box.images.size() : 1);
    for (int64_t slot = 0; slot < size(box); slot += adjacent) {
      const int64_t line = slot / box.columns.size(), n = box.images.begin + line / box.rows.size();
      const int64_t first =
          (n * grid_.sizes[1] + box.rows.begin + line % box.rows.size()) * grid_.sizes[2] + box.columns.begin;
      for (int64_t v = 0; v < vectors.size(); ++v) {
        Lanes lanes = block_lanes<T>(vectors.begin + v, panels_.columns);
        lanes.first += group * panels_.columns;
        epilogue_.write({reinterpret_cast<T *>(&sums[slot][v]), kPanelVectors * kLanes<T>, kLanes<T>}, lanes,
                        {first, first + adjacent});
      }
    }
  }

  const T *const packed_, *const padded_terms_;
  const Elementwise<T> &epilogue_;
  const AddTerms add_terms_;
  const StepCall<T> &call_ = epilogue_.call;
  const adderops_plan_step &step_ = call_.step;
  const bool pointwise_ = step_.kernel[0] == 1 && step_.kernel[1] == 1 && step_.stride[0] == 1 &&
                          step_.stride[1] == 1 && call_.source.pixels() == call_.target.pixels();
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

template <class T> void sum_products(const T *panels, const Elementwise<T> &epilogue) {
  Product<T>(panels, nullptr, epilogue, add_terms<MultiplyAdd, T>).run();
}

void sum_minima(const float *panels, const float *padded_terms, const Elementwise<float> &epilogue) {
  with_ports<float>([&](auto on_fma) {
    Product<float>(panels, padded_terms, epilogue, add_terms<Minimum<float, on_fma>, float>).run();
  });
}

template int64_t pack_panels(const adderops_plan_step &, const Panels<float> &, const void *, float *,
                             const adderops_runtime &);
template int64_t pack_panels(const adderops_plan_step &, const Panels<double> &, const void *, double *,
                             const adderops_runtime &);
template void sum_products(const float *, const Elementwise<float> &);
template void sum_products(const double *, const Elementwise<double> &);

} // namespace adderops::plan
