#pragma once

#include "core/backend.h"
#include "core/view.h"
#include "geometry/cubic.h"

namespace regionops {

// Resizes `from` into `to`, or applies the transpose of the resize from `to` to `from`. They have one layout.
struct BicubicResize {
  Image from, to;
  CubicAxis y, x;
  bool transposed;

  template <Backend>
  void run() const;
};

}  // namespace regionops
