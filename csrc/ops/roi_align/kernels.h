// RoI Align in all its forms: one map or a pyramid, upright or rotated boxes, the mean or the maximum.
#pragma once

#include <span>

#include "core/backend.h"
#include "core/reduction.h"
#include "core/view.h"
#include "geometry/roi.h"

namespace regionops {

inline constexpr int64_t kMaxLevels = 16;

struct RoiPooling {
  std::span<const Image> maps;     // One for each level, with the same batch, channels and dtype.
  std::span<const double> scales;  // Likewise.
  Buffer rois;                     // [K, roi_columns(form)], in the geometry's type.
  const int64_t* levels;           // [K], or null with one map.
  RoiSampling sampling;
  Reduction reduction;
  Image pooled, argmax;  // [K, C, bins_y, bins_x]

  // The mean over an upright box is a band along each axis.
  bool separable() const { return reduction == Reduction::mean && sampling.form == RoiForm::corners; }
};

struct RoiAlignForward : RoiPooling {
  template <Backend>
  void run() const;
};

// `pooled` is the incoming gradient, and `maps` are overwritten.
struct RoiAlignBackward : RoiPooling {
  template <Backend>
  void run() const;
};

struct RoiLevels {
  Buffer rois;
  int64_t count;
  LevelRule rule;
  int64_t* levels;

  template <Backend>
  void run() const;
};

}  // namespace regionops
