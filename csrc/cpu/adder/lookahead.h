// Prefetches what packing will touch next, a few lines at a time from inside the arithmetic. Tiles read and
// write many short rows, which the processor's own prefetcher does not foresee.
#pragma once

#include <vector>

#include "cpu/simd.h"
#include "stencil.h"

namespace adderops {

inline constexpr int64_t kCacheLine = 64;

ADDEROPS_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<void *>(address), 0, 2);
}

class Lookahead {
public:
  // Prefetching costs up to a tenth of the time. It pays only for tensors that the last-level cache is
  // unlikely to hold beside those of other layers. `inputs` counts those of the input's size.
  static bool pays(const Conv &conv, int64_t element_size, int64_t inputs = 1) {
    constexpr int64_t kFarBytes = 12 << 20;
    return inputs * conv.input.elements(conv.batch) + conv.output.elements(conv.batch) >
           kFarBytes / element_size;
  }

  void clear() { spans_.clear(), next_ = 0, lines_ = 0, at_ = end_ = 0, rate_ = 0; }

  // Queues some channels of a box of pixels, taking every `row_step`th row.
  template <class T>
  void add(const T *tensor, const Image &image, Box box, Range channels, int64_t row_step = 1) {
    if (!tensor || box.rows.size() <= 0 || box.columns.size() <= 0 || channels.size() <= 0)
      return;
    struct Extent {
      int64_t count, stride;
    };
    const Extent c{channels.size(), image.channel_stride}, x{box.columns.size(), image.stride[1]};
    const Extent y{ceil_div(box.rows.size(), row_step), image.stride[0] * row_step};
    const bool last = image.channels_last();
    Extent loops[] = {last ? x : y, last ? y : c, {box.images.size(), image.batch_stride}};
    int64_t run = (last ? c : x).count;
    for (Extent &loop : loops)
      if (loop.stride == run)
        run *= std::exchange(loop.count, 1);
    const T *first = tensor + image.offset(box.images.begin, box.rows.begin, box.columns.begin) +
                     channels.begin * image.channel_stride;
    for (int64_t k = 0; k < loops[2].count; ++k)
      for (int64_t j = 0; j < loops[1].count; ++j)
        for (int64_t i = 0; i < loops[0].count; ++i) {
          const T *from = first + k * loops[2].stride + j * loops[1].stride + i * loops[0].stride;
          const Span &span = spans_.emplace_back(Span{uintptr_t(from) & -kCacheLine, uintptr_t(from + run)});
          lines_ += ceil_div(span.end - span.begin, kCacheLine);
        }
  }

  // Spreads the queue over `work` units, of whatever `advance` will be told.
  void pace(int64_t work) { rate_ = (lines_ << kFraction) / work + 1, credit_ = 0; }

  ADDEROPS_INLINE void advance(int64_t work) {
    credit_ += work * rate_;
    for (int64_t lines = credit_ >> kFraction; lines > 0;) {
      if (at_ >= end_) {
        if (next_ == spans_.size())
          break;
        at_ = spans_[next_].begin, end_ = spans_[next_].end, ++next_;
      }
      uintptr_t at = at_;
      for (const uintptr_t end = end_; at < end && lines > 0; at += kCacheLine, --lines)
        prefetch(at);
      at_ = at;
    }
    credit_ &= (1 << kFraction) - 1;
  }

private:
  static constexpr int kFraction = 12; // bits of rate_ and credit_ below one line
  struct Span {
    uintptr_t begin, end;
  };
  std::vector<Span> spans_;
  size_t next_ = 0;
  uintptr_t at_ = 0, end_ = 0;
  int64_t lines_ = 0, rate_ = 0, credit_ = 0;
};

} // namespace adderops
