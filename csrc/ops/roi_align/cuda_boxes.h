// The boxes of a call, as kernels see them.
#pragma once

#include "cuda/divisor.h"
#include "ops/roi_align/kernels.h"

namespace regionops::cuda {

template <class G>
struct PlacedRoi {
  int64_t level, image;
  Roi<G> roi;  // Not finite if the level or the image does not exist.
};

// On up to `Levels` maps.
template <int Levels>
struct Boxes {
  struct Map {
    double scale;
    int height, width;
  };

  Map maps[Levels];
  int64_t level_count, batch;
  Buffer rois;
  const int64_t* levels;
  RoiSampling sampling;

  explicit Boxes(const RoiPooling& job)
      : level_count(std::ssize(job.maps)),
        batch(job.maps[0].batch),
        rois(job.rois),
        levels(job.levels),
        sampling(job.sampling) {
    for (int64_t level = 0; level < level_count; ++level)
      maps[level] = {job.scales[level], int(job.maps[level].height), int(job.maps[level].width)};
  }

  template <class G>
  DEVICE PlacedRoi<G> box(int64_t k, RoiSampling how) const {
    const G* row = rois.as<const G>() + k * roi_columns(how.form);
    const int64_t level = Levels > 1 && levels != nullptr ? levels[k] : 0, image = roi_image(*row, batch);
    if (image < 0 || !Range{0, level_count}.holds(level)) return {0, 0, {}};
    return {level, image, Roi<G>(row, how, G(maps[level].scale), maps[level].height, maps[level].width)};
  }

  // With the form known to the compiler, which then drops the trigonometry.
  template <class G>
  DEVICE PlacedRoi<G> upright_box(int64_t k) const {
    return box<G>(
        k, {RoiForm::corners, sampling.bins_y, sampling.bins_x, sampling.sampling_ratio, sampling.aligned});
  }
};

void pool_separably(const RoiPooling& job);
void spread_separably(const RoiPooling& job);

}  // namespace regionops::cuda
