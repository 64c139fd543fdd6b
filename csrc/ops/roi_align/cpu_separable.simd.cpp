// The mean over upright boxes, with the channels in the lanes.
#include "ops/roi_align/cpu_plans.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int64_t kStagingBytes = 128 << 10;  // A larger box is pooled a few rows of bins at a time.
constexpr int64_t kStepsForPass = 2;

// Only the vertical passes step the Lookaheads themselves.
void before_pass(const Window& window) {
  for (int64_t i = 0; i < kStepsForPass; ++i) window.ahead->step();
}

template <class T>
struct BoxPlan {
  Band<T> y, x;  // Going backward, x is transposed.
  Band<T>::Gathered columns;
  bool finite;
};

template <class T>
using Plan = BoxPlans<T, BoxPlan<T>>;

template <class T>
BoxPlan<T> plan_bands(const Image& pooled, Direction direction, BoxBands<T>&& bands, Footprint& footprint,
                      std::pmr::memory_resource* /*memory*/) {
  auto columns = bands.x.compact(BandPasses<T>::cheap_gap(pooled.channels));
  footprint.reads = bands.y.tap_count() * columns.size + pooled.pixels();
  if (direction == Direction::backward) bands.x = bands.x.transposed(columns.size);
  return {std::move(bands.y), std::move(bands.x), std::move(columns), bands.finite};
}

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
      streamer_.write(window.streams, pooled_, patch(footprint, window, rows),
                      [&](const Image& to, const Patch& target) {
                        planar ? from_planes(box, window, rows, columns, bins, to, target)
                               : from_pixels(box, window, rows, columns, bins, to, target);
                      });
    });
  }

  void backward(const Footprint& footprint, const Window& window) {
    const BoxPlan<T>& box = plan_[footprint.region];
    const int64_t depth = window.pixel_stride, pitch = box.columns.size * depth;
    for_each_chunk(box, depth, [&](Range rows, T* columns, T* bins) {
      const Patch source = patch(footprint, window, rows);
      if (window.channels.size() < depth) std::fill_n(bins, source.pixels.size() * depth, T(0));
      before_pass(window);
      read_patch(pooled_, source, bins, depth);
      before_pass(window);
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
                   const Image& to, const Patch& target) {
    const int64_t depth = window.pixel_stride;
    const Matrix summed = tile_of(columns, box.columns.size * depth);
    Passes::vertical(box.y, rows, window.rows, box.columns.runs, depth, summed, *window.ahead);
    before_pass(window);
    const bool direct = depth == pooled_.channels && (pooled_.channels_last || depth == 1);
    const Matrix result{direct ? matrix_of(to, target) : tile_of(bins, 0), pooled_.width * depth};
    Passes::horizontal(box.x, summed, rows.size(), box.columns.size, depth, result, turned_);
    before_pass(window);
    if (!direct) write_patch(to, target, bins, depth);
  }

  void from_planes(const BoxPlan<T>& box, const Window& window, Range rows, T* columns, T* bins,
                   const Image& to, const Patch& target) {
    const int64_t planes = window.channels.size(), width = box.columns.size, count = target.pixels.size();
    // Sums are kept side by side from several planes, or failing those, from along a row.
    if (planes <= kFewPlanes && width >= 2 * kLanes<T> * std::ssize(box.columns.runs)) {
      for (int64_t plane = 0; plane < planes; ++plane) {
        Passes::vertical(box.y, rows, {{window.rows + plane * window.channel_stride, window.rows.pitch}},
                         box.columns.runs, 1, tile_of(columns + plane * rows.size() * width, width),
                         *window.ahead);
      }
    } else {
      Passes::vertical_planes(box.y, rows, window.rows, box.columns.runs, planes, window.channel_stride,
                              columns, width);
    }
    Passes::horizontal(box.x, tile_of(columns, width), planes * rows.size(), width, 1,
                       tile_of(bins, pooled_.width), turned_);
    const auto move = pooled_.channels_last ? transpose_matrix<T> : copy_matrix<T>;
    move(tile_of(bins, count), matrix_of(to, target), planes, count);
  }

  Image pooled_;
  const Plan<T>& plan_;
  Scratch<T> staging_, turned_;
  Streamer streamer_;
};

}  // namespace

void pool_separably(const RoiPooling& job, Direction direction) {
  dispatch_real(job.pooled.dtype, [&]<class T> {
    Sweep sweep{job.maps, job.pooled, {}, job.pooled.height + 2 * kStepsForPass};
    const int64_t bins = job.pooled.pixels();  // A visit to few of them is mostly overhead.
    sweep.ring_pixels = bins <= 9 ? 96 << 10 : bins <= 100 ? 32 << 10 : 0;
    sweep.least_depth = kFewPlanes + 1;
    sweep.can_stream = true;
    sweep.read_cost = 1.25;  // Rows are read in vectors.
    const Plan<T> plan(job, sweep.footprints, std::bind_front(plan_bands<T>, job.pooled, direction));
    sweep.make_visitor = [&] -> Sweep::Visit {
      const auto pass = direction == Direction::forward ? &BoxPooler<T>::forward : &BoxPooler<T>::backward;
      return std::bind_front(pass, std::make_shared<BoxPooler<T>>(job.pooled, plan));
    };
    sweep.run<T>(direction);
  });
}

}  // namespace regionops::inline CPU_CAPABILITY
