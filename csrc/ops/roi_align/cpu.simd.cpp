#include "core/error.h"
#include "cpu/parallel.h"
#include "ops/roi_align/cpu_boxes.h"

namespace regionops {
namespace {

void check_indices(const RoiPooling& job) {
  const int64_t batch = job.maps[0].batch, levels = std::ssize(job.maps);
  dispatch_real(job.rois.dtype, [&]<class G> {
    for (int64_t k = 0; k < job.pooled.batch; ++k) {
      const G index = *PlacedRoi<G>::row(job, k);
      require(roi_image(index, batch) >= 0, "the image index of rois[", k, "] must be in [0, ", batch,
              "), but got ", index);
      if (job.levels == nullptr) continue;
      require(Range{0, levels}.holds(job.levels[k]), "levels[", k, "] must be in [0, ", levels, "), but got ",
              job.levels[k]);
    }
  });
}

void pool(const RoiPooling& job, Direction direction) {
  check_indices(job);
  if (job.pooled.channels == 0 || (direction == Direction::forward && job.pooled.numel() == 0)) return;
  if (!job.separable()) return pool_samples(job, direction);
  const bool little = reads_little(job), long_rows = job.pooled.width > 7;
  // Permutations do not pay on AVX2 for planes that the separable passes would not transpose either.
  const bool may_permute =
      little ? long_rows : kBackend == Backend::avx512 || job.pooled.channels > kFewPlanes;
  if (direction == Direction::forward && may_permute && pool_planes(job)) return;
  little ? pool_directly(job, direction) : pool_separably(job, direction);
}

}  // namespace

template <>
void RoiAlignForward::run<kBackend>() const {
  pool(*this, Direction::forward);
}

template <>
void RoiAlignBackward::run<kBackend>() const {
  pool(*this, Direction::backward);
}

template <>
void RoiLevels::run<kBackend>() const {
  dispatch_real(rois.dtype, [&]<class G> {
    for (int64_t k = 0; k < count; ++k)
      levels[k] = rule(rois.as<const G>() + k * roi_columns(RoiForm::corners));
  });
}

}  // namespace regionops
