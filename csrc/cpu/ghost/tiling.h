// Shares out one pass over some maps, and keeps their memory moving.
//
// A band is some rows of one sample, or a few small samples. A task takes a run of bands, for all the columns
// (groups of channels) or, where there are too few bands, for some. Sums over the batch are kept for each
// slice of bands and added in order. The slices follow from the sizes alone, so the sums have the same bits
// on any number of threads.
#pragma once

#include "cpu/ghost/maps.h"
#include "cpu/ghost/traffic.h"

namespace adderops::ghost {

// Vector multiply-adds worth waking a thread for: a few microseconds.
inline constexpr int64_t kThreadWork = 8 << 10;

// The work of moving that many values, each vector taking about as long as eight multiply-adds.
template <class T> constexpr int64_t moving(int64_t values) { return 8 * values / kLanes<T>; }

struct Job {
  int64_t batch, height, width, columns;
  int64_t bytes, work;      // of a sample: what passes through the cache, and vector multiply-adds
  int64_t least_rows = 1;   // of a band that is cut to fit the cache
  int64_t shared_rows = 6;  // with fewer for each thread, they rather share the columns
  int64_t unit = 1;         // rows that are best kept together
  int64_t slice_pixels = 0; // if the pass sums: how many pixels are worth sums of their own
};

template <class T> struct Pass {
  Maps<T> read[2], written;
  double steps = 0; // about how many Traffic steps a row takes in all
};

template <class T> class Walk;

class Tiling {
public:
  Tiling(const Job &job, const adderops_runtime &runtime);

  int64_t slices() const { return slices_; }
  bool cuts_samples() const { return cuts_ > 1; }
  int64_t most_samples() const { return ceil_div(job_.batch, bundles_); }
  int64_t most_rows() const { return std::min(job_.height, ceil_div(units_, cuts_) * job_.unit); }

  // Calls body(walk) for every task.
  template <class T, class Body> void run(const Pass<T> &pass, const Body &body) const {
    if (const Maps<T> &maps = pass.written; maps.data)
      prefer_huge_pages(maps.address(0, 0, 0), job_.batch * maps.sample * maps.element_bytes());
    parallel_tasks(runtime_, threads_, runs_ * groups_, [&](int64_t task) {
      Walk<T> walk(*this, pass, task);
      body(walk);
    });
  }

private:
  template <class T> friend class Walk;

  Job job_;
  const adderops_runtime &runtime_;
  int64_t threads_, cuts_, units_, bundles_, slices_, runs_, groups_;
};

struct Band {
  Range samples, rows;
};

// Takes one task through its bands: `while (walk.next())`.
template <class T> class Walk : public Band {
public:
  Walk(const Tiling &tiling, const Pass<T> &pass, int64_t task);
  bool next();

  Range columns;
  int64_t slice;
  bool opens_slice;
  Maps<T> written; // may stand in for the pass's, so it cannot be read before it is written
  Traffic traffic;

private:
  Band band(int64_t index) const;
  Runs runs(const Maps<T> &maps, Band band) const;
  Maps<T> stand_in();

  const Tiling &tiling_;
  const Pass<T> &pass_;
  Range bands_;
  int64_t index_, slice_end_, steps_ = 0;
  bool streams_;
  Buffer stand_ins_[2];
};

} // namespace adderops::ghost
