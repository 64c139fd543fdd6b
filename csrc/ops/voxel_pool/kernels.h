// Pools the features of points over lists of them.
#pragma once

#include "core/backend.h"
#include "core/reduction.h"
#include "core/view.h"
#include "geometry/box3d.h"

namespace regionops {

struct VoxelPooling {
  Buffer features;  // [point_count, channels]
  Buffer pooled;    // [rows, channels]
  int64_t point_count, rows, channels;

  // Voxel m holds points[offsets[m]] up to points[offsets[m + 1]]. Without offsets it holds points[m], or
  // nothing where that is -1.
  const int64_t *offsets, *points;
  int64_t voxels, hits;

  // If `pooled` is a dense [boxes, x, y, z, channels], `coords` is [voxels, 4] in rising order. If not, voxel
  // m is row m.
  bool dense;
  const int32_t* coords;
  int64_t boxes;
  VoxelGrid grid;

  Reduction reduction;
  uint8_t*
      winners;  // [hits, channels]: 1 where a point holds its voxel's maximum. May be null for a maximum.

  HOST_DEVICE Range hits_of(int64_t m) const {
    return offsets != nullptr ? Range{offsets[m], offsets[m + 1]} : Range{m, points[m] == -1 ? m : m + 1};
  }

  HOST_DEVICE int64_t row_of(int64_t m) const {
    if (!dense) return m;
    const int32_t* at = coords + 4 * m;
    return at[0] * grid.size() + Voxel{at[1], at[2], at[3]}.number(grid);
  }

  // Whether the hits and the row of voxel m exist.
  HOST_DEVICE bool is_sound(int64_t m) const {
    const Range own = hits_of(m);
    if (own.begin < 0 || own.begin > own.end || own.end > hits) return false;
    if (!dense) return true;
    const int32_t* at = coords + 4 * m;
    return Range{0, boxes}.holds(at[0]) & Range{0, grid.x}.holds(at[1]) & Range{0, grid.y}.holds(at[2]) &
           Range{0, grid.z}.holds(at[3]);
  }
};

struct VoxelPoolForward : VoxelPooling {
  template <Backend>
  void run() const;
};

// `pooled` is the incoming gradient, and `features` is overwritten.
struct VoxelPoolBackward : VoxelPooling {
  template <Backend>
  void run() const;
};

}  // namespace regionops
