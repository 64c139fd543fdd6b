// The sides of four consecutive boxes are one group of cells, and a few such groups are one region of the sweep.
#include <limits>

#include "cpu/parallel.h"
#include "cpu/samples.h"
#include "ops/border_align/kernels.h"

namespace regionops {
namespace {

constexpr int64_t kGroupBoxes = kGroupCells / kSides;
constexpr int64_t kRegionBoxes = 4 * kGroupBoxes;

template <class T, class G>
class BorderGroup {
 public:
  BorderGroup(const BorderPooling& job, const G* boxes, int64_t count) : job_(job) {
    constexpr G kNaN = std::numeric_limits<G>::quiet_NaN();
    static constexpr std::array<G, 4> kNowhere{kNaN, kNaN, kNaN, kNaN};
    for (int box = 0; box < kGroupBoxes; ++box) {
      const G* corners = box < count && is_finite_box(boxes + 4 * box) ? boxes + 4 * box : kNowhere.data();
      unrolled<kSides>([&](auto side) INLINE_LAMBDA {
        const Border<G> border(corners, side, job.pool_size);
        const int cell = box * kSides + side;
        from_.set(cell, border.from);
        to_.set(cell, border.to);
        step_.set(cell, border.step);
      });
    }
  }

  void fill(Range samples, SampleRow<T>* rows) const {
    const int pool_size = job_.pool_size, height = int(job_.map.height), width = int(job_.map.width);
    for (int t = int(samples.begin); t < samples.end; ++t) {
      (rows++)->fill(height, width, [&](int cell) INLINE_LAMBDA {
        return Border<G>(from_[cell], to_[cell], step_[cell]).at(t, pool_size);
      });
    }
  }

 private:
  struct Points {
    std::array<G, kGroupCells> y, x;
    void set(int cell, Point<G> point) { y[cell] = point.y, x[cell] = point.x; }
    INLINE Point<G> operator[](int cell) const { return {y[cell], x[cell]}; }
  };

  const BorderPooling& job_;
  Points from_, to_, step_;
};

template <class G>
const G* box_at(const BorderPooling& job, int64_t n, int64_t k) {
  return job.boxes.as<const G>() + (n * job.pooled.height + k) * 4;
}

template <class G>
Footprint footprint_of(const BorderPooling& job, int64_t n, int64_t region) {
  const Range boxes = block_of(job.pooled.height, kRegionBoxes, region);
  Footprint footprint{region, 0, n, {}, {}, boxes.size() * kSides * (job.pool_size + 1) * 4};
  for (int64_t k = boxes.begin; k < boxes.end; ++k) {
    const G* box = box_at<G>(job, n, k);
    if (!is_finite_box(box)) continue;
    const Range rows = linear_reach(box[1], box[3], int(job.map.height));
    const Range columns = linear_reach(box[0], box[2], int(job.map.width));
    if (rows.empty() || columns.empty()) continue;
    footprint.rows = footprint.rows.hull(rows);
    footprint.columns = footprint.columns.hull(columns);
  }
  return footprint;
}

template <class T, class G>
void pool_region(const BorderPooling& job, Direction direction, const Footprint& footprint, const Window& window,
                 SamplePooler<T>& pooler) {
  const int64_t n = footprint.image;
  const Range boxes = block_of(job.pooled.height, kRegionBoxes, footprint.region);
  for (int64_t first = boxes.begin; first < boxes.end; first += kGroupBoxes) {
    const int64_t count = lesser(kGroupBoxes, boxes.end - first);
    const BorderGroup<T, G> geometry(job, box_at<G>(job, n, first), count);
    const CellGroup<T> group{n, {first * kSides, (first + count) * kSides}, job.pool_size + 1, 1,
                             [&](Range samples, SampleRow<T>* rows) { geometry.fill(samples, rows); }};
    direction == Direction::forward ? pooler.forward(group, window) : pooler.backward(group, window);
  }
  for (int64_t k = boxes.begin; k < boxes.end && direction == Direction::forward; ++k) {
    if (is_finite_box(box_at<G>(job, n, k))) continue;
    const Patch sides{n, window.channels, {k * kSides, (k + 1) * kSides}};
    fill_patch(job.pooled, sides, kAllBits);
    if (job.reduction == Reduction::max && job.argmax.present()) fill_patch(job.argmax, sides, kAllBits);
  }
}

template <class T, class G>
void pool_all(const BorderPooling& job, Direction direction) {
  Sweep sweep{{&job.map, 1}};
  sweep.parts = kSides;
  sweep.vectors = 4;
  const int64_t regions = ceil_div(job.pooled.height, kRegionBoxes), count = job.map.batch * regions;
  sweep.footprints.resize(count);
  parallel_blocks(count, count * kRegionBoxes * 64, [&](Range block) {
    for (int64_t i = block.begin; i < block.end; ++i) sweep.footprints[i] = footprint_of<G>(job, i / regions, i % regions);
  });
  sweep.make_visitor = [&]() -> Sweep::Visit {
    auto pooler = std::make_shared<SamplePooler<T>>(Pooled{job.pooled, job.argmax, job.reduction, true, kSides});
    return [&, pooler](const Footprint& footprint, const Window& window) {
      pool_region<T, G>(job, direction, footprint, window, *pooler);
    };
  };
  sweep.run<T>(direction);
}

void pool(const BorderPooling& job, Direction direction) {
  if (job.map.dtype == DType::float64) return pool_all<double, double>(job, direction);
  dispatch_real(job.boxes.dtype, [&]<class G>() { pool_all<float, G>(job, direction); });
}

}  // namespace

template <>
void BorderAlignForward::run<kBackend>() const {
  pool(*this, Direction::forward);
}

template <>
void BorderAlignBackward::run<kBackend>() const {
  pool(*this, Direction::backward);
}

}  // namespace regionops
