// The sides of four consecutive boxes are one group of cells.
#include "cpu/samples.h"
#include "ops/border_align/cpu_regions.h"

namespace regionops {
namespace {

constexpr int64_t kGroupBoxes = kGroupCells / kSides;

template <class T, class G>
class BorderGroup {
 public:
  BorderGroup(const BorderPooling& job, const G* boxes, int64_t count) : job_(job) {
    std::array<std::array<G, kGroupCells>, 4> corners{};
    for (int box = 0; box < count; ++box) {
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

  void fill(Range samples, SampleRow<T>* rows) const {
    const int pool_size = job_.pool_size, height = int(job_.map.height), width = int(job_.map.width);
    for (int t = int(samples.begin); t < samples.end; ++t) {
      (rows++)->fill(height, width, [&](int cell) INLINE_LAMBDA {
        Border<G> border(from_[cell], to_[cell], step_[cell]);
        return border.at(t, pool_size);
      });
    }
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

template <class T, class G>
void pool_region(const BorderPooling& job, const Footprint& footprint, const Window& window,
                 SamplePooler<T>& pooler) {
  const int64_t n = footprint.image;
  const Range boxes = block_of(job.pooled.height, kRegionBoxes, footprint.region);
  for (int64_t first = boxes.begin; first < boxes.end; first += kGroupBoxes) {
    const int64_t count = lesser(kGroupBoxes, boxes.end - first);
    const BorderGroup<T, G> geometry(job, job.boxes.as<const G>() + (n * job.pooled.height + first) * 4,
                                     count);
    pooler.forward({n,
                    {first * kSides, (first + count) * kSides},
                    job.pool_size + 1,
                    1,
                    [&](Range samples, SampleRow<T>* rows) { geometry.fill(samples, rows); }},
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
