#pragma once

#include "cpu/simd.h"
#include "ops/max_pool/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

// Walks the windows in the order of the result. Pixels are numbered through the planes.
struct WindowCursor {
  int64_t oy, ox;
  int64_t origin, corner;  // The first pixel of the plane, and that of the window, which may be padding.

  WindowCursor(const MaxPooling& job, int64_t number)
      : oy(number / job.x.outputs % job.y.outputs),
        ox(number % job.x.outputs),
        origin(number / job.pooled.pixels() * job.input.pixels()),
        corner(origin + job.y.position(oy, 0) * job.x.inputs + job.x.position(ox, 0)) {}

  // At most to the start of the next row.
  INLINE void advance(const MaxPooling& job, int64_t windows = 1) {
    if (ox += windows; ox == job.x.outputs) return descend(job);
    corner += windows * job.x.stride;
  }

  // To the start of a later row, at most the first of the next plane.
  INLINE void descend(const MaxPooling& job, int64_t rows = 1) {
    if (oy += rows; oy == job.y.outputs) oy = 0, origin += job.input.pixels();
    ox = 0, corner = origin + job.y.position(oy, 0) * job.x.inputs - job.x.padding;
  }
};

// Kernels fetch the same tap of a later window, this far ahead. What is further would not stay in cache.
inline constexpr int64_t kLeastLeadBytes = 4 << 10, kMostLeadBytes = 64 << 10;

// The pixels from most windows to one that comes at least that many later.
inline int64_t pixels_ahead(const MaxPooling& job, int64_t windows) {
  if (2 * windows <= job.x.outputs) return windows * job.x.stride;
  const int64_t rows = ceil_div(windows, job.x.outputs);
  return rows < job.y.outputs ? rows * job.y.stride * job.x.inputs
                              : ceil_div(rows, job.y.outputs) * job.input.pixels();
}

}  // namespace regionops::inline CPU_CAPABILITY
