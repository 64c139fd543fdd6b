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
