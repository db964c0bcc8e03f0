// 1x1 convolutions and their weight's gradient, for modules that are being trained. Ghost modules have few
// channels and many pixels, so these are mostly bound by memory, and the weights are cheap to pack each time.
//
// A sample's pixels count as the rows of a map of width 1. The weight's gradient has them as its depth.
#include <functional>

#include "cpu/ghost/convolution.h"

namespace adderops::ghost {
namespace {

// Pixels in a panel of the weight's gradient, which then fills half of L1.
constexpr int64_t kChunkDepth = 112;
// A slice's copy of the weight's gradient takes about a twentieth as long to write and add up.
constexpr int64_t kSlicePixels = 512;

template <class T> class Pointwise : adderops_pointwise {
public:
  Pointwise(const adderops_pointwise &sizes, const adderops_pointwise_tensors &tensors,
            const adderops_runtime &runtime)
      : adderops_pointwise(sizes), tensors_(tensors), runtime_(runtime) {
    if (channels_last)
      pixels *= std::exchange(batch, 1);
  }

  void forward() const {
    const Maps<T> input = maps(tensors_.input, in),
                  weights{tensors_.operand, 0, weight_strides[0], weight_strides[1]};
    const Convolution<T> conv{in, pixels, 1, {1, 1}, 1, Panels<T>(out), weights};
    const bool planes = conv.suits_planes(input);
    Job job = conv.job(batch);
    job.unit = planes ? kPanelVectors * kLanes<T> : kTileRows;
    const Pass<T> pass{{input}, maps(tensors_.result, out), conv.row_steps(planes)};
    Tiling(job, runtime_).run(pass, [&](Walk<T> &walk) {
      Product<T> product(conv, input, walk.columns, walk.traffic);
      while (walk.next())
        planes ? product.write_planes(walk, walk.written) : write_pixels(conv.panels, product, walk);
    });
  }

  void weight_grad() const {
    const auto cost = [](int64_t rows, int64_t columns) { return (rows + 2) * ceil_div(columns, kLanes<T>); };
    const bool turned = cost(in, out) < cost(out, in);
    const int64_t height = turned ? in : out, width = turned ? out : in, size = in * out;
    const Maps<T> rows = maps(turned ? tensors_.input : tensors_.operand, height),
                  columns = maps(turned ? tensors_.operand : tensors_.input, width);
    const Panels<T> panels(width);
    const Tiling tiling({.batch = batch,
                         .height = pixels,
                         .width = 1,
                         .columns = panels.count,
                         .bytes = pixels * (in + out) * int64_t(sizeof(T)),
                         .work = pixels * height * panels.vectors + moving<T>(pixels * (in + out)) / 2,
                         .least_rows = kChunkDepth,
                         .shared_rows = kSlicePixels,
                         .unit = kChunkDepth,
                         .slice_pixels = kSlicePixels},
                        runtime_);
    Buffer memory;
    T *const sums = memory.get<T>(tiling.slices() * size);
    const double steps = panels.count * (double(ceil_div(height, kTileRows)) / kStepDepth +
                                         double(channels_last) / kPackStepDepth);
    tiling.run(Pass<T>{{rows, columns}, {}, steps}, [&](Walk<T> &walk) {
      while (walk.next())
        add_products(rows, height, columns, panels, sums + walk.slice * size, walk);
    });
    parallel_tasks(
        runtime_, moving<T>(tiling.slices() * size) / kThreadWork, ceil_div(height, kLanes<T>),
        [&](int64_t block) {
          const Lanes lanes = block_lanes<T>(block, height);
          T *const own = sums + lanes.first * width, *const result = static_cast<T *>(tensors_.result);
          for (int64_t slice = 1; slice < tiling.slices(); ++slice)
            std::transform(own, own + lanes.count * width, own + slice * size, own, std::plus{});
          if (turned)
            gather<T>({sums, 0, width, 1}, 0, lanes, {0, width}, {result + lanes.first, height, lanes.count});
          else
            std::copy_n(own, lanes.count * width, result + lanes.first * width);
        });
  }

private:
  Maps<T> maps(const void *data, int64_t channels) const {
    return Maps<T>::dense(data, {batch, channels, pixels, 1}, channels_last, dtype);
  }

  // Contiguous results are transposed from a buffer.
  static void write_pixels(const Panels<T> &panels, Product<T> &product, const Walk<T> &walk) {
    constexpr int64_t kPitch = kPanelVectors * kLanes<T>;
    const Maps<T> &result = walk.written;
    const int64_t count = walk.rows.size();
    Buffer buffer;
    product.load(walk);
    for (int64_t panel = walk.columns.begin; panel < walk.columns.end; ++panel) {
      const Range blocks = panels.vector_range(panel);
      if (result.channel == 1) {
        product.write_pixels(panel, result.at(walk.samples.begin, blocks.begin * kLanes<T>, walk.rows.begin),
                             result.pixel);
        continue;
      }
      T *const raw = buffer.get<T>(walk.samples.size() * count * kPitch);
      product.write_pixels(panel, raw, kPitch);
      for (int64_t i = 0; i < walk.samples.size(); ++i)
        for (int64_t j = 0; j < blocks.size(); ++j)
          scatter<T>({raw + i * count * kPitch + j * kLanes<T>, kPitch, kLanes<T>}, result,
                     walk.samples.begin + i, block_lanes<T>(blocks.begin + j, panels.columns), walk.rows);
    }
  }

  // Adds the band's outer products of the channels of `rows` and `columns` to its slice's sums.
  static void add_products(const Maps<T> &rows, int64_t height, const Maps<T> &columns,
                           const Panels<T> &panels, T *sums, Walk<T> &walk) {
    alignas(Vec<T>) T panel[kChunkDepth * kPanelVectors * kLanes<T>];
    const int64_t samples = walk.samples.size(), chunks = ceil_div(walk.rows.size(), kChunkDepth / samples);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      Range depth = part(walk.rows.size(), chunks, chunk);
      depth.begin += walk.rows.begin, depth.end += walk.rows.begin;
      const Rows<T> a{rows.at(walk.samples.begin, 0, depth.begin),
                      height,
                      rows.channel,
                      depth.size(),
                      rows.pixel,
                      samples,
                      rows.sample};
      for (int64_t index = walk.columns.begin; index < walk.columns.end; ++index) {
        const Range range = panels.column_range(index);
        for (int64_t i = 0; i < samples; ++i)
          pack_panel(columns, walk.samples.begin + i, range, depth,
                     panel + i * depth.size() * round_up(range.size(), kLanes<T>), walk.traffic);
        multiply(a, panel, range.size(), sums + range.begin, panels.columns, walk.traffic,
                 chunk > 0 || !walk.opens_slice);
      }
    }
  }

  const adderops_pointwise_tensors &tensors_;
  const adderops_runtime &runtime_;
};

} // namespace
} // namespace adderops::ghost

const char *adderops_pointwise_forward(const adderops_pointwise *sizes,
                                       const adderops_pointwise_tensors *tensors,
                                       const adderops_runtime *runtime) {
  return adderops::dispatch(
      sizes->dtype, [&]<class T>(T) { adderops::ghost::Pointwise<T>(*sizes, *tensors, *runtime).forward(); });
}

const char *adderops_pointwise_weight_grad(const adderops_pointwise *sizes,
                                           const adderops_pointwise_tensors *tensors,
                                           const adderops_runtime *runtime) {
  return adderops::dispatch(sizes->dtype, [&]<class T>(T) {
    adderops::ghost::Pointwise<T>(*sizes, *tensors, *runtime).weight_grad();
  });
}
