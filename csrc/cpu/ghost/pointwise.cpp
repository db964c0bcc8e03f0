// 1x1 convolutions as matrix products, for modules that have not been fused. Ghost modules have few channels
// and many pixels, so these are mostly bound by memory, and the weights are cheap to pack on every call.
//
// Channels-last, the pixels are the rows and the weights the panels. Otherwise the weights are the rows and
// the pixels the panels. The weight's gradient has the pixels as its depth.
#include "cpu/ghost/matmul.h"

namespace adderops::ghost {
namespace {

// The rows that meet every panel in turn stay in L2, beside their results, the next rows and the weights.
constexpr int64_t kChunkBytes = 128 << 10;
// Pixels in a panel of the weight's gradient, which then fills half of L1.
constexpr int64_t kChunkDepth = 112;
// Multiply-adds worth waking a thread for: about 5 microseconds.
constexpr int64_t kThreadWork = 1 << 19;

template <class T> class Pointwise : adderops_pointwise {
public:
  Pointwise(const adderops_pointwise &sizes, const adderops_pointwise_tensors &tensors,
            const adderops_runtime &runtime)
      : adderops_pointwise(sizes), runtime_(runtime), input_(static_cast<const T *>(tensors.input)),
        operand_(static_cast<const T *>(tensors.operand)), result_(static_cast<T *>(tensors.result)),
        threads_(std::clamp<int64_t>(batch * pixels * (in + kLanes<T>)*(out + kLanes<T>) / kThreadWork, 1,
                                     runtime.threads)) {}

  void forward() const {
    prefer_huge_pages(result_, batch * pixels * out * sizeof(T));
    channels_last ? forward_by_rows() : forward_by_panels();
  }

  void weight_grad() const {
    struct Side {
      const T *data;
      int64_t channels, stride; // in the result
    } rows{operand_, out, in}, columns{input_, in, 1};
    const auto cost = [](int64_t a, int64_t b) {
      return (round_up(a, kTileRows) + 2) * ceil_div(b, kLanes<T>);
    };
    if (cost(in, out) < cost(out, in))
      std::swap(rows, columns);
    const Panels<T> panels(columns.channels);
    const int64_t samples = channels_last ? 1 : batch, length = batch * pixels / samples;
    const int64_t chunks = ceil_div(length, kChunkDepth), slices = std::min(threads_, samples * chunks),
                  size = in * out;
    const auto start = [&](const Side &side, int64_t chunk) {
      const int64_t first = part(length, chunks, chunk % chunks).begin;
      return side.data + chunk / chunks * length * side.channels +
             first * (channels_last ? side.channels : 1);
    };
    thread_local Scratch sums_memory;
    T *const sums = sums_memory.get<T>(slices * size);
    parallel_tasks(runtime_, threads_, slices, [&](int64_t slice) {
      alignas(Vec<T>) T panel[kChunkDepth * kPanelVectors * kLanes<T>];
      const Range own = part(samples * chunks, slices, slice);
      for (int64_t chunk = own.begin; chunk < own.end; ++chunk) {
        const int64_t depth = part(length, chunks, chunk % chunks).size();
        Traffic traffic{.active = true};
        for (const Side &side : {rows, columns})
          if (const int64_t ahead = part(length, chunks, (chunk + 1) % chunks).size(); chunk + 1 < own.end)
            traffic.in.add(channels_last ? runs(start(side, chunk + 1), ahead * side.channels)
                                         : runs(start(side, chunk + 1), ahead, side.channels, pixels));
        const Rows<T> a{start(rows, chunk), rows.channels, channels_last ? 1 : pixels, depth,
                        channels_last ? rows.channels : 1};
        traffic.in.spread_over(panels.count * a.steps());
        for (int64_t index = 0; index < panels.count; ++index) {
          const Range range = panels.column_range(index);
          const int64_t stride = channels_last ? 1 : pixels;
          pack_panel(start(columns, chunk) + range.begin * stride, depth,
                     channels_last ? columns.channels : 1, range.size(), stride, panel);
          multiply(a, panel, range.size(), sums + slice * size + range.begin, columns.channels, traffic,
                   chunk > own.begin);
        }
      }
    });
    for (int64_t slice = 1; slice < slices; ++slice)
      for (int64_t i = 0; i < size; ++i)
        sums[i] += sums[slice * size + i];
    for (int64_t i = 0; i < rows.channels; ++i)
      for (int64_t j = 0; j < columns.channels; ++j)
        result_[i * rows.stride + j * columns.stride] = sums[i * columns.channels + j];
  }

private:
  void forward_by_rows() const {
    const Panels<T> panels(out);
    const int64_t count = batch * pixels,
                  chunk = round_up(kChunkBytes / ((in + out) * sizeof(T)) + 1, 2 * kTileRows);
    const int64_t by_row = std::clamp<int64_t>(count / (panels.count > 1 ? 256 : kTileRows), 1, threads_);
    const int64_t by_panel = std::min(panels.count, threads_ / by_row);
    parallel_tasks(runtime_, threads_, by_row * by_panel, [&](int64_t task) {
      const Range rows = part(count, by_row, task / by_panel, kTileRows),
                  own = part(panels.count, by_panel, task % by_panel);
      thread_local Scratch memory;
      T *const packed = memory.get<T>(panels.vectors * kLanes<T> * in);
      for (int64_t top = rows.begin; top < rows.end; top += chunk) {
        const Rows<T> a{input_ + top * in, std::min(chunk, rows.end - top), in, in};
        Traffic traffic{.active = true};
        if (const int64_t left = std::min(chunk, rows.end - top - chunk); left > 0) {
          traffic.in.add(runs(input_ + (top + chunk) * in, left * in));
          traffic.in.add(runs(result_ + (top + chunk) * out, by_panel == 1 ? left * out : 0));
          traffic.in.spread_over(own.size() * a.steps());
        }
        for (int64_t index = own.begin; index < own.end; ++index) {
          const Range range = panels.column_range(index);
          T *const panel = packed + range.begin * in;
          if (top == rows.begin)
            pack_panel(operand_ + range.begin * weight_strides[0], in, weight_strides[1], range.size(),
                       weight_strides[0], panel);
          multiply(a, panel, range.size(), result_ + top * out + range.begin, out, traffic);
        }
      }
    });
  }

  void forward_by_panels() const {
    const Panels<T> panels(pixels);
    const Rows<T> a{operand_, out, weight_strides[0], in, weight_strides[1]};
    const int64_t total = batch * panels.count, tasks = std::min(total, threads_);
    parallel_tasks(runtime_, threads_, tasks, [&](int64_t task) {
      thread_local Scratch memory;
      T *const panel = memory.get<T>(kPanelVectors * kLanes<T> * in);
      const Range own = part(total, tasks, task);
      for (int64_t index = own.begin; index < own.end; ++index) {
        Traffic traffic{.active = true};
        if (index + 1 < own.end) {
          const int64_t n = (index + 1) / panels.count;
          const Range range = panels.column_range((index + 1) % panels.count);
          traffic.in.add(runs(input_ + n * in * pixels + range.begin, range.size(), in, pixels));
          traffic.in.add(runs(result_ + n * out * pixels + range.begin, range.size(), out, pixels));
          traffic.in.spread_over(a.steps());
        }
        const int64_t n = index / panels.count;
        const Range range = panels.column_range(index % panels.count);
        pack_panel(input_ + n * in * pixels + range.begin, in, pixels, range.size(), 1, panel);
        multiply(a, panel, range.size(), result_ + n * out * pixels + range.begin, pixels, traffic);
      }
    });
  }

  const adderops_runtime &runtime_;
  const T *input_, *operand_;
  T *result_;
  int64_t threads_;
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
