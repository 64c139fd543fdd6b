// The points of a scene, sorted into the slots of a PointGrid, so that a box tests only those near it.
#pragma once

#include "cuda/launch.h"
#include "geometry/point_grid.h"
#include "ops/point_index/kernels.h"

namespace regionops::cuda {

using Counter = unsigned long long;  // What integer atomics take.

template <class G>
struct PointIndex {
  static constexpr int kThreads = 256;  // That search one box together.

  Scene scene;
  int side_bits;
  Counter* sizes;  // The sum of the boxes' size exponents, and how many boxes that is.
  Pairs by_slot;
  int64_t* starts;

  DEVICE Box3d<G> box(int64_t r) const {
    return {scene.boxes.as<const G>() + r * kBoxColumns, scene.convention};
  }
  DEVICE PointGrid grid() const { return {side_bits, int64_t(sizes[0]), int64_t(sizes[1])}; }
  DEVICE const G* point(int64_t i) const { return scene.points.as<const G>() + 3 * i; }

  // Calls `hit(point, voxel)` for this thread's share of the points in box `r`.
  template <class Hit>
  DEVICE void search(int64_t r, VoxelGrid voxels, int thread, Hit&& hit) const {
    const Box3d<G> own = box(r);
    if (own.is_void()) return;
    const int64_t sample = scene.box_samples[r];
    grid().for_each_run(own.bounds(), sample, [&](Range slots) {
      for (int64_t at = starts[slots.begin] + thread; at < starts[slots.end]; at += kThreads) {
        const auto i = int64_t(by_slot.values[at]);
        const auto local = own.local(point(i)[0], point(i)[1], point(i)[2]);
        if (own.holds(local) && scene.point_samples[i] == sample) hit(i, own.voxel(local, voxels));
      }
    });
  }
};

template <class G>
struct MeasureBoxes {
  PointIndex<G> index;
  DEVICE void operator()(int64_t r) const {
    const Box3d<G> box = index.box(r);
    if (box.is_void()) return;
    atomicAdd(&index.sizes[0], Counter(int64_t{box.size_exponent()}));
    atomicAdd(&index.sizes[1], Counter{1});
  }
};

template <class G>
struct FindSlots {
  PointIndex<G> index;
  DEVICE void operator()(int64_t i) const {
    index.by_slot.keys[i] =
        index.grid().slot_of(index.point(i)[0], index.point(i)[1], index.scene.point_samples[i]);
    index.by_slot.values[i] = i;
  }
};

struct FindStarts {
  const uint64_t* slots;
  int64_t count;
  int64_t* starts;
  DEVICE void operator()(int64_t slot) const {
    starts[slot] = partition_point({0, count}, [&](int64_t at) { return int64_t(slots[at]) < slot; });
  }
};

template <class G>
class HeldPointIndex {
 public:
  explicit HeldPointIndex(const Scene& scene)
      : side_bits_(PointGrid::side_bits_for(scene.point_count)),
        slots_(int64_t{1} << (2 * side_bits_)),
        sizes_(2),
        starts_(slots_ + 1),
        pairs_(scene.point_count),
        index_{scene, side_bits_, sizes_.get(), pairs_.get(), starts_.get()} {
    fill_bytes(sizes_.get(), 0, 2 * sizeof(Counter));
    for_each_index(scene.box_count, MeasureBoxes<G>{index_});
    for_each_index(scene.point_count, FindSlots<G>{index_});
    pairs_ = pairs_.sorted(slots_ - 1);
    index_.by_slot = pairs_.get();
    for_each_index(slots_ + 1, FindStarts{index_.by_slot.keys, scene.point_count, starts_.get()});
  }

  const PointIndex<G>& operator*() const { return index_; }

 private:
  int side_bits_;
  int64_t slots_;
  Workspace<Counter> sizes_;
  Workspace<int64_t> starts_;
  PairBuffer pairs_;
  PointIndex<G> index_;
};

}  // namespace regionops::cuda
