// The mean over upright boxes. The samples of a bin merge into one short list of weights per axis, so a box
// is a vertical band followed by a horizontal one, whatever its sampling ratio.
#include <deque>
#include <mutex>
#include <optional>

#include "cpu/parallel.h"
#include "ops/roi_align/cpu_boxes.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int64_t kStagingBytes = 128 << 10;  // A larger box is pooled a few rows of bins at a time.
constexpr int64_t kPlanWork = 64;  // Planning one bin costs about as much as moving this many numbers.

template <class T>
struct BoxPlan {
  Band<T> y, x;  // Going backward, x is transposed.
  typename Band<T>::Gathered columns;
  bool finite;
};

template <class T, class G>
Band<T> band_of(const BinAxis<G>& axis, int bins, int size, std::pmr::memory_resource* memory) {
  const int64_t per_bin = 2 * int64_t{axis.visited()};
  Band<T> band(bins, lesser(bins * per_bin, size + 2 * int64_t{bins}), memory);
  for (int bin = 0; bin < bins; ++bin) {
    for_each_bin_tap(axis, bin, size, [&](int pixel, G weight) { band.add(pixel, T(weight)); });
    band.end_output();
  }
  return band;
}

template <class T>
class Plan {
 public:
  Plan(const RoiPooling& job, Direction direction, std::vector<Footprint>& footprints)
      : boxes_(job.pooled.batch) {
    footprints.resize(boxes_.size());
    const int64_t bins = job.pooled.height + job.pooled.width;
    std::mutex arenas_mutex;
    parallel_blocks(job.pooled.batch, job.pooled.batch * bins * kPlanWork, [&](Range block) {
      std::unique_lock lock(arenas_mutex);
      auto* memory = &arenas_.emplace_back(block.size() * bins * 80 + 256);
      lock.unlock();
      dispatch_real(job.rois.dtype, [&]<class G>() {
        for (int64_t k = block.begin; k < block.end; ++k) footprints[k] = plan<G>(job, direction, k, memory);
      });
    });
  }

  const BoxPlan<T>& operator[](int64_t k) const { return *boxes_[k]; }

 private:
  template <class G>
  Footprint plan(const RoiPooling& job, Direction direction, int64_t k, std::pmr::memory_resource* memory) {
    const PlacedRoi<G> box(job, k);
    Band<T> y = band_of<T>(box.roi.y, job.sampling.bins_y, box.height, memory);
    Band<T> x = band_of<T>(box.roi.x, job.sampling.bins_x, box.width, memory);
    Footprint footprint{k, box.level, box.image, y.reach(), x.reach(), k, {0, job.pooled.pixels()}, 0};
    if (footprint.rows.empty() || footprint.columns.empty()) footprint.rows = footprint.columns = {};
    auto columns = x.compact(BandPasses<T>::cheap_gap(job.pooled.channels));
    footprint.reads = y.tap_count() * columns.size + job.pooled.pixels();
    if (direction == Direction::backward) x = x.transposed(columns.size);
    boxes_[k].emplace(BoxPlan<T>{std::move(y), std::move(x), std::move(columns), box.roi.finite});
    return footprint;
  }

  std::deque<std::pmr::monotonic_buffer_resource> arenas_;
  std::vector<std::optional<BoxPlan<T>>> boxes_;
};

template <class T>
class BoxPooler {
  using Passes = BandPasses<T>;

 public:
  BoxPooler(const Image& pooled, const Plan<T>& plan) : pooled_(pooled), plan_(plan) {}

  void forward(const Footprint& footprint, const Window& window) {
    const BoxPlan<T>& box = plan_[footprint.region];
    if (footprint.rows.empty()) {
      return fill_patch(pooled_, patch(footprint, window, {0, pooled_.height}), box.finite ? 0 : kAllBits);
    }
    const bool planar = window.channel_stride != 1;
    const int64_t depth = planar ? window.channels.size() : window.pixel_stride;
    for_each_chunk(box, depth, [&](Range rows, T* columns, T* bins) {
      const Patch target = patch(footprint, window, rows);
      planar ? from_planes(box, window, rows, columns, bins, target)
             : from_pixels(box, window, rows, columns, bins, target);
    });
  }

  void backward(const Footprint& footprint, const Window& window) {
    const BoxPlan<T>& box = plan_[footprint.region];
    const int64_t depth = window.pixel_stride, pitch = box.columns.size * depth;
    for_each_chunk(box, depth, [&](Range rows, T* columns, T* bins) {
      const Patch source = patch(footprint, window, rows);
      if (window.channels.size() < depth) std::fill_n(bins, source.pixels.size() * depth, T(0));
      read_patch(pooled_, source, bins, depth);
      Passes::horizontal(box.x, tile_of(bins, pooled_.width * depth), rows.size(), pooled_.width, depth,
                         tile_of(columns, pitch), turned_);
      Passes::vertical_transposed(box.y, rows, columns, pitch, box.columns.runs, depth, window.rows,
                                  window.owned, *window.ahead);
    });
  }

 private:
  Patch patch(const Footprint& footprint, const Window& window, Range rows) const {
    return {footprint.region, window.channels, {rows.begin * pooled_.width, rows.end * pooled_.width}};
  }

  // Calls `body(rows of bins, room for their columns, room for their bins)`.
  template <class Body>
  void for_each_chunk(const BoxPlan<T>& box, int64_t depth, Body&& body) {
    constexpr int64_t kRoom = kStagingBytes / sizeof(T);
    const int64_t per_row = (box.columns.size + pooled_.width) * depth;
    int64_t chunk = pooled_.height;
    if (chunk * per_row > kRoom) chunk = greater<int64_t>(kRoom / per_row, ceil_div(kLanes<T>, depth));
    T* columns = staging_.get(chunk * per_row);
    for (int64_t first = 0; first < pooled_.height; first += chunk) {
      body(Range{first, lesser(first + chunk, pooled_.height)}, columns,
           columns + chunk * box.columns.size * depth);
    }
  }

  void from_pixels(const BoxPlan<T>& box, const Window& window, Range rows, T* columns, T* bins,
                   const Patch& target) {
    const int64_t depth = window.pixel_stride;
    const Matrix summed = tile_of(columns, box.columns.size * depth);
    Passes::vertical(box.y, rows, window.rows, box.columns.runs, depth, summed, *window.ahead);
    const bool direct = depth == pooled_.channels && (pooled_.channels_last || depth == 1);
    const Matrix result{direct ? matrix_of(pooled_, target) : tile_of(bins, 0), pooled_.width * depth};
    Passes::horizontal(box.x, summed, rows.size(), box.columns.size, depth, result, turned_);
    if (!direct) write_patch(pooled_, target, bins, depth);
  }

  void from_planes(const BoxPlan<T>& box, const Window& window, Range rows, T* columns, T* bins,
                   const Patch& target) {
    const int64_t planes = window.channels.size(), width = box.columns.size, count = target.pixels.size();
    Passes::vertical_planes(box.y, rows, window.rows, box.columns.runs, planes, window.channel_stride,
                            columns, width);
    Passes::horizontal(box.x, tile_of(columns, width), planes * rows.size(), width, 1,
                       tile_of(bins, pooled_.width), turned_);
    const auto move = pooled_.channels_last ? transpose_matrix<T> : copy_matrix<T>;
    move(tile_of(bins, count), matrix_of(pooled_, target), planes, count);
  }

  Image pooled_;
  const Plan<T>& plan_;
  Scratch<T> staging_, turned_;
};

}  // namespace

void pool_separably(const RoiPooling& job, Direction direction) {
  dispatch_real(job.pooled.dtype, [&]<class T>() {
    Sweep sweep{job.maps, job.pooled, {}, job.pooled.height};
    sweep.read_cost = 1.25;  // Rows are read in vectors.
    const Plan<T> plan(job, direction, sweep.footprints);
    sweep.make_visitor = [&]() -> Sweep::Visit {
      const auto pass = direction == Direction::forward ? &BoxPooler<T>::forward : &BoxPooler<T>::backward;
      return std::bind_front(pass, std::make_shared<BoxPooler<T>>(job.pooled, plan));
    };
    sweep.run<T>(direction);
  });
}

}  // namespace regionops::inline CPU_CAPABILITY
