// Getting large maps to and from memory at its full rate.
#pragma once

#include <limits>

#include "cpu/ghost/maps.h"

namespace adderops::ghost {

inline constexpr int64_t kLine = 64;
// A larger result would not stay in a last-level cache for its reader, so it is streamed past the caches.
inline constexpr int64_t kStreamBytes = 16 << 20;

// `count` runs of `bytes`, each `stride` bytes after the last.
struct Runs {
  char *start = nullptr;
  int64_t bytes = 0, count = 0, stride = 0;
};

// Planes `stride` elements apart, or with `planes` 1 a contiguous stretch.
template <class T> Runs runs(const T *data, int64_t size, int64_t planes = 1, int64_t stride = 0) {
  constexpr int64_t kSize = sizeof(T);
  if (size == stride)
    size *= std::exchange(planes, 1);
  return {reinterpret_cast<char *>(const_cast<T *>(data)), size * kSize, planes, stride * kSize};
}

// Draws memory into L2, in address order.
class Prefetcher {
public:
  void clear() { count_ = current_ = lines_ = each_ = left_ = 0; }
  void add(Runs runs) {
    regions_[count_++] = runs;
    lines_ += runs.count * (runs.bytes / kLine + 1);
  }
  void spread_over(int64_t steps) { each_ = ceil_div(lines_, steps); }

  ADDEROPS_INLINE void step() {
    for (int64_t wanted = each_; wanted && (left_ || next_run());) {
      const int64_t lines = std::min(wanted, left_);
      for (int64_t line = 0; line < lines; ++line)
        __builtin_prefetch(reinterpret_cast<const void *>(next_ + line * kLine), 0, 2);
      next_ += lines * kLine, left_ -= lines, wanted -= lines;
    }
  }

private:
  ADDEROPS_INLINE bool next_run() {
    if (current_ == count_)
      return false;
    Runs &runs = regions_[current_];
    next_ = uintptr_t(runs.start), left_ = runs.bytes / kLine + 1;
    if (--runs.count)
      runs.start += runs.stride;
    else
      ++current_;
    return true;
  }

  Runs regions_[3];
  int64_t count_ = 0, current_ = 0, lines_ = 0, each_ = 0, left_ = 0;
  uintptr_t next_ = 0;
};

// Copies a buffer out with streaming stores, which spare the reading of lines that are only overwritten.
class Drain {
public:
  void start(const void *from, Runs to, int64_t steps) {
    finish();
    from_ = static_cast<const float *>(from), runs_ = to;
    each_ = ceil_div(to.count * (to.bytes / kVectorBytes + 1), steps);
  }
  void finish() {
    advance(std::numeric_limits<int64_t>::max());
#ifdef __x86_64__
    _mm_sfence();
#endif
  }
  ADDEROPS_INLINE void step() { advance(each_); }

private:
  ADDEROPS_INLINE void advance(int64_t wanted) {
    while (wanted && (left_ || runs_.count)) {
      if (!left_)
        next_run();
      const int64_t vectors = std::min(wanted, left_);
      const float *from = body_;
      float *to = to_;
      for (int64_t i = 0; i < vectors; ++i, from += kLanes<float>, to += kLanes<float>)
        stream(to, load(from));
      body_ = from, to_ = to, left_ -= vectors, wanted -= vectors;
    }
  }

  // Its unaligned ends go out at once, as ordinary stores.
  ADDEROPS_INLINE void next_run() {
    float *to = reinterpret_cast<float *>(runs_.start);
    const int64_t size = runs_.bytes / sizeof(float);
    const int64_t head = std::min<int64_t>(size, -uintptr_t(to) % kVectorBytes / sizeof(float));
    const int64_t tail = (size - head) % kLanes<float>;
    if (head)
      store_first(to, load_first(from_, head), head);
    if (tail)
      store_first(to + size - tail, load_first(from_ + size - tail, tail), tail);
    body_ = from_ + head, to_ = to + head, left_ = (size - head) / kLanes<float>, from_ += size;
    if (--runs_.count)
      runs_.start += runs_.stride;
  }

  ADDEROPS_INLINE static void stream(float *to, Vec<float> value) {
#if defined(__AVX512F__)
    _mm512_stream_ps(to, value);
#elif defined(__AVX2__)
    _mm256_stream_ps(to, value);
#elif defined(__x86_64__)
    _mm_stream_ps(to, value);
#else
    store(to, value); // Arm cores detect a stream themselves
#endif
  }

  Runs runs_;
  const float *from_ = nullptr, *body_ = nullptr; // of the next run, and within this one
  float *to_ = nullptr;
  int64_t each_ = 0, left_ = 0;
};

// Tiles cross their band once for each block, in an order that the hardware cannot predict. So while one band
// is computed in L2, the next is fetched and the last drained. That overlaps with arithmetic only in bursts
// that fit the miss queues, so every inner loop takes a step for each kStepPixels.
struct Traffic {
  static constexpr int64_t kStepPixels = 8;
  Prefetcher in{};
  Drain out{};
  bool active = false;

#ifdef __SANITIZE_ADDRESS__
  __attribute__((noinline)) // an instrumented copy in every loop is slow to compile
#else
  ADDEROPS_INLINE
#endif
  void step() {
    if (active) {
      in.step();
      out.step();
    }
  }

  // Calls body(w) for each of some columns, of which there is at least one.
  template <class Body> ADDEROPS_INLINE void each(Range columns, const Body &body) {
    for (int64_t w = columns.begin; w < columns.end;) {
      step();
      const int64_t end = active ? std::min(columns.end, w + kStepPixels) : columns.end;
      do
        body(w);
      while (++w < end);
    }
  }
  template <class Body> ADDEROPS_INLINE void each(int64_t width, const Body &body) {
    each(Range{0, width}, body);
  }
};

} // namespace adderops::ghost
