#include "cpu/ghost/convolution.h"

namespace adderops::ghost {
namespace {

// A product of up to this many rows takes little longer than its weights do to arrive from L3.
constexpr int64_t kFewRows = 256;
// Each band reads all the weights again, so it has at least about this many pixels.
constexpr int64_t kLeastPixels = 196;
// Rows of smaller planes are read where they lie. In larger ones they would fall on few sets of L1.
constexpr int64_t kNearPlaneBytes = 1000;

} // namespace

template <class T> Job Convolution<T>::job(int64_t batch) const {
  const int64_t pixels = output_height() * output_width();
  const int64_t values = channels * height * width + panels.vectors * kLanes<T> * pixels;
  // A lone row waits for its weights, as long as a whole tile of rows takes.
  const int64_t rows = std::max(pixels, ceil_div(kTileRows, batch));
  return {.batch = batch,
          .height = output_height(),
          .width = output_width(),
          .columns = panels.count,
          .bytes = values * int64_t(sizeof(T)),
          .work = rows * panels.vectors * depth() + moving<T>(values) / 2,
          .least_rows = ceil_div(kLeastPixels, output_width()),
          .shared_rows = ceil_div(kLeastPixels / 2, output_width())};
}

template <class T> double Convolution<T>::row_steps(bool planes) const {
  if (planes)
    return double(width) /
           (kPanelVectors * kLanes<T>)*(ceil_div(panels.columns, kTileRows) * ceil_div(channels, kStepDepth) +
                                        ceil_div(channels, kPackStepDepth));
  return double(output_width()) / kTileRows * panels.count * kernel[0] *
         ceil_div(kernel[1] * channels, kStepDepth);
}

template <class T> void Convolution<T>::pack(Range some_panels, T *to) const {
  Traffic idle;
  for (int64_t panel = some_panels.begin; panel < some_panels.end; ++panel) {
    pack_panel(weights, 0, panels.column_range(panel), {0, depth()}, to, idle);
    to += panels.vector_range(panel).size() * kLanes<T> * depth();
  }
}

template <class T>
Product<T>::Product(const Convolution<T> &conv, const Maps<T> &input, Range panels, Traffic &traffic)
    : conv_(conv), input_(input), panels_(panels), traffic_(traffic) {
  const Range vectors = conv.panels.vector_range(panels);
  if (conv.packed) {
    first_panel_ = conv.packed + vectors.begin * kLanes<T> * conv.depth();
  } else {
    T *packed = packed_.get<T>(vectors.size() * kLanes<T> * conv.depth());
    conv.pack(panels, packed);
    first_panel_ = packed;
  }
}

template <class T> const T *Product<T>::weights(int64_t panel) const {
  return first_panel_ +
         conv_.panels.vector_range(Range{panels_.begin, panel}).size() * kLanes<T> * conv_.depth();
}

template <class T> void Product<T>::load(Band band) {
  band_ = band;
  if (!band.rows.size())
    return;
  if (!conv_.is_pointwise())
    return load_padded();
  const int64_t n = band.samples.begin, depth = conv_.channels;
  const Range pixels{band.rows.begin * conv_.width, band.rows.end * conv_.width};
  const int64_t count = band.samples.size() * pixels.size();
  const bool near = band.samples.size() == 1 && input_.channel * int64_t(sizeof(T)) < kNearPlaneBytes;
  if (!input_.narrow() && (input_.channel == 1 || near)) {
    rows_ = {input_.at(n, 0, pixels.begin), count, input_.pixel, depth, input_.channel};
    return;
  }
  T *copy = staged_.get<T>(count * depth);
  for (int64_t i = 0; i < band.samples.size(); ++i)
    interleave(input_, n + i, depth, pixels, copy + i * pixels.size() * depth);
  rows_ = {copy, count, depth, depth};
}

// In a zero-padded channels-last copy of the input rows, each row of a window is one segment of a product.
template <class T> void Product<T>::load_padded() {
  const int64_t channels = conv_.channels, width = conv_.width, stride = conv_.stride, size = conv_.kernel[0];
  const int64_t margin = conv_.kernel[1] / 2 * channels, length = width * channels + 2 * margin;
  const int64_t step = std::min(stride, size); // rows that no window meets are left out
  const int64_t count = (band_.rows.size() - 1) * step + size;
  T *to = staged_.get<T>(band_.samples.size() * count * length);
  rows_ = {to, conv_.output_width(), stride * channels, conv_.kernel[1] * channels, 1, size, length};
  for (int64_t n = band_.samples.begin; n < band_.samples.end; ++n)
    for (int64_t i = 0; i < count; ++i, to += length) {
      const int64_t h = (band_.rows.begin + i / step) * stride + i % step - size / 2;
      const bool inside = h >= 0 && h < conv_.height;
      std::fill_n(to, inside ? margin : length, T(0));
      if (inside) {
        interleave(input_, n, channels, {h * width, (h + 1) * width}, to + margin);
        std::fill_n(to + length - margin, margin, T(0));
      }
    }
}

template <class T> void Product<T>::write_pixels(int64_t panel, T *to, int64_t pitch) {
  const int64_t height = band_.rows.size(), columns = conv_.panels.column_range(panel).size();
  const T *const own = weights(panel);
  if (!height)
    return;
  if (conv_.is_pointwise()) {
    // With no next band to fetch, the weights that come next are the likeliest to be far away.
    Traffic ahead{.active = conv_.packed && !traffic_.active && rows_.count <= kFewRows};
    if (ahead.active) {
      const int64_t size = round_up(columns, kLanes<T>) * conv_.depth();
      ahead.in.add(runs(own + size, size));
      ahead.in.spread_over(rows_.steps());
    }
    return multiply(rows_, own, columns, to, pitch, ahead.active ? ahead : traffic_);
  }
  const int64_t step = std::min(conv_.stride, conv_.kernel[0]), count = (height - 1) * step + conv_.kernel[0];
  for (int64_t i = 0; i < band_.samples.size(); ++i)
    for (int64_t h = 0; h < height; ++h) {
      Rows<T> windows = rows_;
      windows.data += (i * count + h * step) * rows_.segment;
      multiply(windows, own, columns, to + (i * height + h) * rows_.count * pitch, pitch, traffic_);
    }
}

template <class T> void Product<T>::write_planes(Band band, const Maps<T> &to) {
  const int64_t depth = conv_.channels, first = band.rows.begin * conv_.width;
  const Panels<T> pixels(band.rows.size() * conv_.width);
  T *const copy = staged_.get<T>(kPanelVectors * kLanes<T> * depth);
  Maps<T> turned = input_;
  std::swap(turned.channel, turned.pixel);
  for (int64_t n = band.samples.begin; n < band.samples.end; ++n)
    for (int64_t index = 0; pixels.columns && index < pixels.count; ++index) {
      const Range range = pixels.column_range(index);
      pack_panel(turned, n, {first + range.begin, first + range.end}, {0, depth}, copy, traffic_);
      for (int64_t panel = panels_.begin; panel < panels_.end; ++panel) {
        const Range channels = conv_.panels.column_range(panel);
        const Rows<T> filters{weights(panel), channels.size(), 1, depth,
                              round_up(channels.size(), kLanes<T>)};
        multiply(filters, copy, range.size(), to.at(n, channels.begin, first + range.begin), to.channel,
                 traffic_);
      }
    }
}

template struct Convolution<float>;
template struct Convolution<double>;
template class Product<float>;
template class Product<double>;

} // namespace adderops::ghost
