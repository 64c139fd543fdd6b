// Where Border Align samples a box.
#pragma once

#include "geometry/linear.h"

namespace regionops {

inline constexpr int kSides = 4;  // Top, left, bottom, right.

template <class T>
HOST_DEVICE bool is_finite_box(const T* box) {
  return std::isfinite(box[0]) && std::isfinite(box[1]) && std::isfinite(box[2]) && std::isfinite(box[3]);
}

// The pool_size + 1 samples along one side of the box (x1, y1, x2, y2).
template <class T>
struct Border {
  Point<T> from, to, step;

  HOST_DEVICE Border(Point<T> first, Point<T> last, Point<T> stride) : from(first), to(last), step(stride) {}
  HOST_DEVICE Border(const T* box, int side, int pool_size)
      : from{box[side < 2 ? 1 : 3], box[side < 2 ? 0 : 2]},
        to{box[side == 1 || side == 2 ? 3 : 1], box[side == 1 || side == 2 ? 0 : 2]},
        step{(to.y - from.y) / T(pool_size), (to.x - from.x) / T(pool_size)} {}

  // The last sample is the corner itself: rounding must not carry it over the edge of the map.
  HOST_DEVICE Point<T> at(int t, int pool_size) const {
    const Point<T> along{from.y + T(t) * step.y, from.x + T(t) * step.x};
    return {t == pool_size ? to.y : along.y, t == pool_size ? to.x : along.x};
  }

  // The pixels that the samples can read. Rounding cannot carry one past a corner: it stops a step short.
  HOST_DEVICE Reach reach(int height, int width) const {
    return {linear_reach(from.y, to.y, height), linear_reach(from.x, to.x, width)};
  }
};

}  // namespace regionops
