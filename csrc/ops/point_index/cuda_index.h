// The points of a scene, sorted into the slots of a PointGrid, so that a box tests only those near it. Within a
// slot they are in any order.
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
  DEVICE int slot_of(int64_t i) const { return grid().slot_of(point(i)[0], point(i)[1], scene.point_samples[i]); }

  // Calls `hit(point, voxel)` for the share of the points in box `r` that falls to one of kThreads threads.
  template <class Hit>
  DEVICE void search(int64_t r, VoxelGrid voxels, int thread, Hit&& hit) const {
    const Box3d<G> own = box(r);
    if (own.is_void()) return;
    const int64_t sample = scene.box_samples[r];
    // `Ahead` points are loaded together.
    const auto test = [&]<int Ahead>(Range places) {
      const auto number = [&](int64_t at) { return by_slot != nullptr ? by_slot[at] : at; };
      const auto local = [&](int64_t i) { return own.local(point(i)[0], point(i)[1], point(i)[2]); };
      for (int64_t first = places.begin + thread; first < places.end; first += Ahead * kThreads) {
        unsigned held = 0;
#pragma unroll
        for (int i = 0; i < Ahead; ++i) {
          const int64_t at = first + i * kThreads;
          held |= unsigned(own.holds(local(number(lesser(at, places.end - 1)))) & (at < places.end)) << i;
        }
        for (; held != 0; held &= held - 1) {
          const int64_t i = number(first + (__ffs(int(held)) - 1) * kThreads);
          if (scene.point_samples[i] == sample) hit(i, own.voxel(local(i), voxels));
        }
      }
    };
    if (by_slot == nullptr) {
      const Samples samples = scene.point_samples;
      return test.template operator()<8>(samples.listed != nullptr ? Range{0, scene.point_count} : block_of(scene.point_count, samples.run, sample));
    }
    grid().for_each_run(own.bounds(), sample, [&](Range slots) { test.template operator()<1>({int64_t(starts[slots.begin]), int64_t(starts[slots.end])}); });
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
  explicit HeldPointIndex(const Scene& scene) : index_{scene, PointGrid::side_bits_for(scene.point_count), nullptr, nullptr, nullptr} {
    require(scene.point_count <= UINT32_MAX, "on CUDA there must be fewer than 2^32 points, but got ", scene.point_count);
    const int64_t each = scene.point_samples.listed != nullptr ? scene.point_count : scene.point_samples.run;
    if (each <= TUNE(10, 1 << 15) && each * scene.box_count <= 1 << 24) return;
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
