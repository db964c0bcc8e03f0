// dx = sum g * slope(w - x), gathered: each input pixel sums over the output channels and taps that read it.
//
// A register tile holds x and dx for a few input channels by a few vectors of pixels. Each step loads the
// vectors of g once and broadcasts one weight a channel.
#include "sweep.h"
#include "terms.h"

namespace adderops {
namespace {

// With 16 registers x does not fit beside the sums, and is read from the stack.
constexpr int kTileRows = kRegisters == 32 ? 6 : 4;
constexpr int tile_vectors(int rows) { return rows == 1 ? 4 : 2; }

template <class Slope, bool OnFma, int R, int V, class T>
__attribute__((noinline)) void register_tiles(const Chunk<T> &chunk, const Strip<T> &strip, int64_t cell,
                                              int64_t count) {
  const auto [row, first_piece, steps, weight, weight_stride] = strip;
  constexpr int L = kLanes<T>;
  const Slope slope;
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
        for (int v = 0; v < V; ++v) // a row's last subtraction on the multiply-add ports evens out the load
          sums[r][v] += g[v] * slope(OnFma && v == V - 1 ? w * slope.one - x[r][v] : w - x[r][v]);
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

} // namespace

template <class T> void PixelLanes<T>::input_grad(const Call<T> &call) {
  const Stencil stencil = Stencil::of_input(call.conv);
  clear_if_uncovered(call, stencil);
  if (stencil.empty())
    return;
  const Sweep<T> sweep({call, stencil, call.operand, call.input, call.result, 0.75});
  with_slope<HardTanh, T>(call.sign, [&]<class Slope>(Slope) {
    with_ports<T>([&](auto on_fma) {
      // Only AVX-512 clamps on the adders.
      constexpr bool kOnFma = on_fma && kVectorBytes == 64;
      sweep.run([&](const Chunk<T> &chunk) {
        cover<kTileRows, tile_vectors>(chunk, call.weight,
                                       [&](auto rows, auto vectors, const auto &...where) {
                                         register_tiles<Slope, kOnFma, rows, vectors>(chunk, where...);
                                       });
      });
    });
  });
}

template void PixelLanes<float>::input_grad(const Call<float> &);
template void PixelLanes<double>::input_grad(const Call<double> &);

} // namespace adderops
