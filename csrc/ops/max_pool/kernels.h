#pragma once

#include "core/backend.h"
#include "core/view.h"
#include "geometry/window.h"

namespace regionops {

// The three images have one layout.
struct MaxPooling {
  Image input, pooled;
  Image indices;  // int64 holds h * W + w, and any narrower type the tap i * kW + j. May be absent going
                  // forward.
  PoolAxis y, x;

  HOST_DEVICE bool compact() const { return indices.dtype != DType::int64; }

  // The pixel that a stored index names for output (oy, ox): -1 for none, and -2 for one that is not in the
  // plane.
  HOST_DEVICE int64_t pixel_of(int64_t stored, int64_t oy, int64_t ox) const {
    if (stored == -1) return -1;
    if (!compact()) return stored >= 0 && stored < input.pixels() ? stored : -2;
    if (stored < 0 || stored >= y.kernel * x.kernel) return -2;
    const int row = int(stored) / int(x.kernel);
    const int64_t h = y.position(oy, row), w = x.position(ox, stored - row * x.kernel);
    return h >= 0 && h < y.inputs && w >= 0 && w < x.inputs ? h * x.inputs + w : -2;
  }
};

struct MaxPoolForward : MaxPooling {
  template <Backend>
  void run() const;
};

// Reads the pixels that `indices` names.
struct MaxPoolSelect : MaxPooling {
  template <Backend>
  void run() const;
};

// Writes those pixels' numbers to `pooled`, which is int64. `input` has only a shape.
struct MaxPoolExpandIndices : MaxPooling {
  template <Backend>
  void run() const;
};

// `pooled` is the incoming gradient, and `input` is overwritten.
struct MaxPoolBackward : MaxPooling {
  bool check_first;  // Whether `input` is the caller's, and must survive a bad index.

  template <Backend>
  void run() const;
};

}  // namespace regionops
