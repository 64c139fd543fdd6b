// Which points lie in which boxes.
#pragma once

#include <functional>

#include "core/backend.h"
#include "core/view.h"
#include "geometry/box3d.h"

namespace regionops {

// Which sample of a batch each point or box belongs to: listed, or in equal runs.
struct Samples {
  const int64_t* listed;
  int64_t run;

  HOST_DEVICE int64_t operator[](int64_t i) const { return listed != nullptr ? listed[i] : i / run; }
  HOST_DEVICE bool holds(int64_t sample, int64_t i) const {
    return listed != nullptr ? listed[i] == sample : Range{0, run}.holds(i - sample * run);
  }
};

// A point can only be in the boxes of its own sample.
struct Scene {
  Buffer points, boxes;  // [point_count, 3] and [box_count, 7], in the geometry's type.
  int64_t point_count, box_count;
  Samples point_samples, box_samples;
  BoxConvention convention;
};

// The occupied voxels, in rising order of (box, x, y, z), and the points of each, in rising order.
struct Voxelize {
  struct Result {
    int32_t* coords;   // [voxels, 4]
    int64_t* offsets;  // [voxels + 1], into `points`.
    int64_t* points;   // [hits]
  };

  Scene scene;
  VoxelGrid grid;
  int64_t capacity;  // A voxel keeps its first this many points. At least 1.
  std::function<Result(int64_t voxels, int64_t hits)> allocate;

  template <Backend>
  void run() const;
};

// Samples are equal runs, and boxes are numbered within theirs.
struct PointsInBoxes {
  Scene scene;
  bool all;  // [point_count, boxes of a sample] flags, or else each point's lowest box or -1.
  int32_t* result;

  template <Backend>
  void run() const;
};

// For each box `count` of its points: the first ones, repeated if there are too few, or -1 if there are none.
struct SampleBoxPoints {
  Scene scene;
  int64_t count;
  int64_t* result;  // [box_count, count]

  template <Backend>
  void run() const;
};

}  // namespace regionops
