// Bilinear sampling. Pixel (h, w) sits at coordinate (y, x) = (h, w).
#pragma once

#include <cmath>

#include "core/portable.h"

namespace regionops {

template <class T>
struct Point {
  T y, x;
};

// A sample on one axis, worth (1 - frac) * v[lo] + frac * v[hi] when `inside`, and 0 otherwise.
template <class T>
struct LinearTap {
  int lo, hi;
  T frac;
  bool inside;
};

// Within one pixel of the edge, a sample takes the edge's value. NaN is outside. Needs size > 0.
template <class T>
HOST_DEVICE LinearTap<T> linear_tap(T x, int size) {
  const T at = clamped(x, T(0), T(size - 1));
  const int lo = lesser(static_cast<int>(at), size - 1);
  return {lo, lesser(lo + 1, size - 1), at - T(lo), static_cast<bool>((x >= T(-1)) & (x <= T(size)))};
}

// The pixels that samples between `a` and `b` can read. NaN counts as unbounded.
template <class T>
HOST_DEVICE Range linear_reach(T a, T b, int size) {
  const T low = lesser(a, b), high = greater(a, b);
  if (!(low <= high) || std::isnan(b)) return {0, size};
  if (high < T(-1) || low > T(size)) return {};
  return {linear_tap(low, size).lo, linear_tap(high, size).hi + 1};
}

// A rectangle of pixels.
struct Reach {
  Range rows, columns;
  HOST_DEVICE bool empty() const { return rows.empty() || columns.empty(); }
  HOST_DEVICE bool meets(const Reach& other) const {
    return rows.meets(other.rows) && columns.meets(other.columns);
  }
};

// A sample in the plane. The weights are those of (y.lo, x.lo), (y.lo, x.hi), (y.hi, x.lo) and (y.hi, x.hi).
template <class W>
struct BilinearTap {
  int top, bottom, left, right;
  W top_left, top_right, bottom_left, bottom_right;
  bool inside;
};

template <class W, class T>
HOST_DEVICE BilinearTap<W> bilinear_tap(Point<T> at, int height, int width) {
  LinearTap<T> y = linear_tap(at.y, height), x = linear_tap(at.x, width);
  const W fy = W(y.frac), fx = W(x.frac);
  return {y.lo,
          y.hi,
          x.lo,
          x.hi,
          (1 - fy) * (1 - fx),
          (1 - fy) * fx,
          fy * (1 - fx),
          fy * fx,
          static_cast<bool>(y.inside & x.inside)};
}

}  // namespace regionops
