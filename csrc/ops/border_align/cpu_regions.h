// A few consecutive boxes are one region of the sweep.
#pragma once

#include "cpu/parallel.h"
#include "cpu/samples.h"
#include "ops/border_align/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

inline constexpr int64_t kRegionBoxes = 16, kGroupBoxes = kGroupCells / kSides;

template <class G>
BoxCorners<G> box_at(const BorderPooling& job, int64_t n, int64_t k) {
  return BoxCorners<G>::at(job.boxes.as<const G>() + (n * job.pooled.height + k) * 4);
}

// The sides of a few consecutive boxes, as one group of cells.
template <class G>
class BorderGroup {
 public:
  BorderGroup(const BorderPooling& job, int64_t n, Range which) : job_(job) {
    const G* boxes = job.boxes.as<const G>() + (n * job.pooled.height + which.begin) * 4;
    std::array<std::array<G, kGroupCells>, 4> corners{};
    for (int box = 0; box < which.size(); ++box) {
      for (int i = 0; i < 4; ++i) std::fill_n(&corners[i][box * kSides], kSides, boxes[4 * box + i]);
    }
    const int pool_size = job.pool_size;
    KEEP_LOOP
    for (int cell = 0; cell < kGroupCells; ++cell) {
      BoxCorners<G> box{corners[0][cell], corners[1][cell], corners[2][cell], corners[3][cell]};
      Border<G> border(box, cell % kSides, pool_size);
      from_.set(cell, border.from);
      to_.set(cell, border.to);
      step_.set(cell, border.step);
    }
  }

  // Takes sample `number(cell)` of each side.
  template <class T, class Number>
  INLINE void fill(SampleRow<T>& row, Number number) const {
    const int pool_size = job_.pool_size;
    row.fill(int(job_.map.height), int(job_.map.width), [&](int cell) INLINE_LAMBDA {
      Border<G> border(from_[cell], to_[cell], step_[cell]);
      return border.at(number(cell), pool_size);
    });
  }

 private:
  struct Points {
    std::array<G, kGroupCells> y, x;
    INLINE void set(int cell, Point<G> point) { y[cell] = point.y, x[cell] = point.x; }
    INLINE Point<G> operator[](int cell) const { return {y[cell], x[cell]}; }
  };

  const BorderPooling& job_;
  Points from_, to_, step_;
};

template <class G>
Footprint footprint_of(const BorderPooling& job, int64_t n, int64_t region) {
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
  return footprint;
}

// A visit steps the Lookaheads once for each box.
template <class G>
Sweep sweep_of(const BorderPooling& job) {
  Sweep sweep{{&job.map, 1}, job.pooled, job.argmax, kRegionBoxes};
  sweep.parts = kSides;
  sweep.vectors = 4;
  const int64_t regions = ceil_div(job.pooled.height, kRegionBoxes), count = job.map.batch * regions;
  sweep.footprints.resize(count);
  parallel_blocks(count, count * kRegionBoxes * 64, [&](Range block) {
    for (int64_t i = block.begin; i < block.end; ++i)
      sweep.footprints[i] = footprint_of<G>(job, i / regions, i % regions);
  });
  return sweep;
}

}  // namespace regionops::inline CPU_CAPABILITY
