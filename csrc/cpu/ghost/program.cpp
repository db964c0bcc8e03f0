// Runs a fused Ghost program (adderops/backends/ghost_program.py) in one call, on channels-last maps.
//
// With enough samples each thread takes a few through all the steps, so the maps stay in its caches and the
// threads never meet. Otherwise the threads share each step, by rows where the maps are tall and by channels
// where they are small. A module's convolution goes a panel and a band at a time into a buffer in L1 or L2,
// which the Ghost operator's tiles read.
#include <span>

#include "cpu/ghost/cheap.h"
#include "cpu/ghost/matmul.h"

namespace adderops::ghost {
namespace {

// A panel's band of raw convolution output: a quarter of a small L2.
constexpr int64_t kBandBytes = 128 << 10;
// The maps of the samples that go through the steps together, so that they share the weights' way into L2.
constexpr int64_t kGroupBytes = 512 << 10;
// Below this a thread would recompute too many of its neighbours' rows.
constexpr int64_t kLeastRows = 6;
// Vector operations worth waking a thread for: a few microseconds.
constexpr int64_t kThreadWork = 8 << 10;
// A product of up to this many rows takes little longer than its weights do to arrive from L3.
constexpr int64_t kFewRows = 256;
// A thread keeps the maps' memory between calls up to this size.
constexpr int64_t kKeptBytes = 64 << 20;

int64_t conv_depth(const adderops_ghost_step &step) { return step.conv[0] * step.conv[1] * step.input[0]; }

// The Ghost operator of a step, and where its packed convolution follows.
template <class T> struct Packed {
  Cheap<T> cheap;
  T *panels;

  Packed(const adderops_ghost_step &step, int64_t batch, void *packed)
      : cheap(geometry(step, batch), start(step, packed)), panels(start(step, packed) + cheap.packed_size()) {
  }

private:
  static T *start(const adderops_ghost_step &step, void *packed) {
    return static_cast<T *>(packed) + step.packed;
  }
  static adderops_ghost geometry(const adderops_ghost_step &step, int64_t batch) {
    const bool module = step.kind == ADDEROPS_STEP_MODULE;
    const int64_t *size = module ? step.output : step.input;
    return {.input = {batch, step.primary, size[1], size[2]},
            .output = {batch, step.output[0], step.output[1], step.output[2]},
            .multiplier = step.multiplier,
            .kernel = {step.kernel[0], step.kernel[1]},
            .stride = module ? 1 : step.stride,
            .keep = module,
            .activation = step.activation,
            .channels_last = 1,
            .dtype = 0,
            .batch_statistics = {},
            .eps = {}};
  }
};

template <class T> void pack(const adderops_ghost_step &step, const adderops_ghost_program_tensors &tensors) {
  if (step.kind != ADDEROPS_STEP_MODULE && step.kind != ADDEROPS_STEP_DEPTHWISE)
    return;
  const Packed<T> packed(step, 1, tensors.packed);
  const Cheap<T> &cheap = packed.cheap;
  const T *fine = static_cast<const T *>(tensors.fine);
  cheap.pack_weights(fine + step.fine[1]);
  cheap.pack_norm(0, {nullptr, cheap.keep ? fine + step.fine[0] : nullptr, nullptr, nullptr});
  cheap.pack_norm(1, {nullptr, fine + step.fine[2], nullptr, nullptr});
  const Panels<T> panels(step.primary);
  const int64_t depth = conv_depth(step);
  for (int64_t panel = 0; cheap.keep && panel < panels.count; ++panel) {
    const Range columns = panels.column_range(panel);
    pack_panel(static_cast<const T *>(tensors.dense) + step.dense + columns.begin * depth, depth, 1,
               columns.size(), depth, packed.panels + columns.begin * depth);
  }
}

// Takes a group of samples through the steps.
template <class T> class Runner {
  using V = Vec<T>;

public:
  Runner(const adderops_ghost_program &program, const adderops_ghost_program_tensors &tensors, Range samples,
         T *arena, int64_t threads, const adderops_runtime &runtime)
      : program_(program), tensors_(tensors), runtime_(runtime), first_(samples.begin),
        batch_(samples.size()), threads_(threads), arena_(arena) {}

  void run() const {
    for (const adderops_ghost_step &step : std::span(tensors_.steps, program_.steps)) {
      const Maps<T> source = maps(step.source, step.input), target = maps(step.target, step.output);
      const Maps<T> other = maps(step.other, step.other_size);
      if (step.kind == ADDEROPS_STEP_MODULE)
        module(step, source, other, target);
      else if (step.kind == ADDEROPS_STEP_DEPTHWISE)
        depthwise(step, source, target);
      else if (step.kind == ADDEROPS_STEP_MEAN)
        mean(step, source, target);
      else if (step.kind == ADDEROPS_STEP_HALVE)
        halve(step, source, target);
      else
        gate(step, source, other, target);
    }
  }

private:
  Maps<T> maps(int64_t place, const int64_t (&size)[3]) const {
    const int64_t sizes[4] = {batch_, size[0], size[1], size[2]};
    if (place >= 0)
      return Maps<T>::dense(arena_ + place * batch_, sizes, true);
    if (place == ADDEROPS_PLACE_NONE)
      return {};
    const bool input = place == ADDEROPS_PLACE_INPUT;
    Maps<T> result =
        Maps<T>::dense(input ? tensors_.input : tensors_.output, sizes, !input || program_.channels_last);
    result.offset = first_ * result.sample;
    return result;
  }

  // Calls body(samples, rows, columns) for each thread's share, given the vector operations of a sample.
  template <class Body>
  void share(int64_t batch, int64_t height, int64_t columns, int64_t work, const Body &body) const {
    const int64_t threads = std::clamp<int64_t>(batch * work / kThreadWork, 1, threads_);
    const int64_t by_sample = std::min(batch, threads);
    const int64_t by_row =
        std::clamp<int64_t>(columns > 1 ? height / kLeastRows : height, 1, threads / by_sample);
    const int64_t by_column = std::min(columns, threads / by_sample / by_row);
    parallel_tasks(runtime_, threads, by_sample * by_row * by_column, [&](int64_t task) {
      body(part(batch, by_sample, task / by_column / by_row), part(height, by_row, task / by_column % by_row),
           part(columns, by_column, task % by_column));
    });
  }

  void module(adderops_ghost_step step, const Maps<T> &source, const Maps<T> &residual,
              const Maps<T> &target) const {
    const bool pointwise = step.conv[0] * step.conv[1] * step.stride == 1;
    int64_t batch = batch_;
    if (pointwise && !step.multiplier && step.output[1] * step.output[2] == 1)
      step.input[2] = step.output[2] = std::exchange(batch, 1); // single pixels make one row
    const Packed<T> packed(step, batch, tensors_.packed);
    const Cheap<T> &cheap = packed.cheap;
    const Panels<T> panels(step.primary);
    const int64_t height = step.output[1], width = step.output[2], depth = conv_depth(step);
    const int64_t row_bytes = width * ceil_div(panels.vectors, panels.count) * kVectorBytes;
    const int64_t band_rows = std::max(kBandBytes / row_bytes, 4 * step.kernel[0]);
    // A lone row waits for its weights, as long as a whole tile of rows takes.
    const int64_t work =
        std::max<int64_t>(height * width, kTileRows) * panels.vectors * (depth + cheap.taps());
    share(batch, height, panels.count, work, [&](Range samples, Range own_rows, Range own_panels) {
      thread_local Scratch raw_memory, padded_memory;
      Workspace<T> space(cheap);
      const int64_t bands = ceil_div(own_rows.size(), band_rows);
      for (int64_t band = 0; band < bands; ++band) {
        Range rows = part(own_rows.size(), bands, band);
        rows.begin += own_rows.begin, rows.end += own_rows.begin;
        const Range needed = cheap.reach(rows);
        for (int64_t panel = own_panels.begin; panel < own_panels.end; ++panel) {
          const Range blocks = panels.vector_range(panel);
          const int64_t pitch = blocks.size() * kLanes<T>;
          const T *weights = packed.panels + blocks.begin * kLanes<T> * depth;
          T *raw = raw_memory.get<T>(needed.size() * width * pitch);
          const Maps<T> band_maps{raw, 0, 1, pitch, -needed.begin * width * pitch - blocks.begin * kLanes<T>};
          for (int64_t n = samples.begin; n < samples.end; ++n) {

            if (pointwise) {
              const Rows<T> a{source.at(n, 0, needed.begin * width), needed.size() * width, depth, depth};
              // The weights that come next, and what is not in the arena, are the likeliest to be far away.
              Traffic traffic{.active = true};
              if (a.count <= kFewRows && n == samples.begin)
                traffic.in.add(runs(weights + pitch * depth, pitch * depth));
              const auto add_share = [&](const Maps<T> &maps, int64_t first, int64_t count) {
                const Range own = part(count * maps.pixel, panels.count, panel);
                traffic.in.add(runs(maps.at(n, 0, first) + own.begin, own.size()));
              };
              if (step.source == ADDEROPS_PLACE_INPUT &&
                  (rows.end < height || first_ + n + 1 < program_.batch))
                add_share(source, rows.end * width, rows.size() * width);
              if (step.target == ADDEROPS_PLACE_OUTPUT)
                add_share(target, rows.begin * width, rows.size() * width);
              traffic.in.spread_over(a.steps());
              multiply(a, weights, pitch, raw, pitch, traffic);
            } else {
              convolve(step, source, n, needed, weights, pitch, raw, padded_memory);
            }
            for (int64_t block = blocks.begin; block < blocks.end; ++block)
              write_tile(cheap, band_maps, residual, target, {n, block, rows}, space);
          }
        }
      }
    });
  }

  // In a zero-padded channels-last copy of the input rows, each row of a window is one segment of a product.
  static void convolve(const adderops_ghost_step &step, const Maps<T> &source, int64_t n, Range rows,
                       const T *weights, int64_t pitch, T *raw, Scratch &memory) {
    const int64_t channels = step.input[0], height = step.input[1], width = step.input[2],
                  stride = step.stride;
    const int64_t margin = step.conv[1] / 2 * channels, length = width * channels + 2 * margin;
    const int64_t top = rows.begin * stride - step.conv[0] / 2,
                  count = (rows.size() - 1) * stride + step.conv[0];
    T *padded = memory.get<T>(count * length);
    for (int64_t i = 0; i < count; ++i) {
      T *to = padded + i * length;
      if (top + i < 0 || top + i >= height) {
        std::fill_n(to, length, T(0));
        continue;
      }
      std::fill_n(to, margin, T(0));
      std::fill_n(to + length - margin, margin, T(0));
      interleave(source.at(n, 0, (top + i) * width), source.channel, channels, width, to + margin);
    }
    Traffic idle;
    for (int64_t h = 0; h < rows.size(); ++h) {
      const Rows<T> windows{padded + h * stride * length,
                            step.output[2],
                            stride * channels,
                            step.conv[1] * channels,
                            1,
                            step.conv[0],
                            length};
      multiply(windows, weights, pitch, raw + h * step.output[2] * pitch, pitch, idle);
    }
  }

  static void interleave(const T *__restrict from, int64_t plane, int64_t channels, int64_t width,
                         T *__restrict to) {
    const auto copy = [&](auto count) {
      for (int64_t w = 0; w < width; ++w)
        for (int64_t c = 0; c < count; ++c)
          to[w * count + c] = from[c * plane + w];
    };
    if (plane == 1)
      std::copy_n(from, width * channels, to);
    else if (channels == 3)
      copy(Int<3>{}); // images; a constant lets the compiler use shuffles
    else
      copy(channels);
  }

  void depthwise(const adderops_ghost_step &step, const Maps<T> &source, const Maps<T> &target) const {
    const Cheap<T> cheap = Packed<T>(step, batch_, tensors_.packed).cheap;
    const int64_t work = step.output[1] * step.output[2] * cheap.blocks() * (cheap.taps() + 16);
    const int64_t band_rows =
        std::max(kBandBytes / (step.input[0] * step.input[2] * int64_t(sizeof(T))), step.kernel[0]);
    share(batch_, step.output[1], cheap.blocks(), work, [&](Range samples, Range rows, Range blocks) {
      Workspace<T> space(cheap);
      for (int64_t n = samples.begin; n < samples.end; ++n)
        for (int64_t top = rows.begin; top < rows.end; top += band_rows)
          for (int64_t block = blocks.begin; block < blocks.end; ++block)
            write_tile(cheap, source, {}, target, {n, block, {top, std::min(rows.end, top + band_rows)}},
                       space);
    });
  }

  static Pixels<T> pixels(const Maps<T> &maps, int64_t n, int64_t block, int64_t first) {
    const int64_t channel = block * kLanes<T>;
    return {maps.at(n, channel, first), maps.pixel, std::min<int64_t>(kLanes<T>, maps.pixel - channel)};
  }

  void mean(const adderops_ghost_step &step, const Maps<T> &source, const Maps<T> &target) const {
    const int64_t blocks = ceil_div(step.input[0], kLanes<T>), height = step.input[1], width = step.input[2];
    share(batch_, 1, blocks, 4 * blocks * height * width, [&](Range samples, Range, Range own) {
      for (int64_t n = samples.begin; n < samples.end; ++n)
        for (int64_t block = own.begin; block < own.end; ++block) {
          V total{};
          for (int64_t h = 0; h < height; ++h) {
            const Pixels<T> row = pixels(source, n, block, h * width);
            V row_total{};
            for (int64_t w = 0; w < width; ++w)
              row_total += row[w];
            total += row_total;
          }
          pixels(target, n, block, 0).set(0, total / T(height * width));
        }
    });
  }

  // Calls body(sample, row, block) for the whole output.
  template <class Body> void each_row(const adderops_ghost_step &step, const Body &body) const {
    const int64_t blocks = ceil_div(step.output[0], kLanes<T>),
                  work = 4 * blocks * step.input[1] * step.input[2];
    share(batch_, step.output[1], blocks, work, [&](Range samples, Range rows, Range own) {
      for (int64_t n = samples.begin; n < samples.end; ++n)
        for (int64_t h = rows.begin; h < rows.end; ++h)
          for (int64_t block = own.begin; block < own.end; ++block)
            body(n, h, block);
    });
  }

  void halve(const adderops_ghost_step &step, const Maps<T> &source, const Maps<T> &target) const {
    each_row(step, [&](int64_t n, int64_t h, int64_t block) {
      const int64_t wide = step.input[2], narrow = step.output[2];
      const Pixels<T> from = pixels(source, n, block, 2 * h * wide),
                      to = pixels(target, n, block, h * narrow);
      for (int64_t w = 0; w < narrow; ++w)
        to.set(w, (from[2 * w] + from[2 * w + 1] + from[wide + 2 * w] + from[wide + 2 * w + 1]) * T(0.25));
    });
  }

  void gate(const adderops_ghost_step &step, const Maps<T> &source, const Maps<T> &gates,
            const Maps<T> &target) const {
    // The source of nearest-neighbour resizing, rounded as torch rounds it.
    const auto nearest = [&](int axis) {
      return [size = step.other_size[axis], scale = float(step.other_size[axis]) / step.output[axis]](
                 int64_t i) { return std::min(int64_t(i * scale), size - 1); };
    };
    const auto row_of = nearest(1), column_of = nearest(2);
    const Gated<T> function{step.activation == ADDEROPS_HARDSWISH};
    each_row(step, [&](int64_t n, int64_t h, int64_t block) {
      const int64_t width = step.output[2];
      const Pixels<T> from = pixels(source, n, block, h * width), to = pixels(target, n, block, h * width);
      const Pixels<T> raw = pixels(gates, n, block, row_of(h) * step.other_size[2]);
      const bool single = step.other_size[2] == 1;
      V factor = function.gate(raw[0]);
      for (int64_t w = 0, column = 0; w < width; ++w) {
        if (!single && column_of(w) != column)
          factor = function.gate(raw[column = column_of(w)]);
        to.set(w, from[w] * factor);
      }
    });
  }

  const adderops_ghost_program &program_;
  const adderops_ghost_program_tensors &tensors_;
  const adderops_runtime &runtime_;
  const int64_t first_, batch_, threads_;
  T *const arena_;
};

template <class T>
void run(const adderops_ghost_program &program, const adderops_ghost_program_tensors &tensors,
         const adderops_runtime &runtime) {
  const int64_t batch = program.batch, threads = runtime.threads;
  const int64_t sample_bytes = std::max<int64_t>(1, program.arena * sizeof(T));
  const int64_t *size = tensors.steps[program.steps - 1].output;
  prefer_huge_pages(tensors.output, batch * size[0] * size[1] * size[2] * sizeof(T));
  const bool apart = batch % threads == 0 || batch > 4 * threads; // at most a fifth of the time idle
  const int64_t group = std::max<int64_t>(1, kGroupBytes / sample_bytes) * (apart ? 1 : threads);
  const int64_t groups = std::min(batch, round_up(ceil_div(batch, group), apart ? threads : 1));
  parallel_tasks(runtime, apart ? threads : 1, groups, [&](int64_t index) {
    const Range samples = part(batch, groups, index);
    thread_local Scratch kept;
    Scratch passing;
    T *arena =
        (samples.size() * sample_bytes <= kKeptBytes ? kept : passing).get<T>(samples.size() * program.arena);
    Runner<T>(program, tensors, samples, arena, apart ? 1 : threads, runtime).run();
  });
}

} // namespace
} // namespace adderops::ghost

const char *adderops_ghost_program_pack(const adderops_ghost_program *program,
                                        const adderops_ghost_program_tensors *tensors,
                                        const adderops_runtime *) {
  return adderops::dispatch(program->dtype, [&]<class T>(T) {
    for (const adderops_ghost_step &step : std::span(tensors->steps, program->steps))
      adderops::ghost::pack<T>(step, *tensors);
  });
}

const char *adderops_ghost_program_run(const adderops_ghost_program *program,
                                       const adderops_ghost_program_tensors *tensors,
                                       const adderops_runtime *runtime) {
  return adderops::dispatch(program->dtype,
                            [&]<class T>(T) { adderops::ghost::run<T>(*program, *tensors, *runtime); });
}
