#include "cpu/ghost/matmul.h"

#include <array>

namespace adderops::ghost {
namespace {

// For a multiple of `Height` rows.
template <class T, int Height, int Vectors>
void multiply_tiles(const Rows<T> a, const T *panel, int64_t columns, T *c, int64_t c_row, Traffic &traffic,
                    bool add) {
  using V = Vec<T>;
  const int64_t last = columns - (Vectors - 1) * kLanes<T>;
  for (int64_t top = 0; top < a.count; top += Height) {
    V sums[Height][Vectors];
    const T *rows[Height];
    ADDEROPS_UNROLL
    for (int i = 0; i < Height; ++i) {
      rows[i] = a.data + (top + i) * a.row;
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
      ADDEROPS_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        T *to = c + (top + i) * c_row + j * kLanes<T>;
        const int64_t count = j + 1 < Vectors ? kLanes<T> : last;
        store_first(to, add ? sums[i][j] + load_first(to, count) : sums[i][j], count);
      }
    }
  }
}

// Indexed by (height - 1) * kPanelVectors + vectors - 1.
template <class T>
constexpr auto kTiles = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array{multiply_tiles<T, I / kPanelVectors + 1, I % kPanelVectors + 1>...};
}(std::make_integer_sequence<int, kTileRows * kPanelVectors>{});

} // namespace

template <class T>
void pack_panel(const Maps<T> &b, int64_t n, Range columns, Range depth, T *panel, Traffic &traffic) {
  const int64_t size = columns.size(), pitch = round_up(size, kLanes<T>);
  if (b.channel == 1) {
    with_storage<T>(b.dtype, [=, &b, &traffic]<class S>(S) {
      const S *from = b.template at<S>(n, columns.begin, depth.begin);
      for (int64_t k = 0, along = b.pixel; k < depth.size(); ++k) {
        if (k % kPackStepDepth == 0)
          traffic.step();
        each_vector<T>(size, [=](int64_t j, int64_t count) ADDEROPS_INLINED {
          store(panel + k * pitch + j, load_stored(from + k * along + j, count));
        });
      }
    });
  } else {
    for (int64_t j = 0; j < size; j += kLanes<T>)
      gather(b, n, {columns.begin + j, 1, std::min<int64_t>(kLanes<T>, size - j)}, depth,
             {panel + j, pitch, kLanes<T>});
  }
}

template <class T>
void multiply(const Rows<T> &a, const T *panel, int64_t columns, T *c, int64_t c_row, Traffic &traffic,
              bool add) {
  // A tile of one or two rows would wait for its sums, so they are shared out with the last whole tile's.
  int64_t rest = a.count % kTileRows;
  if (rest && rest <= 2 && a.count > rest)
    rest += kTileRows;
  const int64_t half = rest > kTileRows ? rest / 2 : 0;
  int64_t top = 0;
  for (const int64_t count : {a.count - rest, rest - half, half})
    if (count) {
      Rows<T> rows = a;
      rows.data += top * a.row, rows.count = count;
      const int64_t height = std::min<int64_t>(count, kTileRows);
      kTiles<T>[(height - 1) * kPanelVectors + (columns - 1) / kLanes<T>](
          rows, panel, columns, c + top *c_row, c_row, traffic, add);
      top += count;
    }
}

template void pack_panel(const Maps<float> &, int64_t, Range, Range, float *, Traffic &);
template void pack_panel(const Maps<double> &, int64_t, Range, Range, double *, Traffic &);
template void multiply(const Rows<float> &, const float *, int64_t, float *, int64_t, Traffic &, bool);
template void multiply(const Rows<double> &, const double *, int64_t, double *, int64_t, Traffic &, bool);

} // namespace adderops::ghost
