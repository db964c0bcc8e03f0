// The convolution of a band goes into a buffer in L1 or L2, which the Ghost operator's tiles read, and never
// reaches memory. The rows that two bands both read move to the top of the buffer, to be computed only once.
#include "cpu/ghost/module.h"

#include "cpu/ghost/output.h"

namespace adderops::ghost {
namespace {

// One task's bands.
template <class T> class ModuleTask {
public:
  ModuleTask(const Convolution<T> &conv, const Cheap<T> &cheap, const Maps<T> &input, const Maps<T> &residual,
             const Tiling &tiling, Walk<T> &walk)
      : panels_(conv.panels), cheap_(cheap), residual_(residual), walk_(walk), width_(cheap.input[3]),
        blocks_(panels_.vector_range(walk.columns)), carries_(tiling.cuts_samples()),
        product_(conv, input, walk.columns, walk.traffic), space_(cheap, walk.traffic) {
    const int64_t rows = std::min(cheap.input[2], tiling.most_rows() + cheap.kernel[0] - 1);
    // An odd number of vectors, so that planes fall on different sets of the caches.
    room_ = round_up(tiling.most_samples() * rows * width_, kLanes<T>) | kLanes<T>;
    memory_ = buffer_.get<T>(room_ * blocks_.size() * kLanes<T>);
  }

  // Panel by panel, with channels in the lanes.
  void by_pixels() {
    while (advance()) {
      product_.load({walk_.samples, fresh_});
      for (int64_t panel = walk_.columns.begin; panel < walk_.columns.end; ++panel) {
        const Range blocks = panels_.vector_range(panel);
        const int64_t pitch = blocks.size() * kLanes<T>;
        T *const start = memory_ + (carries_ ? blocks.begin - blocks_.begin : 0) * kLanes<T> * room_;
        product_.write_pixels(panel, carry(start, pitch), pitch);
        write(write_tile<T>, raw(start, blocks, 1, pitch), blocks);
      }
    }
  }

  // With pixels in the lanes.
  void by_planes() {
    while (advance()) {
      for (int64_t channel = 0; channel < blocks_.size() * kLanes<T>; ++channel)
        carry(memory_ + channel * room_, 1);
      const Maps<T> planes = raw(memory_, blocks_, room_, 1);
      product_.write_planes({walk_.samples, fresh_}, planes);
      if constexpr (sizeof(T) == 4)
        write(write_planes, planes, blocks_);
    }
  }

private:
  bool advance() {
    if (!walk_.next())
      return false;
    const Range before = std::exchange(rows_, cheap_.reach(walk_.rows));
    fresh_ = {walk_.rows.begin ? std::max(rows_.begin, before.end) : 0, rows_.end};
    dropped_ = rows_.begin - before.begin;
    return true;
  }

  // Moves up the rows that stay, and returns where the fresh ones go.
  T *carry(T *start, int64_t pitch) const {
    const int64_t kept = (fresh_.begin - rows_.begin) * width_ * pitch;
    if (kept)
      std::memmove(start, start + dropped_ * width_ * pitch, kept * sizeof(T));
    return start + kept;
  }

  Maps<T> raw(const T *start, Range blocks, int64_t channel, int64_t pixel) const {
    const int64_t row = width_ * pixel, sample = rows_.size() * row;
    return {start, sample, channel, pixel,
            -walk_.samples.begin * sample - blocks.begin * kLanes<T> * channel - rows_.begin * row};
  }

  template <class Write> void write(const Write &write_one, const Maps<T> &raw, Range blocks) {
    for (int64_t n = walk_.samples.begin; n < walk_.samples.end; ++n)
      for (int64_t block = blocks.begin; block < blocks.end; ++block)
        write_one(cheap_, raw, residual_, walk_.written, {n, block, walk_.rows}, space_);
  }

  const Panels<T> &panels_;
  const Cheap<T> &cheap_;
  const Maps<T> &residual_;
  Walk<T> &walk_;
  const int64_t width_;
  const Range blocks_;
  const bool carries_; // or else the panels can take turns in the same memory
  Product<T> product_;
  Workspace<T> space_;
  Buffer buffer_;
  T *memory_;
  int64_t room_;           // in pixels
  Range rows_{}, fresh_{}; // of the convolution: in the buffer, and still to compute
  int64_t dropped_ = 0;    // rows of the last band that this one does not read
};

template <class T>
void forward(const adderops_ghost_module &module, const adderops_ghost_module_tensors &all,
             const adderops_runtime &runtime) {
  const adderops_ghost_tensors &tensors = all.ghost;
  Buffer packed;
  const Cheap<T> cheap(module.ghost, packed);
  cheap.pack(tensors);
  const auto [batch, primary, height, width] = cheap.input;
  const int64_t depth = module.channels;
  const Convolution<T> conv{depth, height, width, {1, 1}, 1, Panels<T>(primary), {all.conv, 0, depth, 1}};
  run_module(
      conv, cheap,
      Maps<T>::dense(tensors.input, {batch, depth, height, width}, cheap.channels_last, module.input_dtype),
      cheap.maps(tensors.residual, cheap.output), cheap.maps(tensors.output, cheap.output), runtime);
}

} // namespace

template <class T>
void run_module(const Convolution<T> &conv, const Cheap<T> &cheap, const Maps<T> &input,
                const Maps<T> &residual, const Maps<T> &output, const adderops_runtime &runtime) {
  const Job second = cheap.job(cheap.output, false);
  Job job = conv.job(second.batch);
  job.bytes += output.sample * sizeof(T), job.work += second.work, job.unit = second.unit;
  job.least_rows = std::max(job.least_rows, second.least_rows);
  job.shared_rows = std::max(job.shared_rows, cheap.multiplier ? second.shared_rows : 1);
  const bool planes = conv.suits_planes(input) && suits_planes(cheap, input, residual, output);
  const Tiling tiling(job, runtime);
  tiling.run(Pass<T>{{input, residual}, output, conv.row_steps(planes) + output_steps(cheap, planes)},
             [&](Walk<T> &walk) {
               ModuleTask<T> task(conv, cheap, input, residual, tiling, walk);
               planes ? task.by_planes() : task.by_pixels();
             });
}

template void run_module(const Convolution<float> &, const Cheap<float> &, const Maps<float> &,
                         const Maps<float> &, const Maps<float> &, const adderops_runtime &);
template void run_module(const Convolution<double> &, const Cheap<double> &, const Maps<double> &,
                         const Maps<double> &, const Maps<double> &, const adderops_runtime &);

} // namespace adderops::ghost

const char *adderops_ghost_module_forward(const adderops_ghost_module *module,
                                          const adderops_ghost_module_tensors *tensors,
                                          const adderops_runtime *runtime) {
  using namespace adderops::ghost;
  return with_precision(module->ghost.dtype, [&]<class T>(T) { forward<T>(*module, *tensors, *runtime); });
}
