#include "cuda/samples.h"
#include "ops/border_align/kernels.h"

namespace regionops {
namespace {

using namespace cuda;

template <class G>
struct BorderCell {
  Border<G> border;
  int pool_size;
  bool finite;

  DEVICE int64_t samples() const { return pool_size + 1; }
  DEVICE Point<G> at(int64_t sample) const { return border.at(int(sample), pool_size); }
  DEVICE G weight() const { return 1; }
  DEVICE Reach reach(int height, int width) const { return finite ? border.reach(height, width) : Reach{}; }
};

template <class G>
struct BorderCells {
  BorderPooling job;

  DEVICE BorderCell<G> cell(int64_t i) const {
    const BoxCorners<G> box = BoxCorners<G>::at(job.boxes.as<const G>() + i / kSides * 4);
    return {Border<G>(box, int(i % kSides), job.pool_size), job.pool_size, box.finite()};
  }

  DEVICE Footprint footprint(int64_t i) const {
    return {i / job.pooled.pixels() * kSides + i % kSides,
            cell(i).reach(int(job.map.height), int(job.map.width))};
  }
};

template <class S, class G>
struct PoolBorders {
  static constexpr int kWidth = kSampleChannels<S>;
  BorderCells<G> cells;

  DEVICE void operator()(Place at) const {
    const BorderPooling& job = cells.job;
    const S* source =
        job.map.as<const S>() + job.map.offset(at.n, at.x * job.pooled.channels + at.channel, 0);
    pool_cell(cells.cell(at.n * job.pooled.pixels() + at.pixel), job.map, source,
              {job.pooled, job.argmax, job.reduction, true}, at);
  }
};

}  // namespace

template <>
void BorderAlignForward::run<Backend::cuda>() const {
  dispatch_storage_and_geometry(map.dtype, boxes.dtype, [&]<class S, class G>() {
    for_each_pixel(pooled, PoolBorders<S, G>{{*this}});
  });
}

template <>
void BorderAlignBackward::run<Backend::cuda>() const {
  dispatch_storage_and_geometry(map.dtype, boxes.dtype, [&]<class S, class G>() {
    spread_samples<S>(BorderCells<G>{*this}, map, pooled, argmax, kSides);
  });
}

}  // namespace regionops
