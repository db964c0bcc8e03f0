#include "cpu/ghost/matmul.h"

#include "cpu/ghost/maps.h"

namespace adderops::ghost {
namespace {

template <class T, int Height, int Vectors>
void multiply_tiles(const Rows<T> a, const T *panel, int64_t columns, T *c, int64_t c_row, Traffic &traffic,
                    bool add) {
  using V = Vec<T>;
  const int64_t last = columns - (Vectors - 1) * kLanes<T>;
  for (int64_t top = 0; top < a.count; top += Height) {
    V sums[Height][Vectors];
    const T *rows[Height]; // rows past the end repeat the last
    ADDEROPS_UNROLL
    for (int i = 0; i < Height; ++i) {
      rows[i] = a.data + std::min(top + i, a.count - 1) * a.row;
      ADDEROPS_UNROLL
      for (int j = 0; j < Vectors; ++j)
        sums[i][j] = V{};
    }
    const T *b = panel;
    for (int64_t segment = 0; segment < a.segments; ++segment)
      for (int64_t done = 0; done < a.depth; done += kStepDepth) {
        traffic.step();
        const T *end = b + std::min(kStepDepth, a.depth - done) * Vectors * kLanes<T>;
        int64_t k = segment * a.segment + done * a.step;
        do {
          ADDEROPS_UNROLL
          for (int i = 0; i < Height; ++i) {
            const V value = splat(rows[i][k]);
            ADDEROPS_UNROLL
            for (int j = 0; j < Vectors; ++j)
              sums[i][j] += value * load(b + j * kLanes<T>);
          }
          k += a.step, b += Vectors * kLanes<T>;
        } while (b != end);
      }
    ADDEROPS_UNROLL
    for (int i = 0; i < Height; ++i) {
      if (top + i >= a.count)
        break;
      ADDEROPS_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        T *to = c + (top + i) * c_row + j * kLanes<T>;
        const int64_t count = j + 1 < Vectors ? kLanes<T> : last;
        store_first(to, add ? sums[i][j] + load_first(to, count) : sums[i][j], count);
      }
    }
  }
}

template <class T, int Vectors = kPanelVectors>
void multiply_panel(Rows<T> a, const T *panel, int64_t columns, T *c, int64_t c_row, Traffic &traffic,
                    bool add) {
  if constexpr (Vectors > 1)
    if (columns <= (Vectors - 1) * kLanes<T>)
      return multiply_panel<T, Vectors - 1>(a, panel, columns, c, c_row, traffic, add);
  // A remainder of one or two rows is cheaper alone than in a whole tile.
  const int64_t rest = a.count % kTileRows <= 2 ? a.count % kTileRows : 0;
  a.count -= rest;
  multiply_tiles<T, kTileRows, Vectors>(a, panel, columns, c, c_row, traffic, add);
  if (!rest)
    return;
  a.data += a.count * a.row, c += a.count * c_row, a.count = rest;
  (rest == 1 ? multiply_tiles<T, 1, Vectors> : multiply_tiles<T, 2, Vectors>)(a, panel, columns, c, c_row,
                                                                              traffic, add);
}

} // namespace

template <class T>
void pack_panel(const T *b, int64_t depth, int64_t depth_stride, int64_t columns, int64_t column_stride,
                T *panel) {
  constexpr int64_t kChunk = 64; // rows transposed at a time, in L1
  const int64_t vectors = ceil_div(columns, kLanes<T>);
  for (int64_t top = 0; top < depth; top += kChunk)
    for (int64_t j = 0; j < vectors; ++j) {
      const int64_t rows = std::min(kChunk, depth - top),
                    lanes = std::min<int64_t>(kLanes<T>, columns - j * kLanes<T>);
      const T *from = b + top * depth_stride + j * kLanes<T> * column_stride;
      Vec<T> turned[kChunk];
      if (column_stride != 1)
        gather(from, column_stride, depth_stride, lanes, rows, turned);
      for (int64_t k = 0; k < rows; ++k)
        store(panel + ((top + k) * vectors + j) * kLanes<T>,
              column_stride == 1 ? load_first(from + k * depth_stride, lanes) : turned[k]);
    }
}

template <class T>
void multiply(const Rows<T> &a, const T *panel, int64_t columns, T *c, int64_t c_row, Traffic &traffic,
              bool add) {
  multiply_panel(a, panel, columns, c, c_row, traffic, add);
}

template void pack_panel(const float *, int64_t, int64_t, int64_t, int64_t, float *);
template void pack_panel(const double *, int64_t, int64_t, int64_t, int64_t, double *);
template void multiply(const Rows<float> &, const float *, int64_t, float *, int64_t, Traffic &, bool);
template void multiply(const Rows<double> &, const double *, int64_t, double *, int64_t, Traffic &, bool);

} // namespace adderops::ghost
