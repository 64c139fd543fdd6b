// The points of a scene, sorted into the slots of a PointGrid, so that a box tests only those near it.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "geometry/point_grid.h"
#include "ops/point_index/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

template <class G>
class PointIndex {
 public:
  explicit PointIndex(const Scene& scene)
      : scene_(scene), boxes_(boxes_of(scene)), grid_(grid_of(scene, boxes_)) {
    if (scene.box_count > 0) sort_points();
  }

  // About how many numbers a search of every box moves.
  int64_t work() const { return 16 * candidates_ + 256 * scene_.box_count; }

  // The points that are near some box, each in its place.
  std::span<const int64_t> points() const {
    return std::span(points_).first(points_.empty() ? 0 : starts_.back());
  }

  // `key(place, point, voxel)` for each point in box `r`. Within a slot, points come in rising order.
  template <class Key, class MakeKey>
  std::span<Key> search(int64_t r, VoxelGrid voxels, Scratch<Key>& memory, MakeKey key) const {
    Key* const keys = memory.get(candidates_of(r) + kChunk);
    int64_t found = 0;
    Box3d<G> box = boxes_[r];
    for_each_run(r, [&](Range slots) INLINE_LAMBDA {
      const int64_t end = starts_[slots.end];
      for (int64_t first = starts_[slots.begin]; first < end; first += kChunk) {
        const G *x = &x_[first], *y = &y_[first], *z = &z_[first];
        const int64_t* points = &points_[first];
        const int count = int(lesser(kChunk, end - first));
        std::array<Key, kChunk> all;
        std::array<int, kChunk> inside;
        KEEP_LOOP
        for (int i = 0; i < kChunk; ++i) {
          auto local = box.local(x[i], y[i], z[i]);
          inside[i] = int{box.holds(local)} & int{i < count};
          all[i] = key(first + i, points[i], box.voxel(local, voxels));
        }
        if (many_samples_) {
          const int64_t sample = scene_.box_samples[r];
          for (int i = 0; i < count; ++i) inside[i] &= int{scene_.point_samples.holds(sample, points[i])};
        }
        for (int i = 0; i < kChunk; ++i) keys[found] = all[i], found += inside[i];
      }
    });
    return {keys, size_t(found)};
  }

 private:
  static constexpr int64_t kChunk = 16;

  static std::vector<Box3d<G>> boxes_of(const Scene& scene) {
    std::vector<Box3d<G>> boxes;
    boxes.reserve(scene.box_count);
    for (int64_t r = 0; r < scene.box_count; ++r) {
      boxes.emplace_back(scene.boxes.as<const G>() + r * kBoxColumns, scene.convention);
    }
    return boxes;
  }

  static PointGrid grid_of(const Scene& scene, const std::vector<Box3d<G>>& boxes) {
    int64_t exponents = 0, count = 0;
    for (const Box3d<G>& box : boxes) {
      if (!box.is_void()) exponents += box.size_exponent(), ++count;
    }
    return {PointGrid::side_bits_for(scene.point_count), exponents, count};
  }

  template <class Visit>
  INLINE void for_each_run(int64_t r, Visit&& visit) const {
    if (!boxes_[r].is_void()) grid_.for_each_run(boxes_[r].bounds(), scene_.box_samples[r], visit);
  }

  void find_slots(Range points, int* slots) const {
    const G* xyz = scene_.points.as<const G>();
    const PointGrid grid = grid_;
    const Samples samples = scene_.point_samples;
    if (samples.listed != nullptr) {
      KEEP_LOOP
      for (int64_t i = points.begin; i < points.end; ++i)
        slots[i] = grid.slot_of(xyz[3 * i], xyz[3 * i + 1], samples.listed[i]);
      return;
    }
    for (int64_t sample = samples[points.begin]; sample * samples.run < points.end; ++sample) {
      const int64_t begin = greater(points.begin, sample * samples.run);
      const int64_t end = lesser(points.end, (sample + 1) * samples.run);
      KEEP_LOOP
      for (int64_t i = begin; i < end; ++i) slots[i] = grid.slot_of(xyz[3 * i], xyz[3 * i + 1], sample);
    }
  }

  // A counting sort of the points that are in a slot of some box: in a street scene most are not.
  void sort_points() {
    std::vector<uint8_t> wanted(grid_.slots());
    for (int64_t r = 0; r < scene_.box_count; ++r) {
      for_each_run(r, [&](Range slots) { std::fill_n(&wanted[slots.begin], slots.size(), 1); });
    }
    Scratch<int> slot_memory;
    Scratch<int64_t> kept_memory;
    int* slots = slot_memory.get(scene_.point_count);
    int64_t* kept = kept_memory.get(scene_.point_count);
    const int64_t threads = threads_for(3 * scene_.point_count), size = ceil_div(scene_.point_count, threads);
    std::vector<Range> kept_runs(threads);
    parallel_workers(threads, threads, [&](TaskQueue& queue) {
      for (int64_t task = 0; queue.pop(task);) {
        const Range points = block_of(scene_.point_count, size, task);
        if (points.empty()) continue;
        find_slots(points, slots);
        int64_t end = points.begin;
        for (int64_t i = points.begin; i < points.end; ++i) kept[end] = i, end += wanted[slots[i]];
        kept_runs[task] = {points.begin, end};
      }
    });
    const auto for_each_kept = [&](auto&& body) {
      for (const Range run : kept_runs) {
        for (int64_t i = run.begin; i < run.end; ++i) body(kept[i], slots[kept[i]]);
      }
    };

    starts_.resize(grid_.slots() + 2);
    for_each_kept([&](int64_t /*point*/, int slot) { ++starts_[slot + 2]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    const int64_t padded = starts_.back() + kChunk;
    for (std::vector<G>* column : {&x_, &y_, &z_}) column->resize(padded);
    points_.resize(padded);
    for_each_kept([&](int64_t point, int slot) {
      const int64_t at = starts_[slot + 1]++;
      const G* xyz = scene_.points.as<const G>() + 3 * point;
      x_[at] = xyz[0], y_[at] = xyz[1], z_[at] = xyz[2], points_[at] = point;
    });
    for (int64_t r = 0; r < scene_.box_count; ++r) candidates_ += candidates_of(r);
  }

  int64_t candidates_of(int64_t r) const {
    int64_t count = 0;
    for_each_run(r, [&](Range run) { count += starts_[run.end] - starts_[run.begin]; });
    return count;
  }

  const Scene& scene_;
  std::vector<Box3d<G>> boxes_;
  PointGrid grid_;
  bool many_samples_ =
      scene_.point_samples.listed != nullptr || scene_.point_samples.run < scene_.point_count;
  std::vector<int64_t> starts_, points_;
  std::vector<G> x_, y_, z_;
  int64_t candidates_ = 0;
};

}  // namespace regionops::inline CPU_CAPABILITY
