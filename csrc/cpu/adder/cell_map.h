// Copies between a tensor in either layout and packed cells, which hold one channel after another.
#pragma once

#include <vector>

#include "epilogue.h"

namespace adderops {

// Says which pixel each cell stands for. It is built once for a tile and serves all its channels.
template <class T> class CellMap {
public:
  // Starts a map of `cells` cells, a whole number of vectors, with pixels `column_step` apart in a run.
  void reset(const Image &image, int64_t cells, int64_t column_step);
  // Runs come in ascending order of cells.
  void add_run(int64_t cell, int64_t offset, int64_t count);

  // The distance between packed channels. It leaves a vector of zeros after the cells, for shifted reads.
  int64_t stride() const { return stride_; }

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
  void pack_transposed(const T *tensor, int64_t channels, T *packed) const;
  template <class FinishOf>
  void unpack_transposed(const T *packed, int64_t channels, T *tensor, const FinishOf &finish_of) const;

  bool transposed_;
  int64_t cells_, stride_, channel_stride_, step_;
  std::vector<int64_t> offsets_; // channels-last: each cell's pixel
  std::vector<Piece> pieces_;    // otherwise: the runs,
  std::vector<int64_t> gaps_;    // the vectors of zeros between them,
  int64_t covered_;              // and the end of what those write
};

} // namespace adderops
