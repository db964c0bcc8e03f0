#include "cpu/ghost/tiling.h"

#include <cmath>
#include <numeric>

namespace adderops::ghost {
namespace {

// A band's input and output stay in L2, beside the next band's, while its columns take their turns.
constexpr int64_t kBandBytes = 256 << 10;
// Small samples share a band up to this many pixels, which fills the tiles of a matrix product.
constexpr int64_t kBandPixels = 64;
// A tile's sums are plain ones, whose error grows with the rows that they run over.
constexpr int64_t kSummedRows = 64;
// So that a slow core holds up the others little. The first band of a run is not prefetched.
constexpr int64_t kRunsPerThread = 4, kBandsPerRun = 6;
// Slices, until the sums within each would grow longer than the sum of all.
constexpr int64_t kSlices = 32;

// Unlike `part`, it spreads the longer stretches evenly, so that runs of them are even too.
Range stretch(int64_t size, int64_t parts, int64_t index) {
  return {index * size / parts, (index + 1) * size / parts};
}

} // namespace

Tiling::Tiling(const Job &job, const adderops_runtime &runtime) : job_(job), runtime_(runtime) {
  const int64_t batch = job.batch, height = job.height, pixels = height * job.width;
  const int64_t useful = std::max<int64_t>(1, batch * job.work / kThreadWork);
  threads_ = std::min(useful, runtime.threads);
  const int64_t parts = job.slice_pixels ? std::min<int64_t>(useful, 2) : threads_;

  // Samples are cut so that each part gets as many bands, and then further to fit the cache.
  const int64_t even =
      batch >= 4 * parts ? 1 : std::min(parts / std::gcd(parts, batch), ceil_div(4 * parts, batch));
  const int64_t shares = std::clamp<int64_t>(height / (job.columns > 1 ? job.shared_rows : 2), 1, even);
  const int64_t tall =
      job.slice_pixels && job.unit < kSummedRows ? ceil_div(height, shares * kSummedRows) : 1;
  const int64_t fitting = std::max(ceil_div(job.bytes, shares * kBandBytes), tall);
  cuts_ = shares * std::clamp<int64_t>(height / shares / job.least_rows, 1, fitting);
  if (height < job.unit * cuts_ * (cuts_ == shares ? 4 : 1)) // whole units would be too uneven
    job_.unit = 1;
  units_ = ceil_div(height, job_.unit);

  const int64_t together = cuts_ > 1 ? 1 : std::max<int64_t>(1, kBandPixels / pixels);
  bundles_ = ceil_div(batch, together);
  if (bundles_ > 1 || job.columns == 1)
    bundles_ = std::min(batch, round_up(bundles_, parts));

  slices_ = bundles_ * cuts_;
  if (job.slice_pixels) {
    const uint64_t worth = std::clamp<int64_t>(batch * pixels / job.slice_pixels, 1, kSlices);
    slices_ = std::min(slices_, std::max<int64_t>(std::bit_floor(worth), std::sqrt(slices_)));
  }
  const int64_t each = std::clamp<int64_t>(bundles_ * cuts_ / threads_ / kBandsPerRun, 1, kRunsPerThread);
  runs_ = threads_ == 1 ? 1 : std::min(slices_, threads_ * each);
  groups_ = std::min(job.columns, ceil_div(threads_, runs_));
}

template <class T>
Walk<T>::Walk(const Tiling &tiling, const Pass<T> &pass, int64_t task)
    : columns(stretch(tiling.job_.columns, tiling.groups_, task % tiling.groups_)), written(pass.written),
      tiling_(tiling), pass_(pass) {
  const int64_t count = tiling.bundles_ * tiling.cuts_;
  const Range slices = stretch(tiling.slices_, tiling.runs_, task / tiling.groups_);
  bands_ = {stretch(count, tiling.slices_, slices.begin).begin,
            stretch(count, tiling.slices_, slices.end - 1).end};
  index_ = slice_end_ = bands_.begin, slice = slices.begin - 1;
  traffic.active = pass.steps > 0 && tiling.groups_ == 1 && bands_.size() > 1;
  streams_ = traffic.active && !written.narrow() && !written.is_slice &&
             tiling.job_.batch * written.sample * int64_t(sizeof(T)) >= kStreamBytes;
}

template <class T> bool Walk<T>::next() {
  if (streams_ && index_ > bands_.begin)
    traffic.out.start(written.data, runs(pass_.written, *this), steps_);
  if (index_ == bands_.end) {
    if (streams_)
      traffic.out.finish();
    return false;
  }
  if ((opens_slice = index_ == slice_end_))
    slice_end_ = stretch(tiling_.bundles_ * tiling_.cuts_, tiling_.slices_, ++slice).end;
  static_cast<Band &>(*this) = band(index_++);
  if (traffic.active) {
    steps_ = std::ceil(pass_.steps * samples.size() * rows.size());
    traffic.in.clear();
    if (index_ < bands_.end) {
      const Band ahead = band(index_);
      for (const Maps<T> *maps : {&pass_.read[0], &pass_.read[1], streams_ ? nullptr : &pass_.written})
        if (maps && maps->data)
          traffic.in.add(runs(*maps, ahead));
    }
    traffic.in.spread_over(steps_);
  }
  if (streams_)
    written = stand_in();
  return true;
}

template <class T> Band Walk<T>::band(int64_t index) const {
  const Job &job = tiling_.job_;
  const Range units = stretch(tiling_.units_, tiling_.cuts_, index % tiling_.cuts_);
  return {stretch(job.batch, tiling_.bundles_, index / tiling_.cuts_),
          {units.begin * job.unit, std::min(job.height, units.end * job.unit)}};
}

// The maps may have another height than the job's, of which the band then takes its share.
template <class T> Runs Walk<T>::runs(const Maps<T> &maps, Band band) const {
  char *const start = static_cast<char *>(maps.address(band.samples.begin, 0, 0));
  const int64_t element = maps.element_bytes(), height = tiling_.job_.height;
  if (!tiling_.cuts_samples())
    return {start, band.samples.size() * maps.sample * element, 1, 0};
  const int64_t run = maps.channel == 1 ? maps.sample : maps.channel; // with all its rows
  const auto place = [&](int64_t row) {
    return (run / height * row + run % height * row / height) * element;
  };
  const int64_t begin = place(band.rows.begin);
  return {start + begin, place(band.rows.end) - begin, maps.sample / run, run * element};
}

// The band's part of the written maps, in one of two buffers that take turns.
template <class T> Maps<T> Walk<T>::stand_in() {
  const Maps<T> &maps = pass_.written;
  const int64_t width = tiling_.job_.width, sample = maps.sample / tiling_.job_.height * rows.size();
  return {stand_ins_[index_ % 2].template get<T>(samples.size() * sample), sample,
          maps.channel == 1 ? 1 : rows.size() * width, maps.pixel,
          -samples.begin * sample - rows.begin * width * maps.pixel};
}

template class Walk<float>;
template class Walk<double>;

} // namespace adderops::ghost
