// Rounds the input to its levels, and lays out those under a tile as padded channels-last bytes.
#pragma once

#include "bytes.h"
#include "cpu/adder/conv.h"
#include "cpu/tile_axis.h"

namespace adderops::quantized {

// clamp(round(x * gain) + zero_point, 0, top) in the low byte of each lane, and 0 for NaN.
class Grid {
public:
  explicit Grid(const float *grid)
      : gain_(splat(grid[0])), low_(splat(-grid[1])), high_(splat(grid[2] - grid[1])),
        zero_point_(Vec<uint32_t>(splat(grid[1] + kRound))) {}

  ADDEROPS_INLINE Sums operator()(Floats x) const {
    x *= gain_;
#if defined(__x86_64__)
    x = max(x, low_);
#else
    x = x > low_ ? x : low_;
#endif
    return Sums(Vec<uint32_t>(min(x, high_) + kRound) + zero_point_);
  }

  uint8_t zero() const { return (*this)(Floats{})[0]; }

  // Fills up the last kPanel bytes with the level of zero. Call it on a local copy, which no store can alias.
  ADDEROPS_INLINE void round(const float *from, int64_t count, uint8_t *to) const {
    int64_t i = 0;
#pragma GCC unroll 2
    for (; i + kPanel <= count; i += kPanel)
      store_narrowed(to + i, (*this)(load(from + i)));
    if (i < count)
      store_narrowed(to + i, (*this)(load_first(from + i, count - i)));
  }

private:
  static constexpr float kRound = 3 << 22; // adding it leaves the nearest integer in the low bits
  Floats gain_, low_, high_;
  Vec<uint32_t> zero_point_;
};

// Floats. A layer has more planes than the hardware can follow.
inline constexpr int kPlaneLookahead = 64;

// Each function may write up to kPanel bytes past its end, so a buffer is filled in ascending order.
class Stager {
public:
  Stager(const Image &input, const float *grid) : input_(input), grid_(grid), zero_(grid_.zero()) {}

  // `count` entries from one row of the input, or of the padding if `row` is null.
  void row(const float *row, const TileAxis &columns, int64_t first_output, int64_t count,
           uint8_t *to) const {
    if (!row)
      return pad(count, to);
    if (!columns.apart)
      return span(row, columns.source(first_output, 0), count, to);
    for (int64_t start = columns.source(first_output, 0); count > 0;
         count -= columns.kernel, start += columns.stride)
      for (int64_t tap = 0; tap < columns.kernel; ++tap, to += input_.channels) {
        const int64_t column = start + tap * columns.dilation;
        column < 0 || column >= input_.size[1] ? pad(1, to) : pixels(row + column * input_.stride[1], 1, to);
      }
  }

private:
  ADDEROPS_INLINE void pad(int64_t count, uint8_t *to) const {
    const Vec<uint8_t, kPanel> zeros = zero_ + Vec<uint8_t, kPanel>{};
    for (const uint8_t *end = to + count * input_.channels; to < end; to += kPanel)
      store(opaque(to), zeros); // mostly too few for a call of memset
  }

  void span(const float *row, int64_t first, int64_t count, uint8_t *to) const {
    const int64_t begin = std::clamp<int64_t>(-first, 0, count),
                  end = std::clamp(input_.size[1] - first, begin, count);
    pad(begin, to);
    if (begin < end)
      pixels(row + (first + begin) * input_.stride[1], end - begin, to + begin * input_.channels);
    pad(count - end, to + end * input_.channels);
  }

  ADDEROPS_INLINE void pixels(const float *from, int64_t count, uint8_t *to) const {
    if (input_.channels > 1 && input_.channel_stride != 1)
      return planes(from, count, to);
    Grid(grid_).round(from, count * input_.channels, to);
  }

  // The last channels go first, since they may run over into the next pixel's.
  void planes(const float *from, int64_t count, uint8_t *to) const {
    const Grid grid = grid_;
    const int64_t channels = input_.channels, plane = input_.channel_stride;
    for (int64_t c = (channels - 1) / kPanel * kPanel; c >= 0; c -= kPanel)
      for (int64_t x = 0; x < count; x += kPanel) {
        const int64_t width = std::min<int64_t>(kPanel, count - x);
        if (width == 1) {
          Floats pixel{};
          for (int i = 0; i < kPanel && c + i < channels; ++i)
            pixel[i] = from[(c + i) * plane + x];
          store_narrowed(to + x * channels + c, grid(pixel));
          continue;
        }
        Floats square[kPanel];
        ADDEROPS_UNROLL
        for (int i = 0; i < kPanel; ++i) {
          square[i] = Floats{};
          if (c + i < channels) {
            const float *at = from + (c + i) * plane + x;
            __builtin_prefetch(at + kPlaneLookahead, 0, 2);
            square[i] = load_first(at, width);
          }
        }
        transpose(square);
        for (int i = 0; i < width; ++i)
          store_narrowed(to + (x + i) * channels + c, grid(square[i]));
      }
  }

  const Image &input_;
  const Grid grid_;
  const uint8_t zero_;
};

} // namespace adderops::quantized
