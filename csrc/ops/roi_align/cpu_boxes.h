// The boxes of a call, as the CPU algorithms see them.
#pragma once

#include "cpu/sweep.h"
#include "ops/roi_align/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

// Box k on its map. Its image and level must have been checked.
template <class G>
struct PlacedRoi {
  int64_t level, image;
  int height, width;
  Roi<G> roi;

  PlacedRoi(const RoiPooling& job, int64_t k)
      : level(job.levels != nullptr ? job.levels[k] : 0),
        image(roi_image(*row(job, k), job.maps[0].batch)),
        height(int(job.maps[level].height)),
        width(int(job.maps[level].width)),
        roi(row(job, k), job.sampling, G(job.scales[level]), height, width) {}

  static const G* row(const RoiPooling& job, int64_t k) {
    return job.rois.as<const G>() + k * roi_columns(job.sampling.form);
  }
};

// Up to this many channels stay in their planes, as they would leave a vector mostly empty.
inline constexpr int64_t kFewPlanes = 3;

bool reads_little(const RoiPooling& job);
void pool_directly(const RoiPooling& job, Direction direction);
// Forward only. Returns false, having done nothing, if the others would be faster.
bool pool_planes(const RoiPooling& job);
void pool_separably(const RoiPooling& job, Direction direction);
void pool_samples(const RoiPooling& job, Direction direction);

}  // namespace regionops::inline CPU_CAPABILITY
