// The mean over upright boxes of NCHW maps, with a box's columns in the lanes. Nothing is transposed, and
// both passes happen in registers, for a few channels at a time. The bits are those of the other algorithms.
#include "cpu/lane_band.h"
#include "cpu/lanes.h"
#include "ops/roi_align/cpu_plans.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

template <class T>
struct PlanarBox {
  Band<T> y;
  LaneBand<T> x;
  bool finite;
};

template <class T>
std::optional<PlanarBox<T>> plan_box(const RoiPooling& job, BoxBands<T>&& bands, Footprint& footprint,
                                     std::pmr::memory_resource* memory) {
  auto x = LaneBand<T>::of(bands.x, job.maps[footprint.level].width, 1, INT64_MAX, memory);
  if (!x) return {};
  footprint.reads = bands.y.tap_count() * 4 * std::ssize(x->pieces()) + job.pooled.pixels();
  return PlanarBox<T>{std::move(bands.y), std::move(*x), bands.finite};
}

// A Group is the first vector of a row of the map.
template <class T, class S, class Group>
void pool_box(const PlanarBox<T>& box, const Window& window, Group group, S* bins, int64_t height,
              int64_t width) {
  const int64_t plane = window.channel_stride, pitch = window.rows.pitch;
  for_each_run<LaneBand<T>::kRowsAtOnce>(
      window.channels.size(), [&](int64_t channel, auto count) INLINE_LAMBDA {
        constexpr int kCount = decltype(count)::value;
        const S* map = window.rows.as<const S>() + channel * plane;
        for (const auto piece : box.x.pieces()) {
          S* to = bins + channel * height * width + piece.result;
          for (int64_t row = 0; row < height; ++row, to += width) {
            if (piece.result == 0) window.ahead->step();
            const Taps<T> taps = box.y[row];
            const auto sums = box.x.template sum<kCount>(piece, [&](int64_t start) INLINE_LAMBDA {
              return weighted_sum<kCount>(taps, [&](int y) INLINE_LAMBDA {
                return [rows = get_rows<kCount>(group, map + y * pitch + start, plane)](int u)
                           INLINE_LAMBDA { return rows[u]; };
              });
            });
            put_rows(to, height * width, sums, width - piece.result);
          }
        }
      });
}

// Estimates, from a few boxes, the cycles for one channel of this algorithm and for a vector of channels of
// the one that transposes. The factors were fitted on AMD Zen 5, and for AVX2 on Zen 3.
template <class T, class G>
bool pays(const RoiPooling& job) {
  constexpr double kWidth = kLanes<T>, kStep = kBackend == Backend::avx512 ? 1.5 : 2.5;
  constexpr double kPlanarCycle = kBackend == Backend::avx512 ? 1 : 2.5;
  constexpr double kCachedRingBytes = 8 << 20;
  const int64_t every = ceil_div(job.pooled.batch, 64);
  const double bins_y = job.sampling.bins_y, bins_x = job.sampling.bins_x;
  double planar = 0, turned = 0, area = 0, pixels = 0;
  for (int64_t k = 0; k < job.pooled.batch; k += every) {
    const PlacedRoi<G> box(job, k);
    const Reach reach = box.roi.reach({0, job.pooled.height}, {0, job.pooled.width}, box.height, box.width);
    const auto height = double(reach.rows.size()), width = double(reach.columns.size());
    // No LaneBand holds a bin whose samples are this far apart, and planning would be in vain.
    if (width > 0 && std::fabs(box.roi.x.last(0) - box.roi.x.first(0)) > 2 * kWidth - 2) return false;
    const double down = lesser(2.0 * box.roi.y.visited(), height / bins_y + 1),
                 across = lesser(2.0 * box.roi.x.visited(), width / bins_x + 1);
    const double pieces =
        greater(std::ceil(bins_x / kWidth), lesser(bins_x, std::ceil(width / (1.8 * kWidth))));
    planar += 20 + bins_y * (1.2 * down * lesser(std::ceil(width / kWidth), 2 * pieces) +
                             pieces * (kStep * across + 2));
    const double read = height * box.width * sizeof(Vec<T>) > kCachedRingBytes ? 5 : 1.6;
    turned += 100 + bins_y * (read * down * lesser(width, bins_x * across) + bins_x * (0.8 * across + 2.5));
    area += height * width;
  }
  for (const Image& map : job.maps) pixels += double(map.batch * map.pixels()) / double(every);
  const int64_t channels = job.pooled.channels;
  return planar * kPlanarCycle * double(channels) <
         (turned + 7 * lesser(pixels, 4 * area)) * double(ceil_div(channels, kLanes<T>));
}

template <class S, class T = Acc<S>>
bool pool(const RoiPooling& job) {
  const Image& pooled = job.pooled;
  Sweep sweep{
      job.maps, pooled, {}, pooled.height * ceil_div(Sweep::kPlanarChannels, LaneBand<T>::kRowsAtOnce)};
  sweep.planar = true;
  const BoxPlans<T, PlanarBox<T>> plans(job, sweep.footprints, std::bind_front(plan_box<T>, job));
  if (!plans.complete()) return false;
  sweep.can_stream = true;
  sweep.make_visitor = [&] -> Sweep::Visit {
    return [&, streamer = std::make_shared<Streamer>()](const Footprint& footprint, const Window& window) {
      const PlanarBox<T>& box = plans[footprint.region];
      const Patch patch{footprint.region, window.channels, footprint.cells};
      if (footprint.rows.empty()) return fill_patch(pooled, patch, box.finite ? 0 : kAllBits);
      streamer->write(window.streams, pooled, patch, [&](const Image& to, const Patch& at) {
        with_first_vector<T>(window.rows.pitch, [&](auto group) {
          pool_box(box, window, group, matrix_of(to, at).as<S>(), pooled.height, pooled.width);
        });
      });
    };
  };
  sweep.read<T>();
  return true;
}

}  // namespace

bool pool_planes(const RoiPooling& job) {
  const auto channels_last = [](const Image& image) { return image.channels_last; };
  if (channels_last(job.pooled) || std::ranges::any_of(job.maps, channels_last)) return false;
  bool done = false;
  dispatch_storage_and_geometry(job.pooled.dtype, job.rois.dtype, [&]<class S, class G> {
    if constexpr (kCanPermute) done = pays<Acc<S>, G>(job) && pool<S>(job);
  });
  return done;
}

}  // namespace regionops::inline CPU_CAPABILITY
