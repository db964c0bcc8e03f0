// The expanded forward pass and the input gradient with target channels in the lanes. Here the weights are
// packed and source values are broadcast from where they lie, so no lane is spent on a halo or on a map's
// last pixels.
//
// A tile's pixels are sorted into regions whose taps are either all padding or none. Padded taps then cost
// nothing, which on an 8 x 8 map is a sixth of the terms.
#include "filter_tiles.h"
#include "packed_filters.h"
#include "plan.h"

#ifdef __AVX512F__
namespace adderops {
namespace {

using namespace filter_tiles;

// Enough pixels to repay packing the weights, and few enough that their sums stay in the second-level cache.
constexpr int64_t kTilePixels = 768, kMinPixels = 128, kStagedElements = 1 << 18;
// Weights up to this many stay packed from tile to tile. Tiles can then be small enough that the lines of
// two, one in use and one on its way, fit that cache beside them.
constexpr int64_t kKeptWeights = 1 << 16, kStreamedElements = 1 << 16;
// Terms of a target between two visits to its sum: bounds both the rounding and the packed weights.
constexpr int64_t kChunkSteps = 512;
constexpr int64_t kMaxTaps = 49;

// The vectors of the widest register tile. The input gradient also holds x, and so has room for half as many.
constexpr int max_vectors(bool forward) { return forward ? 4 : 2; }

using RunJob = void (*)(const Job &);

using Stretch = Axis::Stretch;

struct Region {
  const Stretch &rows, &columns;
  Range pixels;
};

struct Workspace {
  Scratch source, held, out, weights, sums, pixels;
  std::vector<Region> regions;
  std::vector<bool> packed; // each block of `weights`
  Lookahead ahead;
};

class Pass {
public:
  Pass(const Call<float> &call, const Stencil &stencil, bool forward)
      : call_(call), stencil_(stencil), forward_(forward), rows_(stencil.rows.stretches()),
        columns_(stencil.columns.stretches()), group_blocks_(ceil_div(targets_, L * max_vectors(forward))) {}

  void run(RunJob run_job) const {
    const int64_t threads = call_.threads(forward_ ? 1 : 1.5), blocks = blocks_;
    Grid grid{{conv_.batch, stencil_.rows.targets, stencil_.columns.targets}, {}};
    const auto &[sizes, parts] = grid;
    int64_t pixels = std::max(kTilePixels / phases_, kMinPixels);
    // Each group reads only a little of every pixel, so a tile must stay in the cache for the others.
    if (keeps_weights_ && (far_ || conv_.groups > 1))
      pixels = std::clamp(kStreamedElements * sizes[0] * sizes[1] * sizes[2] / touched(), kMinPixels, pixels);
    if (!stencil_.source.channels_last())
      pixels = std::min(pixels, kStagedElements / stencil_.source.channels);
    pixels = std::min(pixels, ceil_div(sizes[0] * sizes[1] * sizes[2], ceil_div(threads, blocks)));
    const int64_t image = std::max(sizes[1] * sizes[2], stencil_.source.pixels() / 4);
    grid.parts[0] = ceil_div(sizes[0], std::max<int64_t>(1, pixels / image));
    grid.parts[1] = ceil_div(sizes[1], std::max<int64_t>(1, pixels / sizes[2]));
    grid.parts[2] = ceil_div(sizes[2], pixels);
    if (const int axis = parts[2] > 1 ? 2 : parts[1] > 1; grid.tiles() * blocks % threads)
      grid.parts[axis] = std::min(sizes[axis], round_up(parts[axis], threads));
    // A task is a run of (tile, block) pairs, so that the threads' shares differ by at most one.
    const int64_t pairs = grid.tiles() * blocks,
                  tasks = std::min(pairs, threads * std::clamp<int64_t>(pairs / blocks / threads / 2, 1, 4));
    parallel_tasks(call_.runtime, threads, tasks, [&](int64_t task) {
      thread_local Workspace work;
      work.packed.assign(blocks, false);
      for (Range rest = part(pairs, tasks, task); rest.size() > 0;) {
        const int64_t tile = rest.begin / blocks, end = std::min(rest.end, (tile + 1) * blocks);
        run_tile(work, run_job, grid.box(tile), {rest.begin - tile * blocks, end - tile * blocks},
                 end < rest.end ? grid.box(tile + 1) : Box{});
        rest.begin = end;
      }
    });
  }

private:
  int64_t touched() const {
    return conv_.output.elements(conv_.batch) + (forward_ ? 1 : 2) * conv_.input.elements(conv_.batch);
  }

  Range channels_of(int64_t block) const {
    const Range range = part(targets_, group_blocks_, block % group_blocks_, L);
    const int64_t first = block / group_blocks_ * targets_;
    return {first + range.begin, first + range.end};
  }

  void run_tile(Workspace &work, RunJob run_job, const Box &box, Range blocks, const Box &next) const {
    const int64_t sources = sources_,
                  chunk =
                      std::min(sources, round_up(ceil_div(kChunkSteps * phases_, conv_.weight.pixels()), L));
    const float *source_tensor = forward_ ? call_.input : call_.operand;
    const float *held_tensor = !forward_ ? call_.input : call_.epilogue ? call_.epilogue->residual : nullptr;
    const Staging source(stencil_.source, stencil_.source_box(box), {0, stencil_.source.channels});
    const float *all_groups = source.read(source_tensor, work.source);
    const int64_t chunks = ceil_div(sources, chunk),
                  pack_size = PackedFilters::size(conv_, round_up(channels_of(0).size(), L), chunk);
    float *packs = work.weights.get<float>((keeps_weights_ ? blocks_ * chunks : 1) * pack_size);
    work.ahead.clear();
    if (far_ && next.images.size() > 0) {
      work.ahead.add(source_tensor, stencil_.source, stencil_.source_box(next),
                     {0, stencil_.source.channels});
      for (const float *tensor : {held_tensor, static_cast<const float *>(call_.result)})
        work.ahead.add(tensor, stencil_.target, stencil_.target_box(next), {0, stencil_.target.channels});
      work.ahead.pace(box.images.size() * box.rows.size() * box.columns.size() * phases_ * chunks *
                      blocks.size());
    }
    const Pixel *pixels = nullptr;
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range channels = channels_of(block);
      const int64_t group = block / group_blocks_;
      const float *values = all_groups + group * sources;
      const Staging target(stencil_.target, stencil_.target_box(box), channels);
      // A list holds the window sums of one group, and the offsets for one width of staging.
      if (!pixels || (forward_ && block % group_blocks_ == 0) ||
          (!stencil_.target.channels_last() && channels.size() != channels_of(block - 1).size()))
        pixels = list_pixels(work, box, source, values, target);
      const float *held = target.read(held_tensor, work.held);
      float *out = target.writable(call_.result, work.out);
      Epilogue<float> epilogue{};
      if (call_.epilogue)
        epilogue = {call_.epilogue->scale + channels.begin, call_.epilogue->shift + channels.begin, held,
                    call_.epilogue->activation};

      for (int64_t c = 0; c < sources; c += chunk) {
        const int64_t count = std::min(chunk, sources - c);
        PackedFilters filters(
            call_, forward_, group, {channels.begin - group * targets_, channels.end - group * targets_},
            {c, c + count}, packs + (keeps_weights_ ? block * chunks + c / chunk : 0) * pack_size);
        if (!work.packed[block])
          filters.pack();
        for (const Region &region : work.regions) {
          Read reads[kMaxTaps];
          uint64_t inside = 0;
          const int64_t size = list_reads(region, source, filters, count, reads, inside);
          alignas(kCacheLine) float constant[4 * L] = {};
          if (forward_ && c == 0 && call_.operand)
            std::copy_n(call_.operand + channels.begin, channels.size(), constant);
          if (forward_)
            filters.add_constants(inside, constant);
          run_job({{pixels + region.pixels.begin, pixels + region.pixels.end},
                   {reads, reads + size},
                   values + c,
                   filters.data(),
                   held,
                   out,
                   channels.size(),
                   c == 0,
                   c + count == sources,
                   constant,
                   call_.epilogue ? &epilogue : nullptr,
                   work.ahead});
        }
      }
      work.packed[block] = keeps_weights_;
      target.write_back(out, call_.result);
    }
  }

  const Pixel *list_pixels(Workspace &work, const Box &box, const Staging &source, const float *values,
                           const Staging &target) const {
    const Axis &y = stencil_.rows, &x = stencil_.columns;
    const int64_t pitch = x.reach(box.columns).size() + L;
    const float *sums = forward_ ? sum_windows(work.sums, box, source, values, pitch) : nullptr;
    Pixel *first = work.pixels.get<Pixel>(box.images.size() * box.rows.size() * box.columns.size() * phases_),
          *pixel = first;
    const auto within = [](Range a, Range b) {
      return Range{std::max(a.begin, b.begin), std::min(a.end, b.end)};
    };
    const int64_t source_step = x.source_step * source.stride(1),
                  target_step = x.target_step * target.stride(1);
    work.regions.clear();
    for (const Stretch &rows : rows_)
      for (const Stretch &columns : columns_) {
        const Range r = within(rows.targets, box.rows), q = within(columns.targets, box.columns);
        if (r.size() <= 0 || q.size() <= 0)
          continue;
        const int64_t begin = pixel - first;
        for (int64_t n = box.images.begin; n < box.images.end; ++n)
          for (int64_t row = r.begin; row < r.end; ++row) {
            const int64_t from = source.offset(n, row * y.source_step, q.begin * x.source_step);
            const int64_t to =
                target.offset(n, y.target(*rows.phase, row), x.target(*columns.phase, q.begin));
            const int64_t line = ((n - box.images.begin) * box.rows.size() + row - box.rows.begin) * pitch +
                                 (q.begin - box.columns.begin) * x.source_step;
            for (int64_t i = 0, step = x.source_step; i < q.size(); ++i)
              *pixel++ = {int32_t(from + i * source_step), int32_t(to + i * target_step),
                          sums ? sums[line + i * step] : 0};
          }
        work.regions.push_back({rows, columns, {begin, pixel - first}});
      }
    return first;
  }

  // The sum of x over the window at every source column, in lines of `pitch` for each image and target row.
  const float *sum_windows(Scratch &memory, const Box &box, const Staging &source, const float *values,
                           int64_t pitch) const {
    const Axis &y = stencil_.rows, &x = stencil_.columns;
    const Range rows = y.reach(box.rows), columns = x.reach(box.columns);
    const Box inside = stencil_.source_box(box);
    const int64_t channels = sources_, step = source.stride(1);
    float *plane = memory.get<float>((rows.size() + box.images.size() * box.rows.size()) * pitch),
          *sums = plane + rows.size() * pitch, *line = sums;
    std::fill(plane, sums, 0.f);
    for (int64_t n = box.images.begin; n < box.images.end; ++n) {
      for (int64_t r = inside.rows.begin; r < inside.rows.end; ++r)
        for (int64_t q = inside.columns.begin; q < inside.columns.end; q += L) {
          const int64_t count = std::min<int64_t>(L, inside.columns.end - q);
          const float *from = values + source.offset(n, r, q);
          Vec<float> totals[L] = {};
          for (int64_t c = 0; c < channels; c += L) {
            ADDEROPS_UNROLL
            for (int p = 0; p < L; ++p)
              if (p < count)
                totals[p] += load_first(from + p * step + c, std::min<int64_t>(L, channels - c));
          }
          store(plane + (r - rows.begin) * pitch + q - columns.begin, sum_each(totals));
        }
      for (int64_t r = box.rows.begin; r < box.rows.end; ++r, line += pitch)
        for (int64_t q = 0; q <= (box.columns.size() - 1) * x.source_step; q += L) {
          Vec<float> total{};
          for (const Axis::Tap &i : y.phases[0].taps)
            for (const Axis::Tap &j : x.phases[0].taps)
              total += load(plane + (r * y.source_step + i.offset - rows.begin) * pitch +
                            box.columns.begin * x.source_step + j.offset - columns.begin + q);
          store(line + q, total);
        }
    }
    return sums;
  }

  // Also sets a bit of `inside` for each tap that is read.
  static int64_t list_reads(const Region &region, const Staging &source, const PackedFilters &filters,
                            int64_t count, Read *reads, uint64_t &inside) {
    int64_t size = 0;
    for (const Axis::Tap &i : region.rows.taps)
      for (const Axis::Tap &j : region.columns.taps) {
        const int64_t tap = filters.tap(i, j);
        inside |= uint64_t(1) << tap;
        const Read read{i.offset * source.stride(0) + j.offset * source.stride(1), tap * count, count};
        Read *last = size ? reads + size - 1 : nullptr;
        if (last && last->source + last->count == read.source && last->row + last->count == read.row)
          last->count += count;
        else
          reads[size++] = read;
      }
    return size;
  }

  const Call<float> &call_;
  const Stencil &stencil_;
  const bool forward_;
  const Conv &conv_ = call_.conv;
  const std::vector<Stretch> rows_, columns_;
  const bool far_ = Lookahead::pays(conv_, sizeof(float));
  const bool keeps_weights_ =
      conv_.output.channels * conv_.window <= kKeptWeights * (conv_.groups > 1 ? 2 : 1);
  const int64_t sources_ = stencil_.source.channels / conv_.groups,
                targets_ = stencil_.target.channels / conv_.groups;
  const int64_t group_blocks_, blocks_ = conv_.groups * group_blocks_; // of target channels
  const int64_t phases_ = stencil_.rows.phases.size() * stencil_.columns.phases.size();
};

template <class Term> void run(const Call<float> &call, const Stencil &stencil) {
  Pass(call, stencil, Term::kForward).run(run_job<Term, max_vectors(Term::kForward)>);
}

} // namespace

bool FilterLanes::suits(const Conv &conv, bool forward) {
  const Image &source = forward ? conv.input : conv.output, &target = forward ? conv.output : conv.input;
  const bool in_place = source.channels_last() && target.channels_last(),
             pointwise = conv.weight.pixels() == 1;
  // Every input pixel has a phase, and a tile reads few pixels that are not under it.
  for (int axis : {0, 1}) {
    const int64_t kernel = conv.weight.size[axis], stride = conv.stride[axis], dilation = conv.dilation[axis];
    if (stride > std::min({kernel, conv.input.size[axis], int64_t(2)}) || dilation > (stride > 1 ? 1 : 8) ||
        2 * conv.padding[axis] > kernel * dilation)
      return false;
  }
  // Offsets within a tile are 32-bit, and channels are summed in one go.
  const auto moderate = [](const Image &image) {
    return image.channels <= 4096 && image.elements(1) < (1 << 28);
  };
  // A single vector needs a load for every term. A forward pass makes up for that only where pixel lanes
  // would pack much for their arithmetic.
  const int64_t sources = source.channels / conv.groups, targets = target.channels / conv.groups;
  const bool packs_much = pointwise || (conv.stride[0] * conv.stride[1] > 1 && sources >= L);
  const int64_t fewest = forward && !packs_much ? L : L / 2;
  // Narrow groups that start in the middle of a cache line would load and store across two.
  if (conv.groups > 1 && targets % L && targets < 4 * L)
    return false;
  // Pixel lanes would try every tap of the input gradient on every pixel.
  const double saved =
      forward ? 1 : 1.0 * conv.input.pixels() / (conv.stride[0] * conv.stride[1] * conv.output.pixels());
  const double filled = saved * targets / round_up(targets, L);
  // Large contiguous maps fill pixel lanes well, and would have to be transposed for these.
  return (in_place || conv.output.pixels() <= (conv.groups > 1 ? 64 : 1024)) &&
         conv.weight.pixels() <= kMaxTaps && moderate(source) && moderate(target) && targets > fewest &&
         filled >= (in_place && pointwise ? 0.7 : 0.85);
}

void FilterLanes::forward(const Call<float> &call) {
  with_ports<float>(
      [&](auto on_fma) { run<AsForward<Minimum<float, on_fma>>>(call, Stencil::of_output(call.conv)); });
}

void FilterLanes::input_grad(const Call<float> &call) {
  with_input_grad<float>(call.sign, [&]<class Term>(Term) { run<Term>(call, Stencil::of_input(call.conv)); });
}

} // namespace adderops
#endif
