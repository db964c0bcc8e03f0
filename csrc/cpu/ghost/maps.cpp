// Copies between maps and lanes. Planes are transposed a square of vectors at a time.
#include "cpu/ghost/maps.h"

namespace adderops::ghost {
namespace {

// Calls body(first, count) for squares that cover `pixels`. A last whole one overlaps the one before.
template <int Side, class Body> ADDEROPS_INLINE void each_square(int64_t pixels, const Body &body) {
  if (pixels < Side)
    return body(0, pixels);
  for (int64_t next = 0; next < pixels; next += Side)
    body(std::min(next, pixels - Side), Side);
}

#ifdef __AVX512F__
// The channels of a filter lie `step` apart, if the multiplier is over 1. For each vector of memory that
// holds some of `count` such, calls body(offset, their places, the lane of each, their lanes, the place of
// each).
template <class Body> ADDEROPS_INLINE void each_spread_vector(int step, int count, const Body &body) {
  for (int lane = 0; lane < count;) {
    const int first = lane;
    uint32_t places = 0;
    Vec<int32_t> lane_at{}, place_of{};
    for (int place = 0; lane < count && place < kLanes<float>; ++lane, place += step)
      places |= 1u << place, lane_at[place] = lane, place_of[lane] = place;
    body(int64_t(first) * step, places, __m512i(lane_at), (1u << lane) - (1u << first), __m512i(place_of));
  }
}
#endif

} // namespace

template <class T> void gather(const Maps<T> &maps, int64_t n, Lanes lanes, Range pixels, Pixels<T> to) {
  constexpr int kSide = kLanes<T>;
  const int64_t across = lanes.step * maps.channel, along = maps.pixel, size = pixels.size();
  with_storage<T>(maps.dtype, [=, &maps]<class S>(S) {
    const S *from = maps.template at<S>(n, lanes.first, pixels.begin);
    if (across == 1) {
      for (int64_t p = 0; p < size; ++p)
        to.set(p, load_stored(from + p * along, lanes.count));
    } else if (along == 1) {
      each_square<kSide>(size, [=](int64_t p, int64_t count) ADDEROPS_INLINED {
        Vec<T> square[kSide];
        const S *line = from + p;
        ADDEROPS_UNROLL
        for (int lane = 0; lane < kSide; ++lane, line += lane < lanes.count ? across : 0)
          square[lane] = lane < lanes.count ? load_stored(line, count) : Vec<T>{};
        transpose(square);
        ADDEROPS_UNROLL
        for (int i = 0; i < kSide; ++i)
          if (i < count)
            to.set(p + i, square[i]);
      });
    } else {
#ifdef __AVX512F__
      if constexpr (std::is_same_v<S, float>)
        if (across < kSide)
          return each_spread_vector(
              across, lanes.count, [=](int64_t offset, auto places, auto, auto own, auto place_of) {
                for (int64_t p = 0; p < size; ++p)
                  to.set(p, Vec<T>(_mm512_mask_permutexvar_ps(
                                offset ? to[p] : Vec<T>{}, own, place_of,
                                _mm512_maskz_loadu_ps(places, from + offset + p * along))));
              });
#endif
      for (int64_t p = 0; p < size; ++p) {
        if constexpr (std::is_same_v<S, T>) {
          to.set(p, Vec<T>{});
          for (int64_t lane = 0; lane < lanes.count; ++lane)
            to.data[p * to.pitch + lane] = from[lane * across + p * along];
        } else {
          S picked[kSide]{};
          for (int64_t lane = 0; lane < lanes.count; ++lane)
            picked[lane] = from[lane * across + p * along];
          to.set(p, load_stored(picked, kSide));
        }
      }
    }
  });
}

template <class T> void scatter(Pixels<T> from, const Maps<T> &maps, int64_t n, Lanes lanes, Range pixels) {
  constexpr int kSide = kLanes<T>;
  const int64_t across = lanes.step * maps.channel, along = maps.pixel, size = pixels.size();
  with_storage<T>(maps.dtype, [=, &maps]<class S>(S) {
    S *to = maps.template at<S>(n, lanes.first, pixels.begin);
    if (across == 1) {
      for (int64_t p = 0; p < size; ++p)
        store_stored(to + p * along, from[p], lanes.count);
    } else if (along == 1) {
      each_square<kSide>(size, [=](int64_t p, int64_t count) ADDEROPS_INLINED {
        Vec<T> square[kSide];
        ADDEROPS_UNROLL
        for (int i = 0; i < kSide; ++i)
          square[i] = i < count ? from[p + i] : Vec<T>{};
        transpose(square);
        ADDEROPS_UNROLL
        for (int lane = 0; lane < kSide; ++lane)
          if (lane < lanes.count)
            store_stored(to + lane * across + p, square[lane], count);
      });
    } else {
#ifdef __AVX512F__
      if constexpr (std::is_same_v<S, float>)
        if (across < kSide)
          return each_spread_vector(
              across, lanes.count, [=](int64_t offset, auto places, auto lane_at, auto, auto) {
                for (int64_t p = 0; p < size; ++p)
                  _mm512_mask_storeu_ps(to + offset + p * along, places,
                                        _mm512_maskz_permutexvar_ps(-1, lane_at, from[p]));
              });
#endif
      for (int64_t p = 0; p < size; ++p) {
        S values[kSide];
        store_stored(values, from[p], kSide);
        for (int64_t lane = 0; lane < lanes.count; ++lane)
          to[lane * across + p * along] = values[lane];
      }
    }
  });
}

template <class T> void interleave(const Maps<T> &maps, int64_t n, int64_t channels, Range pixels, T *to) {
  if (maps.channel == 1 && maps.pixel == channels) {
    with_storage<T>(maps.dtype, [=, &maps]<class S>(S) {
      const S *from = maps.template at<S>(n, 0, pixels.begin);
      each_vector<T>(pixels.size() * channels, [=](int64_t i, int64_t count) ADDEROPS_INLINED {
        store_first(to + i, load_stored(from + i, count), count);
      });
    });
  } else if (channels == 3 && maps.pixel == 1 &&
             !maps.narrow()) { // images, for which the compiler finds shuffles
    [](const T *__restrict from, int64_t plane, int64_t size, T *__restrict to) {
      for (int64_t p = 0; p < size; ++p)
        for (int64_t c = 0; c < 3; ++c)
          to[p * 3 + c] = from[c * plane + p];
    }(maps.at(n, 0, pixels.begin), maps.channel, pixels.size(), to);
  } else {
    for (int64_t block = 0; block * kLanes<T> < channels; ++block) {
      const Lanes lanes = block_lanes<T>(block, channels);
      gather(maps, n, lanes, pixels, {to + lanes.first, channels, lanes.count});
    }
  }
}

template void gather(const Maps<float> &, int64_t, Lanes, Range, Pixels<float>);
template void gather(const Maps<double> &, int64_t, Lanes, Range, Pixels<double>);
template void scatter(Pixels<float>, const Maps<float> &, int64_t, Lanes, Range);
template void scatter(Pixels<double>, const Maps<double> &, int64_t, Lanes, Range);
template void interleave(const Maps<float> &, int64_t, int64_t, Range, float *);
template void interleave(const Maps<double> &, int64_t, int64_t, Range, double *);

} // namespace adderops::ghost
