// The forward pass and the input gradient of channels-last layers with few target channels in a group. The
// lanes hold source channels, read in place, and are summed at the end.
//
// A register tile holds a few pixels by a few target channels. Each step loads one vector of weights a
// channel, and one of the source a pixel.
#include "blocks.h"
#include "epilogue.h"
#include "terms.h"
#include "window_walk.h"

namespace adderops {
namespace {

// A lane adds up at most this many terms, which bounds rounding.
constexpr int64_t kMaxVectors = 512;
constexpr int tile_pixels(int rows) { return std::min(8, (kRegisters == 32 ? 12 : 8) / rows); }

// One phase of one group.
template <class T> struct Job {
  std::span<const Pixel> pixels;
  std::span<const int64_t> whole,
      partial; // the offsets of full vectors, and of each tap's last if that is not
  int64_t sources, targets;
  const T *source;
  const T *weights; // as [vector][target][lane] in that order, with zeros past the last source
  const T *operand; // the bias or null, or x
  T *out;
  int64_t channel_stride;
};

// A short last tile repeats its last pixel.
template <class Term, int R, class T>
__attribute__((noinline)) void register_tile(const Job<T> &job, int64_t first, int64_t row) {
  constexpr int L = kLanes<T>, P = tile_pixels(R);
  const Term term;
  const int64_t count = std::min<int64_t>(P, job.pixels.size() - first);
  const Pixel *pixels = job.pixels.data() + first;
  const T *from[P];
  Vec<T> sums[ceil_div(P * R, L)][L] = {}, x[P * R] = {};
  ADDEROPS_UNROLL
  for (int p = 0; p < P; ++p) {
    const Pixel &pixel = pixels[std::min<int64_t>(p, count - 1)];
    from[p] = opaque(job.source + pixel.source);
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r)
      if constexpr (!Term::kForward)
        x[p * R + r] = splat(job.operand[pixel.target + (row + r) * job.channel_stride]);
  }
  const T *weights = job.weights + row * L;
  const int64_t rest = job.sources % L, weight_step = job.targets * L;
  const auto step = [&](int64_t at, auto load_source) __attribute__((always_inline)) {
    Vec<T> w[R];
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r)
      w[r] = opaque(load(weights + r * L));
    ADDEROPS_UNROLL
    for (int p = 0; p < P; ++p) {
      const Vec<T> value = opaque(load_source(from[p] + at));
      ADDEROPS_UNROLL
      for (int r = 0; r < R; ++r) {
        Vec<T> &sum = sums[(p * R + r) / L][(p * R + r) % L];
        sum = term(p * R + r, sum, value, w[r], x[p * R + r]);
      }
    }
    weights += weight_step;
  };
  for (const int64_t at : job.whole)
    step(at, [](const T *values) { return load(values); });
  for (const int64_t at : job.partial)
    step(at, [rest](const T *values) { return load_first(values, rest); });
  T totals[round_up(P * R, L)];
  ADDEROPS_UNROLL
  for (int i = 0; i < P * R; i += L)
    store(totals + i, sum_each(sums[i / L]));
  ADDEROPS_UNROLL
  for (int r = 0; r < R; ++r) {
    const T bias = Term::kForward && job.operand ? job.operand[row + r] : 0;
    T *out = job.out + (row + r) * job.channel_stride;
    for (int64_t p = 0; p < count; ++p)
      out[pixels[p].target] = Term::kForward ? bias - totals[p * R + r] : totals[p * R + r];
  }
}

template <class Term, class T> void run_job(const Job<T> &job, Lookahead &ahead) {
  in_even_blocks<4, 3, 2, 1>(job.targets, [&]<int R>(Int<R>, int64_t row) {
    for (int64_t first = 0; first < std::ssize(job.pixels); first += tile_pixels(R)) {
      ahead.advance(tile_pixels(R) * R * (job.whole.size() + job.partial.size()));
      register_tile<Term, R>(job, first, row);
    }
  });
}

// Calls body(row phase, column phase, group), in the order of the packed weights.
template <class Body> void each_job(const Stencil &stencil, int64_t groups, const Body &body) {
  for (const Axis::Phase &rows : stencil.rows.phases)
    for (const Axis::Phase &columns : stencil.columns.phases)
      for (int64_t group = 0; group < groups; ++group)
        body(rows, columns, group);
}

// Calls body(row tap, column tap, first source channel) for the full vectors, and then for the others.
template <class T, class Body>
void each_vector(const Axis::Phase &rows, const Axis::Phase &columns, int64_t sources, const Body &body) {
  const int64_t whole = sources / kLanes<T> * kLanes<T>;
  for (const Range range : {Range{0, whole}, Range{whole, sources}})
    for (const Axis::Tap &i : rows.taps)
      for (const Axis::Tap &j : columns.taps)
        for (int64_t s = range.begin; s < range.end; s += kLanes<T>)
          body(i, j, s);
}

template <class T> const T *pack_weights(const Call<T> &call, const Stencil &stencil, Scratch &memory) {
  constexpr int64_t L = kLanes<T>;
  const Conv &conv = call.conv;
  const int64_t sources = stencil.source.channels / conv.groups,
                targets = stencil.target.channels / conv.groups;
  const auto [source_stride, target_stride] = stencil.weight_strides(conv);
  T *packed = memory.get<T>(stencil.target.channels * conv.weight.pixels() * round_up(sources, L)),
    *to = packed;
  each_job(stencil, conv.groups, [&](const Axis::Phase &rows, const Axis::Phase &columns, int64_t group) {
    each_vector<T>(rows, columns, sources, [&](const Axis::Tap &i, const Axis::Tap &j, int64_t s) {
      for (int64_t t = 0; t < targets; ++t, to += L) {
        const T *from = call.weight + group * conv.out_channels * conv.window + i.weight + j.weight +
                        t * target_stride + s * source_stride;
        const int64_t lanes = std::min(L, sources - s);
        store(to, source_stride == 1 ? load_first(from, lanes) : Vec<T>{});
        for (int64_t lane = 0; source_stride != 1 && lane < lanes; ++lane)
          to[lane] = from[lane * source_stride];
      }
    });
  });
  return packed;
}

template <class T> using RunJob = void (*)(const Job<T> &, Lookahead &);

// Returns false, having done nothing, if pixel lanes would be faster.
template <class T> bool run(const Call<T> &call, const Stencil &stencil, bool forward, RunJob<T> run_job) {
  constexpr int64_t L = kLanes<T>, kMinPixels = 64; // to repay packing the weights
  const Conv &conv = call.conv;
  const int64_t sources = stencil.source.channels / conv.groups,
                targets = stencil.target.channels / conv.groups;
  const int64_t taps = conv.weight.pixels(), vectors = ceil_div(sources, L),
                phases = stencil.rows.phases.size() * stencil.columns.phases.size();
  if (!stencil.source.channels_last() || targets >= L || taps * vectors > kMaxVectors * phases ||
      conv.batch * stencil.rows.targets * stencil.columns.targets < kMinPixels)
    return false;
  const int64_t threads = call.threads(2 + 4.0 / targets);
  const WindowWalk<T> walk(conv, stencil, forward ? call.input : call.operand, 4 * threads);
  // Rough cycles for one group of one pixel. Few rows leave pixel lanes bound by unaligned loads.
  const double term = targets == 1             ? 1.2
                      : forward && targets > 3 ? 0.65
                                               : 0.85,
               own = stencil.source.channels % L ? 1 : 0.8,
               transposed = 1.0 * stencil.source.pixels() / (stencil.rows.targets * stencil.columns.targets);
  if (!(targets * (own * taps * vectors + 3 * phases) + walk.copy_cycles() / conv.groups <
        (term * targets * taps * sources / L + 9 * transposed * sources / L)))
    return false;

  thread_local Scratch memory;
  const T *packed = pack_weights(call, stencil, memory);
  parallel_tasks(call.runtime, threads, walk.tiles(), [&](int64_t index) {
    thread_local typename WindowWalk<T>::Workspace work;
    thread_local std::vector<int64_t> offsets;
    const typename WindowWalk<T>::Tile tile(walk, index, work);
    tile.look_ahead({forward ? nullptr : call.input, call.result}, stencil.target.channels * taps * vectors);
    Job<T> job{{},      {},     {},      sources, targets,
               nullptr, packed, nullptr, nullptr, stencil.target.channel_stride};
    each_job(stencil, conv.groups, [&](const Axis::Phase &rows, const Axis::Phase &columns, int64_t group) {
      if (group == 0) {
        offsets.clear();
        each_vector<T>(rows, columns, sources,
                       [&](auto &i, auto &j, int64_t s) { offsets.push_back(tile.offset(i, j) + s); });
        const size_t whole = rows.taps.size() * columns.taps.size() * (sources / L);
        job.whole = std::span(offsets).first(whole), job.partial = std::span(offsets).subspan(whole);
        job.pixels = tile.pixels(rows, columns);
      }
      const int64_t channel = group * targets;
      job.source = tile.source() + group * sources, job.out = call.result + channel * job.channel_stride;
      job.operand = !forward       ? call.input + channel * job.channel_stride
                    : call.operand ? call.operand + channel
                                   : nullptr;
      run_job(job, work.ahead);
      job.weights += offsets.size() * targets * L;
    });
  });
  return true;
}

} // namespace

template <class T> bool SourceLanes<T>::try_forward(const Call<T> &call, const Stencil &stencil) {
  RunJob<T> job = nullptr;
  with_ports<T>([&](auto on_fma) { job = run_job<AsForward<AbsDifference<T, on_fma>>>; });
  if (!run(call, stencil, true, job))
    return false;
  if (call.epilogue)
    call.epilogue->apply(call);
  return true;
}

template <class T> bool SourceLanes<T>::try_input_grad(const Call<T> &call, const Stencil &stencil) {
  RunJob<T> job = nullptr;
  with_input_grad<T>(call.sign, [&]<class Term>(Term) { job = run_job<Term>; });
  return run(call, stencil, false, job);
}

template struct SourceLanes<float>;
template struct SourceLanes<double>;

} // namespace adderops
