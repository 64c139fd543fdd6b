#include "ops/border_align/cpu_regions.h"

namespace regionops {
namespace {

template <class T, class G>
void pool_region(const BorderPooling& job, const Footprint& footprint, const Window& window,
                 SamplePooler<T>& pooler) {
  const int64_t n = footprint.image;
  const Range boxes = block_of(job.pooled.height, kRegionBoxes, footprint.region);
  for (int64_t first = boxes.begin; first < boxes.end; first += kGroupBoxes) {
    const int64_t count = lesser(kGroupBoxes, boxes.end - first);
    const BorderGroup<G> geometry(job, n, {first, first + count});
    pooler.forward({n,
                    {first * kSides, (first + count) * kSides},
                    job.pool_size + 1,
                    1,
                    [&](Range samples, SampleRow<T>* rows) {
                      for (int t = int(samples.begin); t < samples.end; ++t)
                        geometry.fill(*rows++, [t](int /*cell*/) { return t; });
                    }},
                   window);
  }
  for (int64_t k = boxes.begin; k < boxes.end; ++k) {
    if (!box_at<G>(job, n, k).finite()) pooler.poison({n, window.channels, {k * kSides, (k + 1) * kSides}});
  }
}

}  // namespace

template <>
void BorderAlignForward::run<kBackend>() const {
  dispatch_sums_and_geometry(map.dtype, boxes.dtype, [&]<class T, class G>() {
    Sweep sweep = sweep_of<G>(*this);
    sweep.make_visitor = [&]() -> Sweep::Visit {
      auto pooler = std::make_shared<SamplePooler<T>>(Pooled{pooled, argmax, reduction, true}, kSides);
      return [&, pooler](const Footprint& footprint, const Window& window) {
        pool_region<T, G>(*this, footprint, window, *pooler);
      };
    };
    sweep.read<T>();
  });
}

}  // namespace regionops
