// Rotated boxes and maxima, sample by sample.
#include "cpu/samples.h"
#include "ops/roi_align/cpu_boxes.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int64_t kMaxSamplesCounted = 1 << 16;  // Keeps estimates of work from overflowing.

// A group of consecutive bins of one box.
template <class T, class G>
class BinGroup {
 public:
  BinGroup(const PlacedRoi<G>& box, Range bins, int bins_x) : box_(box), cells_(int(bins.size())) {
    int p = int(bins.begin / bins_x), q = int(bins.begin % bins_x);
    for (int cell = 0; cell < bins.size(); ++cell) {
      origin_y_[cell] = box.roi.y.origin(p);
      origin_x_[cell] = box.roi.x.origin(q);
      if (++q == bins_x) q = 0, ++p;
    }
  }

  void fill(Range samples, SampleTable<T>& table) const {
    const Roi<G> roi = box_.roi;
    alignas(64) PerSlot<G> v, u;
    int i = int(samples.begin / roi.x.visited()), j = int(samples.begin % roi.x.visited());
    const int slots = int(samples.size()) * cells_;
    // Each sample writes a whole group's slots, and the next overwrites those that it lacks cells for.
    for (int first = 0; first < slots; first += cells_) {
      const G down = roi.y.offset(i), along = roi.x.offset(j);
      KEEP_LOOP
      for (int cell = 0; cell < kGroupCells; ++cell)
        v[first + cell] = origin_y_[cell] + down, u[first + cell] = origin_x_[cell] + along;
      if (++j == roi.x.visited()) j = 0, ++i;
    }
    std::fill_n(&v[slots], kGroupCells, G(0)), std::fill_n(&u[slots], kGroupCells, G(0));
    table.fill(slots, box_.height, box_.width,
               [&](int slot) INLINE_LAMBDA { return roi.place(v[slot], u[slot]); });
  }

  void fill_picked(const Picks& picks, SampleTable<T>& table) const {
    const Roi<G> roi = box_.roi;
    const int across = roi.x.visited();
    std::array<G, kGroupCells> v, u;
    for (int at = 0; at < kGroupCells; ++at)
      v[at] = origin_y_[picks.cell[at]], u[at] = origin_x_[picks.cell[at]];
    KEEP_LOOP
    for (int at = 0; at < kGroupCells; ++at) {
      const int i = int(double(picks.sample[at]) / across);  // Integers do not divide in vectors.
      v[at] += roi.y.offset(i), u[at] += roi.x.offset(picks.sample[at] - i * across);
    }
    table.fill(kGroupCells, box_.height, box_.width,
               [&](int at) INLINE_LAMBDA { return roi.place(v[at], u[at]); });
  }

 private:
  const PlacedRoi<G>& box_;
  int cells_;
  std::array<G, kGroupCells> origin_y_{}, origin_x_{};
};

// Where all the samples of these bins miss the map, one stands for them. That bounds the cost of a huge box.
template <class G>
int64_t samples_needed(const PlacedRoi<G>& box, Range bins, int bins_x) {
  constexpr int64_t kWorthTesting = 64;
  if (box.roi.samples() < kWorthTesting) return box.roi.samples();
  for (int64_t bin = bins.begin; bin < bins.end; ++bin) {
    const int64_t p = bin / bins_x, q = bin % bins_x;
    if (!box.roi.reach({p, p + 1}, {q, q + 1}, box.height, box.width).empty()) return box.roi.samples();
  }
  return 1;
}

template <class T, class G>
void pool_box(const RoiPooling& job, Direction direction, const PlacedRoi<G>& box, int64_t k,
              const Window& window, SamplePooler<T>& pooler) {
  const int64_t bins = job.pooled.pixels();
  if (!box.roi.finite) return pooler.poison({k, window.channels, {0, bins}});
  for (int64_t index = 0; index * kGroupCells < bins; ++index) {
    const Range cells = block_of(bins, kGroupCells, index);
    const BinGroup<T, G> geometry(box, cells, job.sampling.bins_x);
    const CellGroup<T> group{
        k,
        cells,
        samples_needed(box, cells, job.sampling.bins_x),
        T(box.roi.sample_weight()),
        [&](Range samples, SampleTable<T>& table) { geometry.fill(samples, table); },
        [&](const Picks& picks, SampleTable<T>& table) { geometry.fill_picked(picks, table); }};
    direction == Direction::forward ? pooler.forward(group, window) : pooler.backward(group, window);
  }
}

template <class T, class G>
void pool_all(const RoiPooling& job, Direction direction) {
  Sweep sweep{job.maps, job.pooled, job.argmax, job.pooled.pixels() / kCellsPerStep};
  std::vector<PlacedRoi<G>> boxes;
  for (int64_t k = 0; k < job.pooled.batch && job.pooled.pixels() > 0; ++k) {
    const PlacedRoi<G>& box = boxes.emplace_back(job, k);
    auto reach = box.roi.reach({0, job.pooled.height}, {0, job.pooled.width}, box.height, box.width);
    if (reach.empty()) reach = {};
    const int64_t samples = clamped<int64_t>(box.roi.samples(), 1, kMaxSamplesCounted);
    sweep.footprints.push_back({k,
                                box.level,
                                box.image,
                                reach.rows,
                                reach.columns,
                                k,
                                {0, job.pooled.pixels()},
                                4 * samples * job.pooled.pixels()});
  }
  sweep.make_visitor = [&] -> Sweep::Visit {
    auto pooler = std::make_shared<SamplePooler<T>>(Pooled{job.pooled, job.argmax, job.reduction, false});
    return [&, pooler](const Footprint& footprint, const Window& window) {
      pool_box(job, direction, boxes[footprint.region], footprint.region, window, *pooler);
    };
  };
  sweep.run<T>(direction);
}

}  // namespace

void pool_samples(const RoiPooling& job, Direction direction) {
  dispatch_sums_and_geometry(job.pooled.dtype, job.rois.dtype,
                             [&]<class T, class G> { pool_all<T, G>(job, direction); });
}

}  // namespace regionops::inline CPU_CAPABILITY
