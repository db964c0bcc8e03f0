// The three passes for calls whose windows are whole rows of the input: batched distances, and linear layers
// with few filters. Each group then pairs the rows of two matrices, which are read in place,
//
//     y[i, j] = bias[j] - sum over k of abs(x[i, k] - w[j, k])
//
// with k in the lanes. Both gradients are sum over j of g[i, j] * slope(other[j, k] - own[i, k]).
#include "row_pairs.h"

#include <optional>
#include <vector>

#include "blocks.h"
#include "epilogue.h"
#include "terms.h"

namespace adderops {
namespace {

// A block of rows holds about this many elements, so that one of each matrix stays in the first-level cache.
constexpr int64_t kBlock = 4096;
// Terms that a lane adds up before they join the total, which bounds the rounding of long sums.
constexpr int64_t kRun = 256;
// With more filters, the kernels that pack the input are faster.
constexpr int64_t kMaxFilters = 8;
// A gradient with fewer blocks than this also cuts up its sum. Fixed, so that bits do not depend on threads.
constexpr int64_t kMinTasks = 16;
// Rows of a register tile.
constexpr int kTall = kRegisters / 8;

// One matrix of every group: the strides of its rows, and those of their entries in the output.
struct Side {
  int64_t rows, group_stride, stride, output_stride;
};

struct Pairs {
  Side input, weight;
  int64_t output_group_stride, block; // `block` counts rows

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

// Sets totals[r * C + c] to the distance between a range of row r of `x` and of row c of `w`.
template <int R, int C, class T>
ADDEROPS_INLINE void distances(const T *x, int64_t x_stride, const T *w, int64_t w_stride, Range range,
                               T *totals) {
  Vec<T> sums[R * C] = {};
  along_row<T>(range, [&](int64_t k, auto read, int64_t) __attribute__((always_inline)) {
    Vec<T> rows[R];
    ADDEROPS_UNROLL
    for (int r = 0; r < R; ++r)
      rows[r] = read(x + r * x_stride + k);
    ADDEROPS_UNROLL
    for (int c = 0; c < C; ++c) {
      const Vec<T> filter = read(w + c * w_stride + k);
      ADDEROPS_UNROLL
      for (int r = 0; r < R; ++r)
        sums[r * C + c] += abs(rows[r] - filter);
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
template <class T, class Slope> struct GradientBlock {
  const Side &own_side, &other_side;
  const T *own, *other, *g;
  T *out;
  Slope slope;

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
        sums[n / V][n % V] +=
            splat(upstream[n / V * g_stride]) * slope(read(row + n % V * kLanes<T>) - values[n / V][n % V]);
    }
    ADDEROPS_UNROLL
    for (int n = 0; n < R * V; ++n) {
      T *to = out + at + n / V * stride + n % V * kLanes<T>;
      store_first(to, add ? read(to) + sums[n / V][n % V] : sums[n / V][n % V], lanes);
    }
  }

  void run(Range rows, Range others, int64_t size, bool add) const {
    in_blocks<kTall, 1>(
        rows.end,
        [&]<int R>(Int<R>, int64_t i) {
          constexpr int kVectors = R == 1 ? 4 : 2;
          const auto whole = [](const T *from) { return load(from); };
          int64_t k = 0;
          for (; k + kVectors * kLanes<T> <= size; k += kVectors * kLanes<T>)
            tile<R, kVectors>(i, k, others, add, whole, kLanes<T>);
          along_row<T>({k, size}, [&](int64_t at, auto read, int64_t lanes) {
            tile<R, 1>(i, at, others, add, read, lanes);
          });
        },
        rows.begin);
  }
};

template <template <class> class Surrogate, class T>
void gradient(const Call<T> &call, const Pairs &pairs, const Side &own, const T *own_values,
              const Side &other, const T *other_values) {
  const int64_t groups = call.conv.groups, size = call.conv.window, elements = groups * own.rows * size;
  const int64_t blocks = ceil_div(own.rows, pairs.block);
  const int64_t parts = std::clamp<int64_t>(other.rows / kRun, 1, ceil_div(kMinTasks, groups * blocks));
  std::vector<T> partial((parts - 1) * elements);
  with_slope<Surrogate, T>(call.sign, [&]<class Slope>(Slope slope) {
    share_out(call, pairs, parts * groups * blocks, [&](int64_t index) {
      const int64_t first = index % blocks * pairs.block, group = index / blocks % groups;
      const int64_t which = index / blocks / groups, start = group * own.group_stride;
      const GradientBlock<T, Slope> block{own,
                                          other,
                                          own_values + start,
                                          other_values + group * other.group_stride,
                                          call.operand + group * pairs.output_group_stride,
                                          (which ? &partial[(which - 1) * elements] : call.result) + start,
                                          slope};
      const Range rows{first, std::min(own.rows, first + pairs.block)}, all = part(other.rows, parts, which);
      // Few rows for each store would leave the stores to bound the pass.
      const int64_t step = std::max<int64_t>(pairs.block, 32);
      for (int64_t j = all.begin; j < all.end; j += step)
        block.run(rows, {j, std::min(all.end, j + step)}, size, j > all.begin);
    });
  });
  for (int64_t first = 0; first < (parts - 1) * elements; first += elements)
    for (int64_t i = 0; i < elements; ++i)
      call.result[i] += partial[first + i];
}

} // namespace

template <class T> bool RowPairs<T>::suits(const Conv &conv) {
  const bool linear = conv.weight.pixels() == 1, one_row = conv.batch * conv.output.pixels() == 1;
  const bool few_filters = conv.out_channels <= kMaxFilters && conv.window >= kLanes<T>;
  return (!linear || few_filters || (one_row && conv.groups > 1)) && Pairs::of(conv);
}

template <class T> void RowPairs<T>::forward(const Call<T> &call) {
  const Conv &conv = call.conv;
  const Pairs pairs = *Pairs::of(conv);
  // A tile's rows are stored as vectors, so they run along the side that is innermost in the output.
  const bool along_input = pairs.input.output_stride == 1;
  const Side a = along_input ? pairs.weight : pairs.input, b = along_input ? pairs.input : pairs.weight;
  const int64_t size = conv.window, down = ceil_div(a.rows, pairs.block),
                across = ceil_div(b.rows, pairs.block);
  const T sign = call.direct ? 1 : -1; // a distance's epilogue would only negate
  share_out(call, pairs, conv.groups * down * across, [&](int64_t index) {
    const int64_t left = index % across * pairs.block, top = index / across % down * pairs.block;
    const int64_t right = std::min(b.rows, left + pairs.block), bottom = std::min(a.rows, top + pairs.block);
    const int64_t group = index / across / down;
    const T *a_rows = (along_input ? call.weight : call.input) + group * a.group_stride;
    const T *b_rows = (along_input ? call.input : call.weight) + group * b.group_stride;
    T *out = call.result + group * pairs.output_group_stride;
    for (int64_t k = 0; k < size; k += kRun * kLanes<T>) {
      const Range run{k, std::min(size, k + kRun * kLanes<T>)};
      const auto strip = [=]<int R>(Int<R>, int64_t i) __attribute__((always_inline)) {
        const auto tile = [=]<int C>(Int<C>, int64_t j) __attribute__((always_inline)) {
          T totals[R * C];
          distances<R, C>(a_rows + i * a.stride, a.stride, b_rows + j * b.stride, b.stride, run, totals);
          ADDEROPS_UNROLL
          for (int r = 0; r < R; ++r) {
            T *to = out + (i + r) * a.output_stride + j;
            const Vec<T, C> row = sign * load<T, C>(totals + r * C);
            store(to, run.begin ? load<T, C>(to) + row : row);
          }
        };
        in_blocks<4, 1>(right, tile, left);
      };
      in_blocks<kTall, 1>(bottom, strip, top);
    }
    if (const T *bias = call.operand)
      for (int64_t i = top; i < bottom; ++i)
        for (int64_t j = left; j < right; ++j)
          out[i * a.output_stride + j] += bias[group * conv.out_channels + (along_input ? i : j)];
  });
  if (call.epilogue && !call.direct)
    call.epilogue->apply(call);
}

template <class T> void RowPairs<T>::input_grad(const Call<T> &call) {
  const Pairs pairs = *Pairs::of(call.conv);
  gradient<HardTanh>(call, pairs, pairs.input, call.input, pairs.weight, call.weight);
}

template <class T> void RowPairs<T>::weight_grad(const Call<T> &call) {
  const Pairs pairs = *Pairs::of(call.conv);
  gradient<Identity>(call, pairs, pairs.weight, call.weight, pairs.input, call.input);
}

template struct RowPairs<float>;
template struct RowPairs<double>;

} // namespace adderops
