// A frame holds a box of pixels as one vector of channels each, with zeros where the box leaves the image.
// The register tiles of channel lanes then see neither layout nor padding, and every load is aligned.
#pragma once

#include <array>
#include <span>

#include "cpu/adder/stencil.h"
#include "cpu/simd.h"

namespace adderops::narrow {

template <class T> class Frame {
  static constexpr int L = kLanes<T>;

public:
  using Index = Scalar<Bits<Vec<T>>>;
  using Shape = std::array<int64_t, 3>; // images, rows and columns

  static constexpr int kSlack = 6; // vectors of zeros after the last pixel

  // Each slot takes `width` lanes.
  Frame(const Image &image, Shape shape, int64_t planes, int64_t width, Scratch &memory)
      : image_(image), shape_(shape), planes_(planes), width_(width),
        data_(memory.get<T>(planes * plane_stride() + kSlack * L)) {
    std::fill_n(data_ + planes * plane_stride(), kSlack * L, T(0));
    if (image.channels_last())
      return;
    const int64_t rows = shape[2] < image.size[1] ? 1 : shape[1], columns = std::min(shape[2], image.size[1]);
    cells_.resize(rows * columns);
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t q = 0; q < columns; ++q)
        cells_[r * columns + q] = int32_t(offset(0, r, q));
  }

  T *data() const { return data_; }
  int64_t offset(int64_t n, int64_t row, int64_t column) const {
    return ((n * shape_[1] + row) * shape_[2] + column) * L;
  }
  int64_t plane_stride() const { return offset(shape_[0], 0, 0); }

  // Gives each slot a box of pixels, which may reach outside the image.
  void place(std::span<const Box> boxes) {
    slots_ = boxes.size();
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const auto &[images, rows, columns] = boxes[slot];
      const auto inside = [&](Range of, int axis) {
        const auto at = [&](int64_t pixel) { return std::clamp<int64_t>(pixel - of.begin, 0, of.size()); };
        return Range{at(0), at(image_.size[axis])};
      };
      Part &part = parts_[slot] = {images.size(), inside(rows, 0), inside(columns, 1)};
      if (part.images == 0 || part.rows.size() == 0 || part.columns.size() == 0)
        part = {};
      starts_[slot] =
          image_.offset(images.begin, rows.begin + part.rows.begin, columns.begin + part.columns.begin);
    }
  }

  // `channels` has a vector for each plane, of which `count` lanes are in use.
  void read(const T *tensor, const Index *channels, int64_t count) {
    each_run([&](Range slots, const Part &part) {
      if (slots.size() < slots_ || part != cleared_)
        clear_around(part, slots.begin * width_);
      cleared_ = slots.begin == 0 ? part : Part{-1, {}, {}};
      for (int64_t plane = 0; plane < planes_; ++plane) {
        T *to = data_ + plane * plane_stride();
        if (!image_.channels_last())
          transpose_in(tensor, channels + plane * L, count, slots, to);
        else
          for (int64_t slot = slots.begin; slot < slots.end; ++slot)
            copy_in(tensor, channels + plane * L, count, slot, to);
      }
    });
  }

  void write(T *tensor, const Index *channels, int64_t count) const {
    each_run([&](Range slots, const Part &part) {
      if (!image_.channels_last())
        return transpose_out(tensor, channels, count, slots);
      for (int64_t slot = slots.begin; slot < slots.end; ++slot)
        each_pixel(part, tensor + starts_[slot] + *channels, data_ + slot * width_,
                   [count](T *pixel, const T *cell) { store_first(pixel, load(cell), count); });
    });
  }

private:
  // What lies inside the image, in the frame's coordinates.
  struct Part {
    int64_t images;
    Range rows, columns;
    bool operator==(const Part &) const = default;
  };

  // Over the runs of slots that have the same part. A slot may overwrite the lanes of those after it.
  template <class Body> void each_run(const Body &body) const {
    for (Range run{0, 0}; run.begin < slots_; run.begin = run.end) {
      while (++run.end < slots_ && parts_[run.end] == parts_[run.begin]) {
      }
      body(run, parts_[run.begin]);
    }
  }

  void clear_around(const Part &part, int64_t lane) {
    int64_t at = 0;
    const auto clear_to = [&, data = data_ + lane](int64_t end) {
      for (; at < end; at += L)
        store_first(data + at, Vec<T>{}, L - lane);
    };
    for (int64_t plane = 0; plane < planes_; ++plane)
      for (int64_t n = 0; n < part.images; ++n)
        for (int64_t r = part.rows.begin; r < part.rows.end; ++r) {
          clear_to(offset(plane * shape_[0] + n, r, part.columns.begin));
          at += part.columns.size() * L;
        }
    clear_to(planes_ * plane_stride());
  }

  template <class U, class Body>
  ADDEROPS_INLINE void each_pixel(const Part &part, U *first, T *cells, const Body &body) const {
    const int64_t step = image_.stride[1], columns = part.columns.size();
    for (int64_t n = 0; n < part.images; ++n)
      for (int64_t r = 0; r < part.rows.size(); ++r) {
        U *pixel = first + image_.offset(n, r, 0);
        T *cell = cells + offset(n, part.rows.begin + r, part.columns.begin);
#pragma GCC unroll 2
        for (int64_t q = 0; q < columns; ++q)
          body(pixel + q * step, cell + q * L);
      }
  }

  // Takes the lanes in pieces, each from one load.
  void copy_in(const T *tensor, const Index *channels, int64_t count, int64_t slot, T *to) const {
    for (Range piece{0, 0}; piece.begin < count; piece.begin = piece.end) {
      const Index base = channels[piece.begin];
      Bits<Vec<T>> picks{};
      int64_t loaded = count;
      const bool in_order = planes_ == 1 && channels[count - 1] == base + count - 1;
      if (in_order)
        piece.end = count;
      for (; piece.end < count && channels[piece.end] < base + L; ++piece.end)
        loaded = (picks[piece.end - piece.begin] = channels[piece.end] - base) + 1;
      const int64_t lane = slot * width_ + piece.begin;
      const auto each = [&](const auto &body) {
        each_pixel(parts_[slot], tensor + starts_[slot] + base, to + lane, body);
      };
      if (!in_order)
        each([=](const T *pixel, T *cell) {
          store_first(cell, permute(load_first(pixel, loaded), picks), L - lane);
        });
      else if (count < L)
        each([=](const T *pixel, T *cell) { store_first(cell, load_first(pixel, count), L - lane); });
      else
        each([](const T *pixel, T *cell) { store(cell, load(pixel)); });
    }
  }

  // Covers a run of slots with squares of lanes and neighbouring pixels, by calling body(each lane's line,
  // first pixel, the cells' origin, their offsets, pixels). Idle lanes repeat the last line.
  template <class U, class Body>
  ADDEROPS_INLINE void each_square(U *tensor, const Index *channels, int64_t count, Range slots, T *cells,
                                   const Body &body) const {
    const Part &part = parts_[slots.begin];
    if (part.images == 0)
      return;
    U *lines[L], **line = lines;
    for (int64_t slot = slots.begin; slot < slots.end; ++slot)
      for (int64_t c = 0; c < count; ++c)
        *line++ = tensor + starts_[slot] + channels[c] * image_.channel_stride;
    std::fill(line, lines + L, line[-1]);
    const int64_t rows = part.columns.size() == image_.size[1] ? part.rows.size() : 1,
                  pixels = rows * part.columns.size();
    for (int64_t n = 0; n < part.images; ++n)
      for (int64_t r = 0; r < part.rows.size(); r += rows) {
        const int64_t first = image_.offset(n, r, 0);
        T *origin = cells + offset(n, part.rows.begin + r, part.columns.begin) + slots.begin * width_;
        if (pixels < L)
          body(lines, first, origin, cells_.data(), pixels);
        else
          for (int64_t next = 0; next < pixels; next += L) {
            const int64_t i = std::min(next, pixels - L); // the last square overlaps its neighbour
            body(lines, first + i, origin, cells_.data() + i, Int<L>{});
          }
      }
  }

  void transpose_in(const T *tensor, const Index *channels, int64_t count, Range slots, T *to) const {
    const auto squares = [&](auto lanes) {
      each_square(tensor, channels, count, slots, to,
                  [lanes](const T *const *lines, int64_t at, T *origin, const int32_t *cells, auto pixels) {
                    Vec<T> square[L];
                    ADDEROPS_UNROLL
                    for (int i = 0; i < L; ++i)
                      square[i] = load_first(lines[i] + at, pixels);
                    transpose(square);
                    ADDEROPS_UNROLL
                    for (int i = 0; i < L; ++i)
                      if (i < pixels)
                        store_first(origin + cells[i], square[i], lanes);
                  });
    };
    squares(L - slots.begin * width_);
  }

  void transpose_out(T *tensor, const Index *channels, int64_t count, Range slots) const {
    each_square(tensor, channels, count, slots, data_,
                [lanes = slots.size() * count](T *const *lines, int64_t at, const T *origin,
                                               const int32_t *cells, auto pixels) {
                  Vec<T> square[L];
                  ADDEROPS_UNROLL
                  for (int i = 0; i < L; ++i)
                    square[i] = load(origin + cells[i < pixels ? i : 0]);
                  transpose(square);
                  ADDEROPS_UNROLL
                  for (int i = 0; i < L; ++i)
                    if (i < lanes)
                      store_first(lines[i] + at, square[i], pixels);
                });
  }

  const Image &image_;
  const Shape shape_;
  const int64_t planes_, width_;
  T *const data_;
  std::vector<int32_t> cells_; // the offsets of a contiguous run of pixels
  int64_t slots_ = 0, starts_[L];
  Part parts_[L], cleared_{-1, {}, {}};
};

} // namespace adderops::narrow
