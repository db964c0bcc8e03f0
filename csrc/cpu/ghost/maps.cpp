// Transposes between planes and lanes, a square of vectors at a time.
#include "cpu/ghost/maps.h"

namespace adderops::ghost {

template <class T>
void gather(const T *from, int64_t lane_stride, int64_t pixel_stride, int64_t lanes, int64_t pixels,
            Vec<T> *to) {
  constexpr int kSide = kLanes<T>;
  if (pixel_stride != 1 || pixels < kSide) {
    for (int64_t p = 0; p < pixels; ++p) {
      to[p] = Vec<T>{};
      for (int64_t lane = 0; lane < lanes; ++lane)
        to[p][lane] = from[lane * lane_stride + p * pixel_stride];
    }
    return;
  }
  for (int64_t next = 0; next < pixels; next += kSide) {
    const int64_t p = std::min(next, pixels - kSide); // the last square overlaps the one before
    Vec<T> square[kSide];
    ADDEROPS_UNROLL
    for (int lane = 0; lane < kSide; ++lane)
      square[lane] = lane < lanes ? load(from + lane * lane_stride + p) : Vec<T>{};
    transpose(square);
    ADDEROPS_UNROLL
    for (int i = 0; i < kSide; ++i)
      to[p + i] = square[i];
  }
}

template <class T>
void scatter(const Vec<T> *from, int64_t lane_stride, int64_t pixel_stride, int64_t lanes, int64_t pixels,
             T *to) {
  constexpr int kSide = kLanes<T>;
  if (pixel_stride != 1 || pixels < kSide) {
    for (int64_t p = 0; p < pixels; ++p)
      for (int64_t lane = 0; lane < lanes; ++lane)
        to[lane * lane_stride + p * pixel_stride] = from[p][lane];
    return;
  }
  for (int64_t next = 0; next < pixels; next += kSide) {
    const int64_t p = std::min(next, pixels - kSide);
    Vec<T> square[kSide];
    ADDEROPS_UNROLL
    for (int i = 0; i < kSide; ++i)
      square[i] = from[p + i];
    transpose(square);
    ADDEROPS_UNROLL
    for (int lane = 0; lane < kSide; ++lane)
      if (lane < lanes)
        store(to + lane * lane_stride + p, square[lane]);
  }
}

template void gather(const float *, int64_t, int64_t, int64_t, int64_t, Vec<float> *);
template void gather(const double *, int64_t, int64_t, int64_t, int64_t, Vec<double> *);
template void scatter(const Vec<float> *, int64_t, int64_t, int64_t, int64_t, float *);
template void scatter(const Vec<double> *, int64_t, int64_t, int64_t, int64_t, double *);

} // namespace adderops::ghost
