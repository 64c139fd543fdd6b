// Where RoI Align samples a box.
#pragma once

#include <cmath>

#include "geometry/linear.h"

namespace regionops {

// One axis of a box, cut into bins of `grid` evenly spaced samples each.
//
// Sample i of bin p is at origin(p) + offset(i). When a bin is longer than the map, only a stretch of
// `visited` samples is numbered: it covers the map and one sample beyond each end, so a huge box costs what
// the map does.
template <class T>
class BinAxis {
 public:
  BinAxis() = default;

  // Samples outside [low, low + span] are known to miss the map.
  HOST_DEVICE BinAxis(T start, T extent, int bins, int sampling_ratio, T low, T span)
      : start_(start), bin_(extent / T(greater(bins, 1))), low_(low) {
    grid_ = sampling_ratio > 0 ? T(sampling_ratio) : greater(T(0), std::ceil(bin_));
    const T enough = std::ceil(span / (bin_ / grid_)) + 4;
    shortened_ = sampling_ratio <= 0 && grid_ > enough;
    visited_ = static_cast<int>(shortened_ ? enough : grid_);
  }

  HOST_DEVICE int visited() const { return visited_; }
  HOST_DEVICE T grid() const { return grid_; }
  HOST_DEVICE bool mirrored() const { return bin_ < 0; }

  HOST_DEVICE T origin(int p) const { return shortened_ ? shortened_origin(p) : start_ + T(p) * bin_; }
  HOST_DEVICE T offset(int i) const {
    return shortened_ ? (T(i) + T(0.5)) * (bin_ / grid_) : (T(i) + T(0.5)) * bin_ / grid_;
  }
  HOST_DEVICE T first(int p) const { return origin(p) + offset(0); }
  HOST_DEVICE T last(int p) const { return origin(p) + offset(visited_ - 1); }

  // The most samples that a bin can have numbered, for any box and a map that spans `span`.
  static constexpr int64_t most_visited(int64_t span) { return span + span / 4 + 8; }

 private:
  HOST_DEVICE T shortened_origin(int p) const {
    const double step = double(bin_) / grid_, begin = start_ + double(p) * bin_;
    const double end = start_ + double(p + 1) * bin_, gap = low_ - begin;
    if (gap < step) return T(begin);
    return T(lesser(low_ - step - std::fmod(gap, step), end - visited_ * step));
  }

  T start_ = 0, bin_ = 0, grid_ = 0, low_ = 0;
  int visited_ = 0;
  bool shortened_ = false;
};

enum class RoiForm : uint8_t {
  corners,        // (image, x1, y1, x2, y2)
  anticlockwise,  // (image, cx, cy, w, h, angle)
  clockwise,
};

HOST_DEVICE constexpr int64_t roi_columns(RoiForm form) { return form == RoiForm::corners ? 5 : 6; }

// What all the boxes of a call share.
struct RoiSampling {
  RoiForm form;
  int bins_y, bins_x, sampling_ratio;
  bool aligned;
};

// The image of a box: column 0 truncated, or -1 where that is no image.
template <class T>
HOST_DEVICE int64_t roi_image(T index, int64_t batch) {
  return index > -1 && double(index) < double(batch) && batch > 0 ? static_cast<int64_t>(index) : -1;
}

// A box on a map: bins along the box's own axes, and the pose that takes those onto the map.
template <class T>
struct Roi {
  BinAxis<T> y, x;
  Point<T> centre{0, 0};
  T cos = 1, sin = 0;
  bool finite = false;  // If not, the box has no samples and its output is NaN.

  Roi() = default;

  HOST_DEVICE Roi(const T* row, RoiSampling how, T scale, int height, int width) {
    const T shift = how.aligned ? T(0.5) : T(0);
    Point<T> start{row[2] * scale - shift, row[1] * scale - shift};
    Point<T> extent{row[4] * scale, row[3] * scale};
    Point<T> low{-1, -1}, span{T(height) + 1, T(width) + 1};
    if (how.form == RoiForm::corners) {
      extent = {extent.y - shift - start.y, extent.x - shift - start.x};
    } else {
      const T angle = how.form == RoiForm::clockwise ? -row[5] : row[5];
      centre = start;
      cos = std::cos(angle);
      sin = std::sin(angle);
    }
    finite = std::isfinite(start.y) && std::isfinite(start.x) && std::isfinite(extent.y) &&
             std::isfinite(extent.x) && std::isfinite(cos);
    if (!finite) return;
    if (!how.aligned) extent = {greater(extent.y, T(1)), greater(extent.x, T(1))};
    if (how.form != RoiForm::corners) {
      const Point<T> middle{T(height - 1) / 2 - centre.y, T(width - 1) / 2 - centre.x};
      const T diagonal = std::sqrt(span.y * span.y + span.x * span.x);
      start = {-extent.y / 2, -extent.x / 2};
      low = {middle.y * cos + middle.x * sin - diagonal / 2, middle.x * cos - middle.y * sin - diagonal / 2};
      span = {diagonal, diagonal};
    }
    y = BinAxis<T>(start.y, extent.y, how.bins_y, how.sampling_ratio, low.y, span.y);
    x = BinAxis<T>(start.x, extent.x, how.bins_x, how.sampling_ratio, low.x, span.x);
  }

  HOST_DEVICE Point<T> place(T v, T u) const {
    return {v * cos - u * sin + centre.y, v * sin + u * cos + centre.x};
  }
  HOST_DEVICE int64_t samples() const { return int64_t{y.visited()} * x.visited(); }
  HOST_DEVICE T sample_weight() const { return 1 / greater(T(1), y.grid() * x.grid()); }

  // The pixels that a rectangle of bins can read. Rounding keeps order, so its corners bound it.
  HOST_DEVICE Reach reach(Range bins_y, Range bins_x, int height, int width) const {
    if (samples() == 0) return {};
    const T v0 = y.first(int(bins_y.begin)), v1 = y.last(int(bins_y.end - 1));
    const T u0 = x.first(int(bins_x.begin)), u1 = x.last(int(bins_x.end - 1));
    const Point<T> a = place(v0, u0), b = place(v0, u1), c = place(v1, u0), d = place(v1, u1);
    const auto bound = [](T p, T q, T r, T s, int size) {
      if (std::isnan(p + q + r + s)) return Range{0, size};
      return linear_reach(lesser(lesser(p, q), lesser(r, s)), greater(greater(p, q), greater(r, s)), size);
    };
    return {bound(a.y, b.y, c.y, d.y, height), bound(a.x, b.x, c.x, d.x, width)};
  }
};

// Calls `emit(pixel, weight)` in rising order for the pixels that the mean over bin p of an upright box
// reads.
template <class T, class Emit>
HOST_DEVICE void for_each_bin_tap(const BinAxis<T>& axis, int p, int size, Emit&& emit) {
  const int count = axis.visited();
  if (count == 0 || (count > 2 && linear_reach(axis.first(p), axis.last(p), size).empty())) return;
  const T origin = axis.origin(p), share = 1 / axis.grid();
  int pixel = 0;
  T here = 0, next = 0;  // The weights gathered so far for `pixel` and the one after it.
  const auto flush = [&](int at, T weight) {
    if (weight != 0) emit(at, weight * share);
  };
  DEVICE_KEEP_LOOP
  for (int i = 0; i < count; ++i) {
    const LinearTap<T> tap = linear_tap(origin + axis.offset(axis.mirrored() ? count - 1 - i : i), size);
    if (!tap.inside) continue;
    if (tap.lo != pixel) {
      const bool adjacent = tap.lo == pixel + 1;
      flush(pixel, here);
      if (!adjacent) flush(pixel + 1, next);
      here = adjacent ? next : T(0);
      next = 0;
      pixel = tap.lo;
    }
    here += 1 - tap.frac;
    next += tap.frac;
  }
  flush(pixel, here);
  flush(pixel + 1, next);
}

// The FPN paper's rule for choosing a pyramid level, as torchvision rounds it.
struct LevelRule {
  double canonical_scale;
  int64_t canonical_level, finest, count;  // `finest` is -log2 of the first map's scale.

  template <class T>
  HOST_DEVICE int64_t operator()(const T* row) const {
    const T side = std::sqrt((row[3] - row[1]) * (row[4] - row[2]));
    const T level = std::floor(T(canonical_level) + std::log2(side / T(canonical_scale)) + T(1e-6));
    return static_cast<int64_t>(clamped(level - T(finest), T(0), T(count - 1)));
  }
};

}  // namespace regionops
