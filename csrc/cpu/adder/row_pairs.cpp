// The three passes for calls whose windows are whole rows of the input: batched distances, and linear layers
// with few rows or filters. Each group then pairs the rows of two matrices, which are read in place,
//
//     y[i, j] = bias[j] - sum over k of abs(x[i, k] - w[j, k])
//
// with k in the lanes. Both gradients are sum over j of g[i, j] * slope(other[j, k] - own[i, k]).
#include "row_pairs.h"

#include <array>
#include <optional>
#include <vector>

#include "blocks.h"
#include "epilogue.h"
#include "lookahead.h"
#include "terms.h"

namespace adderops {
namespace {

// A block of rows holds about this many elements, so that one of each matrix stays in the first-level cache.
constexpr int64_t kBlock = 4096;
// Terms that a lane adds up before they join the total, which bounds the rounding of long sums.
constexpr int64_t kRun = 256;
// With more filters and more rows, the kernels that pack their operands are faster. So few rows make one
// block, and the other matrix streams past it once.
constexpr int64_t kMaxFilters = 8, kFewRows = 48;
// Elements of a long row taken at a time, so that a register tile's rows fill half the first-level cache.
constexpr int64_t kPiece = 1024;
// Rows of a register tile.
constexpr int kTall = kRegisters / 8;

// One matrix of every group: the strides of its rows, and those of their entries in the output.
struct Side {
  int64_t rows, group_stride, stride, output_stride;
};

struct Pairs {
  Side input, weight;
  int64_t output_group_stride, block; // `block` counts rows

  bool is_few(const Side &side) const {
    return side.rows <= kFewRows && side.rows < input.rows + weight.rows - side.rows;
  }
  int64_t block_of(const Side &side) const { return is_few(side) ? side.rows : block; }

  static std::optional<Pairs> of(const Conv &conv) {
    const Image &input = conv.input, &weight = conv.weight, &output = conv.output;
    const int64_t size = conv.window, pixels = output.pixels(), filters = conv.out_channels;
    const bool by_pixel = output.channels_last() || pixels == 1 || output.channels == 1;
    if (conv.padding[0] || conv.padding[1] || !(by_pixel || conv.batch == 1))
      return {};
    const int64_t per_pixel = by_pixel ? output.channels : 1, per_filter = by_pixel ? 1 : pixels;
    const auto with_input = [&](int64_t group_stride, int64_t stride) {
      return Pairs{{conv.batch * pixels, group_stride, stride, per_pixel},
                   {filters, filters * size, size, per_filter},
                   filters * per_filter,
                   std::clamp<int64_t>(kBlock / size / 4 * 4, 4, kRun)};
    };
    const bool every_pixel = pixels == 1 || (conv.stride[0] == 1 && conv.stride[1] == 1);
    if (weight.pixels() == 1 && input.pixels() == pixels && every_pixel && input.channels_last())
      return with_input(size, input.channels);
    const bool whole_rows = weight.size[1] == size && input.size[1] == size && conv.dilation[1] == 1;
    if (whole_rows && conv.stride[0] == 1 && output.size[1] == 1 && input.size[0] == pixels &&
        conv.batch == 1 && !input.channels_last())
      return with_input(pixels * size, size);
    return {};
  }
};

// A term costs more where a row meets few others, since reading the row then bounds it.
template <class T> int64_t threads(const Call<T> &call, const Pairs &pairs) {
  return call.threads(2 + 8.0 / std::min(pairs.input.rows, pairs.weight.rows));
}

// Calls body(index) for every index below `count`, in runs that are worth a task each.
template <class T, class Body>
void share_out(const Call<T> &call, const Pairs &pairs, int64_t count, const Body &body) {
  const int64_t workers = threads(call, pairs), tasks = std::min(count, 8 * workers);
  parallel_tasks(call.runtime, workers, tasks, [&](int64_t task) {
    const Range run = part(count, tasks, task);
    for (int64_t index = run.begin; index < run.end; ++index)
      body(index);
  });
}

// Calls body(offset, loader, lanes in use) for each vector of a range of a row.
template <class T, class Body> ADDEROPS_INLINE void along_row(Range range, const Body &body) {
  int64_t k = range.begin;
  for (; k + kLanes<T> <= range.end; k += kLanes<T>)
    body(k, [](const T *from) { return load(from); }, kLanes<T>);
  if (k < range.end)
    body(k, [&](const T *from) { return load_first(from, range.end - k); }, range.end - k);
}

// Sets totals[r * C + c] to the distance between a range of row r of `x` and of row c of `w`. Meanwhile it
// prefetches that range of the rows `ahead`.
template <int R, int C, class Term, class T>
ADDEROPS_INLINE void distances(const T *x, int64_t x_stride, const T *w, int64_t w_stride, Range range,
                               std::array<uintptr_t, 2> ahead, T *totals) {
  const Term term;
  Vec<T> sums[R * C] = {};
  along_row<T>(range, [&](int64_t k, auto read, int64_t) __attribute__((always_inline)) {
    if constexpr (R * C > kTall)
      for (const uintptr_t row : ahead)
        prefetch(row + k * sizeof(T));
    Vec<T> rows[R];
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r)
      rows[r] = read(x + r * x_stride + k);
    ADDEROPS_UNROLL
    for (int c = 0; c < C; ++c) {
      const Vec<T> filter = read(w + c * w_stride + k);
      ADDEROPS_UNROLL
      for (int r = 0; r < R; ++r)
        sums[r * C + c] = term(sums[r * C + c], rows[r], filter);
    }
  });
  if constexpr (R * C % kLanes<T> == 0) {
    ADDEROPS_UNROLL
    for (int first = 0; first < R * C; first += kLanes<T>) {
      Vec<T> square[kLanes<T>];
      ADDEROPS_UNROLL
      for (int i = 0; i < kLanes<T>; ++i)
        square[i] = sums[first + i];
      store(totals + first, sum_each(square));
    }
  } else {
    ADDEROPS_UNROLL
    for (int i = 0; i < R * C; ++i)
      totals[i] = sum(sums[i]);
  }
}

// One block of one group's gradient, against some rows of the other matrix. `out` is laid out as `own`.
template <class T, class Term> struct GradientBlock {
  const Side &own_side, &other_side;
  const T *own, *other, *g;
  T *out;
  const Term term{};

  // Of R rows from row i, and V vectors from element k. Only a single vector may be partial.
  template <int R, int V, class Read>
  ADDEROPS_INLINE void tile(int64_t i, int64_t k, Range others, bool add, Read read, int64_t lanes) const {
    const int64_t stride = own_side.stride, at = i * stride + k, g_stride = own_side.output_stride;
    Vec<T> values[R][V], sums[R][V] = {};
    ADDEROPS_UNROLL
    for (int n = 0; n < R * V; ++n)
      values[n / V][n % V] = read(own + at + n / V * stride + n % V * kLanes<T>);
    for (int64_t j = others.begin; j < others.end; ++j) {
      const T *row = other + j * other_side.stride + k;
      const T *upstream = g + i * g_stride + j * other_side.output_stride;
      ADDEROPS_UNROLL
      for (int n = 0; n < R * V; ++n)
        sums[n / V][n % V] = term(n, sums[n / V][n % V], splat(upstream[n / V * g_stride]),
                                  read(row + n % V * kLanes<T>), values[n / V][n % V]);
    }
    ADDEROPS_UNROLL
    for (int n = 0; n < R * V; ++n) {
      T *to = out + at + n / V * stride + n % V * kLanes<T>;
      store_first(to, add ? read(to) + sums[n / V][n % V] : sums[n / V][n % V], lanes);
    }
  }

  // With `stream`, it prefetches the other matrix, going on to the rows after `others`.
  void run(Range rows, Range others, Range piece, bool add, bool stream) const {
    constexpr int64_t L = kLanes<T>, kDistance = 6 * kCacheLine / sizeof(T);
    const auto columns = [&]<int V>(Int<V>, int64_t k, auto read,
                                    int64_t lanes) __attribute__((always_inline)) {
      const int64_t ahead = k + kDistance < piece.end
                                ? kDistance
                                : kDistance - piece.size() + others.size() * other_side.stride;
      const int64_t share = stream ? ceil_div(others.size(), ceil_div(rows.size(), kTall)) : 0;
      int64_t j = others.begin;
      in_even_blocks<kTall, std::min(kTall, 3), 2, 1>(
          rows.end,
          [&]<int R>(Int<R>, int64_t i) __attribute__((always_inline)) {
            for (const int64_t end = std::min(others.end, j + share); j < end; ++j)
              for (int64_t line = 0; line < V * kVectorBytes; line += kCacheLine)
                prefetch(uintptr_t(other + j * other_side.stride + k) + ahead * sizeof(T) + line);
            tile<R, V>(i, k, others, add, read, lanes);
          },
          rows.begin);
    };
    const auto whole = [](const T *from) { return load(from); };
    int64_t k = piece.begin;
    // A lone row needs more vectors to hide the latency of its additions.
    for (; rows.size() == 1 && k + 4 * L <= piece.end; k += 4 * L)
      tile<1, 4>(rows.begin, k, others, add, whole, L);
    for (; k + 2 * L <= piece.end; k += 2 * L)
      columns(Int<2>{}, k, whole, L);
    along_row<T>({k, piece.end},
                 [&](int64_t at, auto read, int64_t lanes) { columns(Int<1>{}, at, read, lanes); });
  }
};

template <class Term, class T>
void gradient(const Call<T> &call, const Pairs &pairs, const Side &own, const T *own_values,
              const Side &other, const T *other_values) {
  const int64_t groups = call.conv.groups, size = call.conv.window, elements = groups * own.rows * size;
  const int64_t height = pairs.block_of(own), blocks = ceil_div(own.rows, height);
  const int64_t pieces = own.rows <= kFewRows ? ceil_div(size, kPiece) : 1, cells = groups * blocks * pieces;
  // With too few cells for the threads, the sum is cut up too. So it is if it is long, which bounds rounding.
  const int64_t parts = std::clamp<int64_t>(
      other.rows / kRun, 1,
      ceil_div(std::max(2 * threads(call, pairs), std::min<int64_t>(16, other.rows / (16 * kRun))), cells));
  // Few rows for each store would leave the stores to bound the pass. But a lone row relies on the
  // processor's prefetcher, which follows few streams.
  const int64_t step =
      pairs.is_few(other) ? other.rows : std::max<int64_t>(pairs.block, own.rows == 1 ? 8 : 32);
  std::vector<T> partial((parts - 1) * elements);
  share_out(call, pairs, parts * cells, [&](int64_t index) {
    const int64_t first = index / pieces % blocks * height, group = index / pieces / blocks % groups;
    const int64_t which = index / cells, start = group * own.group_stride;
    const GradientBlock<T, Term> block{own,
                                       other,
                                       own_values + start,
                                       other_values + group * other.group_stride,
                                       call.operand + group * pairs.output_group_stride,
                                       (which ? &partial[(which - 1) * elements] : call.result) + start};
    const Range rows{first, std::min(own.rows, first + height)}, all = part(other.rows, parts, which);
    const Range piece = part(size, pieces, index % pieces, 4 * kLanes<T>);
    for (int64_t j = all.begin; j < all.end; j += step)
      block.run(rows, {j, std::min(all.end, j + step)}, piece, j > all.begin,
                pairs.is_few(own) && size >= kPiece / 4);
  });
  for (int64_t first = 0; first < (parts - 1) * elements; first += elements)
    for (int64_t i = 0; i < elements; ++i)
      call.result[i] += partial[first + i];
}

template <class Term, class T> void pair_up(const Call<T> &call) {
  const Conv &conv = call.conv;
  const Pairs pairs = *Pairs::of(conv);
  // A tile's rows are stored as vectors, so they run along the side that is innermost in the output.
  const bool along_input = pairs.input.output_stride == 1;
  const Side a = along_input ? pairs.weight : pairs.input, b = along_input ? pairs.input : pairs.weight;
  const int64_t size = conv.window, height = pairs.block_of(a), width = pairs.block_of(b);
  const int64_t down = ceil_div(a.rows, height), across = ceil_div(b.rows, width);
  const int64_t pieces = ceil_div(size, std::min(kPiece, kRun * kLanes<T>));
  const T sign = call.direct ? 1 : -1; // a distance's epilogue would only negate
  share_out(call, pairs, conv.groups * down * across, [&](int64_t index) {
    const int64_t left = index % across * width, top = index / across % down * height;
    const int64_t right = std::min(b.rows, left + width), bottom = std::min(a.rows, top + height);
    const int64_t group = index / across / down;
    const T *a_rows = (along_input ? call.weight : call.input) + group * a.group_stride;
    const T *b_rows = (along_input ? call.input : call.weight) + group * b.group_stride;
    T *out = call.result + group * pairs.output_group_stride;
    // The tiles share out the rows of the streaming matrix's next block, for prefetching.
    const bool a_streams = a.rows > b.rows;
    const int64_t next_stride = (a_streams ? a : b).stride * sizeof(T);
    const uintptr_t next =
        uintptr_t(a_streams ? a_rows : b_rows) + (a_streams ? bottom : right) * next_stride;
    const double pace = 1.0 * pairs.block / (ceil_div(bottom - top, kTall) * ceil_div(right - left, 4));
    const auto each_output = [&](const auto &visit) {
      for (int64_t i = top; i < bottom; ++i)
        for (int64_t j = left; j < right; ++j)
          visit(out[i * a.output_stride + j], i, j);
    };
    // The outputs start afresh after `kRun` pieces, and leave their sums here.
    std::vector<double> earlier(pieces > kRun ? height * width : 0);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const bool adds = piece % kRun;
      if (piece > 0 && !adds)
        each_output([&](T y, int64_t i, int64_t j) { earlier[(i - top) * width + j - left] += y; });
      const Range run = part(size, pieces, piece, kLanes<T>);
      double fetched = 0;
      const auto strip = [=, &fetched]<int R>(Int<R>, int64_t i) __attribute__((always_inline)) {
        const auto tile = [=, &fetched]<int C>(Int<C>, int64_t j) __attribute__((always_inline)) {
          T totals[R * C];
          const std::array ahead{next + int64_t(fetched) * next_stride,
                                 next + int64_t(fetched + pace / 2) * next_stride};
          fetched += pace;
          distances<R, C, Term>(a_rows + i * a.stride, a.stride, b_rows + j * b.stride, b.stride, run, ahead,
                                totals);
          ADDEROPS_UNROLL
          for (int r = 0; r < R; ++r) {
            T *to = out + (i + r) * a.output_stride + j;
            const Vec<T, C> row = sign * load<T, C>(totals + r * C);
            store(to, adds ? load<T, C>(to) + row : row);
          }
        };
        in_blocks<4, 1>(right, tile, left);
      };
      in_blocks<kTall, 1>(bottom, strip, top);
    }
    if (!earlier.empty())
      each_output([&](T &y, int64_t i, int64_t j) { y += earlier[(i - top) * width + j - left]; });
    if (const T *bias = call.operand)
      each_output(
          [&](T &y, int64_t i, int64_t j) { y += bias[group * conv.out_channels + (along_input ? i : j)]; });
  });
  if (call.epilogue && !call.direct)
    call.epilogue->apply(call);
}

} // namespace

template <class T> bool RowPairs<T>::suits(const Conv &conv) {
  const bool linear = conv.weight.pixels() == 1, one_row = conv.batch * conv.output.pixels() == 1;
  // A weight that outgrows the caches is better streamed than packed, and so is a long input with few
  // filters.
  const bool streams = conv.output.channels * conv.window > 1 << 22 || conv.window > 16 * conv.out_channels;
  const bool few =
      conv.out_channels <= kMaxFilters || conv.batch * conv.output.pixels() <= kFewRows / (streams ? 1 : 2);
  return (!linear || (few && conv.window >= kLanes<T>) || (one_row && conv.groups > 1)) && Pairs::of(conv);
}

template <class T> void RowPairs<T>::forward(const Call<T> &call) {
  with_ports<T>([&](auto on_fma) { pair_up<AbsDifference<T, on_fma>>(call); });
}

template <class T> void RowPairs<T>::input_grad(const Call<T> &call) {
  const Pairs pairs = *Pairs::of(call.conv);
  with_input_grad<T>(call.sign, [&]<class Term>(Term) {
    gradient<Term>(call, pairs, pairs.input, call.input, pairs.weight, call.weight);
  });
}

template <class T> void RowPairs<T>::weight_grad(const Call<T> &call) {
  const Pairs pairs = *Pairs::of(call.conv);
  with_slope<Identity, T>(call.sign, [&]<class Slope>(Slope) {
    gradient<InputGrad<T, Slope, false>>(call, pairs, pairs.weight, call.weight, pairs.input, call.input);
  });
}

template struct RowPairs<float>;
template struct RowPairs<double>;

} // namespace adderops
