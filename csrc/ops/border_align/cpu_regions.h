// A few consecutive boxes are one region of the sweep.
#pragma once

#include "cpu/parallel.h"
#include "cpu/sweep.h"
#include "ops/border_align/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

inline constexpr int64_t kRegionBoxes = 16;

template <class G>
BoxCorners<G> box_at(const BorderPooling& job, int64_t n, int64_t k) {
  return BoxCorners<G>::at(job.boxes.as<const G>() + (n * job.pooled.height + k) * 4);
}

template <class T>
using PerBox = std::array<T, kRegionBoxes>;

// Those that a region lacks are zero.
template <class G>
class RegionBoxes {
 public:
  RegionBoxes(const BorderPooling& job, const Footprint& footprint)
      : count_(footprint.cells.size() / kSides) {
    for (int64_t k = 0; k < count_; ++k) {
      const BoxCorners<G> box = box_at<G>(job, footprint.image, footprint.cells.begin / kSides + k);
      x1_[k] = box.x1, y1_[k] = box.y1, x2_[k] = box.x2, y2_[k] = box.y2;
    }
  }

  int64_t count() const { return count_; }
  INLINE BoxCorners<G> operator[](int64_t k) const { return {x1_[k], y1_[k], x2_[k], y2_[k]}; }

 private:
  PerBox<G> x1_{}, y1_{}, x2_{}, y2_{};
  int64_t count_;
};

// One side of each box of a region. It runs along one axis, between two rows or two columns of pixels.
template <class T>
struct alignas(64) SidePixels {
  PerBox<int> line, next_line;
  PerBox<T> line_frac;
  PerBox<int> begin, end;  // The pixels along it that its samples can read.
  int size;                // Of the map, along it.

  INLINE Range walk(int64_t k) const { return {begin[k], end[k]}; }
};

// The same with where its samples are. Computed in vectors.
template <class T, class G>
struct Sides : SidePixels<T> {
  alignas(64) PerBox<G> from, to, step;
  int pool_size;

  template <int Side>
  static Sides of(const BorderPooling& job, const RegionBoxes<G>& boxes) {
    constexpr bool kAlongRow = Side % 2 == 0;
    const auto along = [](Point<G> point) INLINE_LAMBDA { return kAlongRow ? point.x : point.y; };
    const int pool_size = job.pool_size, size = int(kAlongRow ? job.map.width : job.map.height),
              breadth = int(kAlongRow ? job.map.height : job.map.width);
    Sides sides;
    sides.pool_size = pool_size, sides.size = size;
    KEEP_LOOP
    for (int k = 0; k < kRegionBoxes; ++k) {
      BoxCorners<G> box = boxes[k];
      Border<G> border(box, Side, pool_size);
      LinearTap<G> across = linear_tap(kAlongRow ? border.from.y : border.from.x, breadth);
      const G from = along(border.from), to = along(border.to), low = lesser(from, to),
              high = greater(from, to);
      const bool on_map = box.finite() & across.inside & (high >= -1) & (low <= G(size));
      const int last = linear_tap(high, size).hi;
      sides.line[k] = across.lo, sides.next_line[k] = across.hi, sides.line_frac[k] = T(across.frac);
      sides.begin[k] = linear_tap(low, size).lo, sides.end[k] = on_map ? last + 1 : 0;
      sides.from[k] = from, sides.to[k] = to, sides.step[k] = along(border.step);
    }
    return sides;
  }

  INLINE LinearTap<G> tap(int64_t k, int t) const {
    return linear_tap(border_sample(from[k], to[k], step[k], t, pool_size), this->size);
  }
};

template <class G>
Footprint footprint_of(const BorderPooling& job, int64_t n, int64_t region) {
  constexpr int64_t kRowsTogether = 4;
  const Range boxes = block_of(job.pooled.height, kRegionBoxes, region),
              cells{boxes.begin * kSides, boxes.end * kSides};
  Footprint footprint{region, 0, n, {}, {}, n, cells, cells.size() * (job.pool_size + 1) * 4};
  for (int64_t k = boxes.begin; k < boxes.end; ++k) {
    const BoxCorners<G> box = box_at<G>(job, n, k);
    const Reach reach{linear_reach(box.y1, box.y2, int(job.map.height)),
                      linear_reach(box.x1, box.x2, int(job.map.width))};
    if (!box.finite() || reach.empty()) continue;
    footprint.rows = footprint.rows.hull(reach.rows);
    footprint.columns = footprint.columns.hull(reach.columns);
  }
  // Regions that start on one row are visited from left to right, and then find each other's pixels in cache.
  footprint.rows.begin = footprint.rows.begin / kRowsTogether * kRowsTogether;
  return footprint;
}

// A visit steps the Lookaheads once for each box.
template <class G>
Sweep sweep_of(const BorderPooling& job) {
  Sweep sweep{{&job.map, 1}, job.pooled, job.argmax, kRegionBoxes};
  sweep.parts = kSides;
  const int64_t regions = ceil_div(job.pooled.height, kRegionBoxes), count = job.map.batch * regions;
  sweep.footprints.resize(count);
  parallel_blocks(count, count * kRegionBoxes * 64, [&](Range block) {
    for (int64_t i = block.begin; i < block.end; ++i)
      sweep.footprints[i] = footprint_of<G>(job, i / regions, i % regions);
  });
  return sweep;
}

}  // namespace regionops::inline CPU_CAPABILITY
