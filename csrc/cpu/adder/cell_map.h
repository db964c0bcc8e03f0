// Copies between a tensor in either layout and packed cells, which hold one channel after another.
#pragma once

#include <vector>

#include "epilogue.h"
#include "lookahead.h"

namespace adderops {

// Says which pixel each cell stands for. It is built once for a tile and serves all its channels.
template <class T> class CellMap {
public:
  // What copying a vector counts for in a Lookahead, which keeps fetching meanwhile.
  static constexpr int64_t kCopyWork = 8;

  explicit CellMap(Lookahead &ahead) : ahead_(ahead) {}

  // Starts a map of `cells` cells, a whole number of vectors, with pixels `column_step` apart in a run.
  // Without `may_stride`, a channels-last tensor is always transposed, as an epilogue needs.
  void reset(const Image &image, int64_t cells, int64_t column_step, bool may_stride);
  // Runs come in ascending order of cells.
  void add_run(int64_t cell, int64_t offset, int64_t count);

  // Lets the tensor stand for the packed cells, if its first `cells` are just that. Nothing need be copied
  // then.
  void try_in_place(int64_t cells) { in_place_ = !transposed_ && step_ == 1 && run_ >= cells; }
  bool in_place() const { return in_place_; }

  // The distance between channels. Packed ones are followed by a vector of zeros, for shifted reads.
  int64_t stride() const { return in_place_ ? channel_stride_ : stride_; }
  int64_t packed_stride() const { return in_place_ ? 0 : stride_; }

  // `tensor` points at the first channel to copy. Cells outside every run are packed as zeros.
  void pack(const T *tensor, int64_t channels, T *packed) const;
  void unpack(const T *packed, int64_t channels, T *tensor) const;
  // For maps whose runs have no gaps between their pixels.
  void unpack(const T *packed, int64_t channels, T *tensor, const Epilogue<T> &epilogue) const;

private:
  struct Piece { // at most a vector's worth of a run
    int64_t cell, offset, count;
  };
  static constexpr int64_t kNoPixel = -1;

  template <int Step> void pack_planar(const T *tensor, int64_t channels, T *packed) const;
  // `finish_of(channel)` gives the function (values, offset, lanes) that each vector passes through.
  template <int Step, class FinishOf>
  void unpack_planar(const T *packed, int64_t channels, T *tensor, const FinishOf &finish_of) const;
  template <class Square> void each_square(int64_t channels, const Square &square) const;
  void pack_transposed(const T *tensor, int64_t channels, T *packed) const;
  template <class FinishOf>
  void unpack_transposed(const T *packed, int64_t channels, T *tensor, const FinishOf &finish_of) const;

  Lookahead &ahead_;
  bool transposed_, in_place_;
  int64_t run_; // the cells from 0 on that are neighbours in the tensor too
  int64_t cells_, stride_, channel_stride_, step_, reach_;
  std::vector<int64_t> offsets_; // channels-last: each cell's pixel
  std::vector<Piece> pieces_;    // otherwise: the runs,
  std::vector<int64_t> gaps_;    // the vectors of zeros between them,
  int64_t covered_;              // and the end of what those write
};

} // namespace adderops
