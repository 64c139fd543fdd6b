// The points of a scene, sorted into the slots of a PointGrid, so that a box tests only those near it. Within
// a slot they are in any order.
#pragma once

#include <optional>

#include "core/error.h"
#include "cuda/launch.h"
#include "geometry/point_grid.h"
#include "ops/point_index/kernels.h"

namespace regionops::cuda {

template <class G>
struct PointIndex {
  Scene scene;
  int side_bits;
  Counter* sizes;  // The sum of the boxes' size exponents, and how many boxes that is.
  Counter* starts;
  int64_t* by_slot;  // Null in a small scene, where a box tests every point.

  DEVICE Box3d<G> box(int64_t r) const {
    return {scene.boxes.as<const G>() + r * kBoxColumns, scene.convention};
  }
  DEVICE PointGrid grid() const { return {side_bits, int64_t(sizes[0]), int64_t(sizes[1])}; }
  DEVICE const G* point(int64_t i) const { return scene.points.as<const G>() + 3 * i; }
  DEVICE int slot_of(int64_t i) const {
    return grid().slot_of(point(i)[0], point(i)[1], scene.point_samples[i]);
  }

  // Calls `hit(point, voxel)` for the share of the points in box `r` that falls to one of kThreads threads.
  template <class Hit>
  DEVICE void search(int64_t r, VoxelGrid voxels, int thread, Hit&& hit) const {
    const Box3d<G> own = box(r);
    if (own.is_void()) return;
    const int64_t sample = scene.box_samples[r];
    const auto test = [&](Range places) {
      constexpr int kAhead = 4;  // Points that are loaded together.
      DEVICE_KEEP_LOOP
      for (int64_t first = places.begin + thread; first < places.end; first += kAhead * kThreads) {
        int64_t numbers[kAhead];
        typename Box3d<G>::Local locals[kAhead];
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          const int64_t at = lesser(first + i * kThreads, places.end - 1);
          numbers[i] = by_slot != nullptr ? by_slot[at] : at;
          locals[i] = own.local(point(numbers[i])[0], point(numbers[i])[1], point(numbers[i])[2]);
        }
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          if (first + i * kThreads >= places.end || !own.holds(locals[i])) continue;
          if (scene.point_samples.holds(sample, numbers[i])) hit(numbers[i], own.voxel(locals[i], voxels));
        }
      }
    };
    if (by_slot == nullptr) {
      const Samples samples = scene.point_samples;
      return test(samples.listed != nullptr ? Range{0, scene.point_count}
                                            : block_of(scene.point_count, samples.run, sample));
    }
    grid().for_each_run(own.bounds(), sample, [&](Range slots) {
      test({int64_t(starts[slots.begin]), int64_t(starts[slots.end])});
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

// Slot s is counted, and then filled, through starts[s + 1], which thus ends up right.
template <class G>
struct FillSlots {
  PointIndex<G> index;
  bool only_count;
  DEVICE void operator()(int64_t i) const {
    const Counter place = atomicAdd(&index.starts[index.slot_of(i) + 1], Counter{1});
    if (!only_count) index.by_slot[place] = i;
  }
};

template <class G>
class HeldPointIndex {
 public:
  explicit HeldPointIndex(const Scene& scene)
      : index_{scene, PointGrid::side_bits_for(scene.point_count), nullptr, nullptr, nullptr} {
    require(scene.point_count <= UINT32_MAX, "on CUDA there must be fewer than 2^32 points, but got ",
            scene.point_count);
    const int64_t each = scene.point_samples.listed != nullptr ? scene.point_count : scene.point_samples.run;
    if (each <= 1 << 15 && each * scene.box_count <= 1 << 24) return;
    const int64_t slots = int64_t{1} << (2 * index_.side_bits), counters = 2 + slots + 1;
    index_.sizes = memory_.emplace(counters + scene.point_count).get();
    index_.starts = index_.sizes + 2;
    index_.by_slot = reinterpret_cast<int64_t*>(index_.sizes + counters);
    fill_bytes(index_.sizes, 0, counters * int64_t{sizeof(Counter)});
    for_each_index(scene.box_count, MeasureBoxes<G>{index_});
    for_each_index(scene.point_count, FillSlots<G>{index_, true});
    exclusive_sum(index_.starts + 1, slots);
    for_each_index(scene.point_count, FillSlots<G>{index_, false});
  }

  const PointIndex<G>& operator*() const { return index_; }

 private:
  std::optional<Workspace<Counter>> memory_;
  PointIndex<G> index_;
};

}  // namespace regionops::cuda
