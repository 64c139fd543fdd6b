// Rotated boxes and maxima, sample by sample.
#include "cuda/samples.h"
#include "ops/roi_align/cuda_boxes.h"

namespace regionops {
namespace {

using namespace cuda;

template <class G>
struct BinCell {
  Roi<G> roi;
  Point<G> origin;
  int p, q;
  bool finite;

  DEVICE int64_t samples() const { return roi.samples(); }
  DEVICE G weight() const { return roi.sample_weight(); }
  DEVICE Reach reach(int height, int width) const { return roi.reach({p, p + 1}, {q, q + 1}, height, width); }
  DEVICE Point<G> at(int64_t sample) const {
    const int across = roi.x.visited(), i = sample <= INT32_MAX ? int(sample) / across : int(sample / across);
    return roi.place(origin.y + roi.y.offset(i), origin.x + roi.x.offset(int(sample - int64_t{i} * across)));
  }
};

template <class G>
DEVICE BinCell<G> cell_of(const Roi<G>& roi, int64_t p, int64_t q) {
  return {roi, {roi.y.origin(int(p)), roi.x.origin(int(q))}, int(p), int(q), roi.finite};
}

template <class G>
struct BinCells {
  RoiJob job;

  DEVICE PlacedRoi<G> box(int64_t i) const { return job.box<G>(i / job.pooled.pixels(), job.sampling); }
  DEVICE BinCell<G> cell(int64_t i, const Roi<G>& roi) const {
    return cell_of(roi, i % job.pooled.pixels() / job.pooled.width, i % job.pooled.width);
  }
  DEVICE BinCell<G> cell(int64_t i) const { return cell(i, box(i).roi); }
  DEVICE Footprint footprint(int64_t i) const {
    const PlacedRoi<G> placed = box(i);
    return {placed.image, cell(i, placed.roi).reach(int(job.maps[0].height), int(job.maps[0].width))};
  }
};

template <class S, class G>
struct PoolBins {
  static constexpr int kWidth = kSampleChannels<S>;
  RoiJob job;
  Pooled pooled;

  DEVICE void operator()(Place at) const {
    const PlacedRoi<G> box = job.box<G>(at.n, job.sampling);
    const Image& map = job.maps[0];
    pool_cell(cell_of(box.roi, at.y, at.x), map, map.as<const S>() + map.offset(box.image, at.channel, 0),
              pooled, at);
  }
};

template <class G>
struct AssignLevels {
  RoiLevels job;
  DEVICE void operator()(int64_t k) const {
    job.levels[k] = job.rule(job.rois.as<const G>() + k * roi_columns(RoiForm::corners));
  }
};

}  // namespace

template <>
void RoiAlignForward::run<Backend::cuda>() const {
  if (separable()) return pool_separably(*this);
  dispatch_storage_and_geometry(pooled.dtype, rois.dtype, [&]<class S, class G>() {
    for_each_pixel(pooled, PoolBins<S, G>{RoiJob(*this), {pooled, argmax, reduction, false}});
  });
}

template <>
void RoiAlignBackward::run<Backend::cuda>() const {
  if (separable()) return spread_separably(*this);
  dispatch_storage_and_geometry(pooled.dtype, rois.dtype, [&]<class S, class G>() {
    spread_samples<S>(BinCells<G>{RoiJob(*this)}, maps[0], pooled, argmax, 1);
  });
}

template <>
void RoiLevels::run<Backend::cuda>() const {
  dispatch_real(rois.dtype, [&]<class G>() { for_each_index(count, AssignLevels<G>{*this}); });
}

}  // namespace regionops
