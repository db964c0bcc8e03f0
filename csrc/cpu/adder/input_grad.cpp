// dx = sum g * slope(w - x), gathered: each input pixel sums over the output channels and taps that read it.
//
// A register tile holds x and dx for a few input channels by a few vectors of pixels. Each step loads the
// vectors of g once and broadcasts one weight a channel.
#include "shifted_rows.h"
#include "skipping.h"
#include "sweep.h"
#include "terms.h"

namespace adderops {
namespace {

// With 16 registers x does not fit beside the sums, and is read from the stack.
constexpr int kTileRows = kRegisters == 32 ? 6 : 4;
constexpr int tile_vectors(int rows) {
  return kRegisters == 32 ? (rows > 3 ? 2 : rows > 2 ? 3 : 8 / rows) : (rows == 1 ? 4 : 2);
}

template <class Term, int R, int V, class T>
__attribute__((noinline)) void register_tiles(const Chunk<T> &chunk, const Strip<T> &strip, int64_t cell,
                                              int64_t count) {
  const auto [row, first_piece, steps, weight, weight_stride] = strip;
  constexpr int L = kLanes<T>;
  const Term term;
  const bool first = chunk.sources.begin == 0 && first_piece;
  const T *weights[R];
  ADDEROPS_UNROLL
  for (int r = 0; r < R; ++r)
    weights[r] = weight + r * weight_stride;
  for (; count > 0; --count, cell += V * L) {
    chunk.ahead.advance(R * V * steps.size());
    const T *cells = chunk.cells + cell, *input = opaque(chunk.operand + row * chunk.stride + cell);
    Vec<T> sums[R][V] = {}, x[R][V];
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r, input += chunk.stride) {
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        x[r][v] = load(input + v * L);
    }
    const Step *step = steps.data(), *end = step + steps.size();
    do {
      const T *pixels = opaque(cells + step->cell);
      Vec<T> g[V];
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        g[v] = opaque(load(pixels + v * L));
      ADDEROPS_UNROLL
      for (int r = 0; r < R; ++r) {
        const Vec<T> w = splat(weights[r][step->weight]);
        ADDEROPS_UNROLL
        for (int v = 0; v < V; ++v)
          sums[r][v] = term(r * V + v, sums[r][v], g[v], w, x[r][v]);
      }
    } while (++step != end);
    T *out = opaque(chunk.out + row * chunk.stride + cell);
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r, out += chunk.stride) {
      ADDEROPS_UNROLL
      for (int v = 0; v < V; ++v)
        store(out + v * L, first ? sums[r][v] : load(out + v * L) + sums[r][v]);
    }
  }
}

template <class T> void add_every_term(const Chunk<T> &chunk, const T *weight, bool sign) {
  with_input_grad<T>(sign, [&]<class Term>(Term) {
    cover<kTileRows, tile_vectors>(chunk, weight, [&](auto rows, auto vectors, const auto &...where) {
      register_tiles<Term, rows, vectors>(chunk, where...);
    });
  });
}

// A gather tries every tap on every input pixel, though a tiny output leaves each pixel only a few.
template <class T> bool most_taps_miss(const Conv &conv) {
  return conv.output.pixels() <= 64 && conv.window >= kLanes<T> &&
         conv.input.pixels() / conv.stride[0] / conv.stride[1] >= 6 * conv.output.pixels();
}

// A few images at a time, which bounds the unfolded windows.
template <class T> void scatter_by_windows(const Call<T> &call) {
  const int64_t step = ceil_div(32, call.conv.output.pixels());
  for (int64_t n = 0; n < call.conv.batch; n += step) {
    Conv conv = call.conv;
    conv.batch = std::min(step, conv.batch - n);
    const int64_t at = n * conv.input.batch_stride;
    WindowLanes<T>::input_grad({conv, call.runtime, call.input + at, call.weight,
                                call.operand + n * conv.output.batch_stride, call.result + at, call.sign});
  }
}

// Strided and pointwise layers have too few taps in a phase to repay measuring and sorting.
template <class T> bool may_skip(const Call<T> &call) {
  const Conv &conv = call.conv;
  return kSkippingPays && !call.sign && conv.stride[0] * conv.stride[1] == 1 && conv.weight.pixels() > 1 &&
         conv.weight.pixels() <= kMaxSteps && conv.in_channels >= 4 &&
         conv.batch * conv.input.pixels() >= kMinSkippingVectors * kLanes<T>;
}

// What a vector of terms would cost with skipping, judging by a few inputs and weights.
template <class T> double skipping_cycles(const Call<T> &call) {
  const Conv &conv = call.conv;
  const auto inputs = sample(call.input, conv.input.elements(conv.batch));
  const auto weights = sample(call.weight, conv.weight.elements(conv.output.channels));
  T low = 0, high = 0;
  for (const T x : inputs)
    low = std::min(low, x), high = std::max(high, x);
  double cycles = 0;
  for (const T w : weights)
    cycles += w <= low - 1 ? 0 : w >= high + 1 ? 0.85 : 1.4;
  return 0.1 + cycles / weights.size();
}

} // namespace

template <class T> void PixelLanes<T>::input_grad(const Call<T> &call) {
  if constexpr (kHasFilterLanes<T>)
    if (FilterLanes::suits(call.conv, false))
      return FilterLanes::input_grad(call);
  if (most_taps_miss<T>(call.conv))
    return scatter_by_windows(call);
  const Stencil stencil = Stencil::of_input(call.conv);
  clear_if_uncovered(call, stencil);
  if (stencil.empty() || SourceLanes<T>::try_input_grad(call, stencil))
    return;
  const auto run = [&](const Sweep<T> &sweep, bool skipping) {
    sweep.run([&](const Chunk<T> &chunk) {
      const auto add = [&](const Chunk<T> &each) { add_every_term(each, call.weight, call.sign); };
      if (shifting_pays(chunk))
        with_shifted_rows<T>(chunk, nullptr, add);
      else if (!skipping || !add_input_grad_skipping(chunk, call.weight))
        add(chunk);
    });
  };
  const auto sweep_at = [&](TermCost cost) {
    return Sweep<T>({call, stencil, call.operand, call.input, call.result, cost});
  };
  const Sweep<T> dense = sweep_at({kVectorBytes == 64 ? 0.75 : 1.15});
  if (may_skip(call))
    if (const Sweep<T> sparse = sweep_at({skipping_cycles(call), 8}); sparse.cycles() < dense.cycles())
      return run(sparse, true);
  run(dense, false);
}

template void PixelLanes<float>::input_grad(const Call<float> &);
template void PixelLanes<double>::input_grad(const Call<double> &);

} // namespace adderops
