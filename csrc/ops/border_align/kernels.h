#pragma once

#include "core/backend.h"
#include "core/reduction.h"
#include "core/view.h"
#include "geometry/border.h"

namespace regionops {

struct BorderPooling {
  Image map;     // [N, 4C, H, W]
  Buffer boxes;  // [N, K, 4], in the geometry's type.
  int pool_size;
  Reduction reduction;   // max or select.
  Image pooled, argmax;  // [N, C, K, 4]
};

struct BorderAlignForward : BorderPooling {
  template <Backend>
  void run() const;
};

// `pooled` is the incoming gradient, and `map` is overwritten.
struct BorderAlignBackward : BorderPooling {
  template <Backend>
  void run() const;
};

}  // namespace regionops
