// Each channel has its own winner, but they all lie on one line. So a short side is walked pixel by pixel,
// with the channels in the lanes, and every lane adds where its own winner is.
#include "cpu/lanes.h"
#include "ops/border_align/cpu_regions.h"

namespace regionops {
namespace {

constexpr int64_t kLongestWalk = 32;  // Beyond this many pixels it is faster to add one channel at a time.
constexpr int kVectorsSpread = 4;
constexpr int kSpreadSingly = 4;  // Up to this many channels.
constexpr int kNowhere = -2;

// For each of Count gradients, the pixel before its winner, and its shares for that pixel and the next.
template <class T, int Count>
struct alignas(64) Shares {
  std::array<Label<T>, Count> pixel;
  std::array<T, Count> near, far;

  template <class G>
  INLINE void set(int i, const Sides<T, G>& sides, int64_t k, T grad, T winner) {
    const int t = int(native_labels(winner));
    LinearTap<G> tap = sides.tap(k, t);
    pixel[i] = (tap.inside & (unsigned(t) <= unsigned(sides.pool_size))) ? tap.lo : kNowhere;
    near[i] = (1 - T(tap.frac)) * grad;
    far[i] = T(tap.frac) * grad;
  }
};

// The sums that one side of one box adds to.
template <bool AlongRow, class T>
class SideSums {
 public:
  INLINE SideSums(const SidePixels<T>& sides, int64_t k, const Window& window, int64_t offset)
      : window_(window),
        offset_(offset),
        walk_(sides.walk(k)),
        lines_{sides.line[k], sides.next_line[k]},
        weights_{1 - sides.line_frac[k], sides.line_frac[k]} {
    if constexpr (AlongRow) {
      unrolled<2>([&](auto i) INLINE_LAMBDA {
        rows_[i] = window.owned.holds(lines_[i]) ? window.rows.at<T>(lines_[i]) + offset : nullptr;
      });
      if (rows_[0] == nullptr && rows_[1] == nullptr) walk_ = {};
    } else {
      walk_ = {greater(walk_.begin, window.owned.begin), lesser(walk_.end, window.owned.end)};
    }
  }

  // Whether this task owns none of them.
  INLINE bool empty() const { return walk_.empty(); }

  template <class Group, class Shares>
  INLINE void add_in_lanes(Group group, const Shares& shares) const {
    Values<Group> low, near, far, carried;
    each(group, [&](auto u) INLINE_LAMBDA {
      const int64_t at = u * kLanes<T>;
      low[u] = load<T>(&shares.pixel[at]), near[u] = load<T>(&shares.near[at]),
      far[u] = load<T>(&shares.far[at]);
      carried[u] = choose(native_labels(low[u]) == Label<T>(walk_.begin - 1), far[u], Vec<T>(0));
    });
    for (int64_t along = walk_.begin; along < walk_.end; ++along) {
      Values<Group> share;
      each(group, [&](auto u) INLINE_LAMBDA {
        const auto here = native_labels(low[u]) == Label<T>(along);
        share[u] = choose(here, near[u], carried[u]);
        carried[u] = choose(here, far[u], Vec<T>(0));
      });
      add(along, group.first, at_start(group), share);
    }
  }

  template <class Shares>
  INLINE void add_one(int64_t channel, const Shares& shares, int64_t i) const {
    const int64_t pixel = shares.pixel[i];
    if (walk_.holds(pixel)) add(pixel, channel, Single<T>{}, {shares.near[i]});
    if (walk_.holds(pixel + 1)) add(pixel + 1, channel, Single<T>{}, {shares.far[i]});
  }

 private:
  template <class Group>
  INLINE void add(int64_t along, int64_t channel, Group group, const Values<Group>& share) const {
    using V = Group::Value;
    T* const row = AlongRow ? nullptr : window_.rows.template at<T>(along) + offset_;
    unrolled<2>([&](auto i) INLINE_LAMBDA {
      if (AlongRow && rows_[i] == nullptr) return;
      T* sums =
          (AlongRow ? rows_[i] + along * window_.pixel_stride : row + lines_[i] * window_.pixel_stride) +
          channel;
      each(group, [&](auto u) INLINE_LAMBDA {
        group.put(sums, u, multiply_add(V(weights_[i]), share[u], group.get(sums, u)));
      });
    });
  }

  const Window& window_;
  int64_t offset_;
  Range walk_;
  std::array<int64_t, 2> lines_;
  std::array<T, 2> weights_;
  std::array<T*, 2> rows_{};
};

template <class T, class G>
class BorderSpreader {
 public:
  explicit BorderSpreader(const BorderPooling& job) : job_(job) {}

  void operator()(const Footprint& footprint, const Window& window) {
    const RegionBoxes<G> boxes(job_, footprint);
    const bool few = job_.pooled.channels <= kSpreadSingly;
    const int64_t pitch = few ? window.channels.size() : round_up(window.channels.size(), kLanes<T>);
    const int64_t size = kRegionBoxes * kSides * pitch;
    T *grads = staging_.get(2 * size), *labels = grads + size;
    if (window.channels.size() < pitch || boxes.count() < kRegionBoxes) std::fill_n(grads, 2 * size, T(0));
    const Patch patch{footprint.image, window.channels, footprint.cells};
    read_patch(job_.pooled, patch, grads, pitch);
    read_patch(job_.argmax, patch, labels, pitch);
    unrolled<kSides>([&](auto side) {
      constexpr int kSide = decltype(side)::value;
      constexpr bool kAlongRow = kSide % 2 == 0;
      (this->*(few ? &BorderSpreader::spread_boxes<kAlongRow> : &BorderSpreader::spread_channels<kAlongRow>))(
          Sides<T, G>::template of<kSide>(job_, boxes), boxes.count(), grads + side * pitch,
          labels + side * pitch, pitch, side * window.part_stride, window);
    });
  }

 private:
  template <bool AlongRow>
  void spread_channels(const Sides<T, G>& sides, int64_t boxes, const T* grads, const T* labels,
                       int64_t pitch, int64_t offset, const Window window) const {
    // The two ways can differ in the sign of a zero, so the choice must not depend on the window.
    const int64_t channels = window.channels.size(), longest = lesser(kLongestWalk, 2 * job_.pooled.channels);
    for (int64_t k = 0; k < boxes; ++k, grads += kSides * pitch, labels += kSides * pitch) {
      if (k % kSides == 0) window.ahead->step();
      const SideSums<AlongRow, T> sums(sides, k, window, offset);
      if (sums.empty()) continue;
      partition<T, kVectorsSpread>(pitch, [&]<class Group>(Group group) INLINE_LAMBDA {
        constexpr int kCount = Group::kCount * kLanes<T>;
        Shares<T, kCount> shares;
        KEEP_LOOP
        for (int i = 0; i < kCount; ++i)
          shares.set(i, sides, k, grads[group.first + i], labels[group.first + i]);
        if (sides.walk(k).size() <= longest) return sums.add_in_lanes(group, shares);
        for (int64_t i = 0; i < lesser<int64_t>(kCount, channels - group.first); ++i)
          sums.add_one(group.first + i, shares, i);
      });
    }
  }

  // With few channels, the boxes are in the lanes.
  template <bool AlongRow>
  void spread_boxes(const Sides<T, G>& sides, int64_t boxes, const T* grads, const T* labels,
                    int64_t channels, int64_t offset, const Window window) const {
    std::array<Shares<T, kRegionBoxes>, kSpreadSingly> shares;
    for (int64_t c = 0; c < channels; ++c) {
      alignas(64) PerBox<T> grad, winner;
      for (int64_t k = 0, at = c; k < kRegionBoxes; ++k, at += kSides * channels)
        grad[k] = grads[at], winner[k] = labels[at];
      KEEP_LOOP
      for (int k = 0; k < kRegionBoxes; ++k) shares[c].set(k, sides, k, grad[k], winner[k]);
    }
    for (int64_t k = 0; k < boxes; ++k) {
      if (k % kSides == 0) window.ahead->step();
      const SideSums<AlongRow, T> sums(sides, k, window, offset);
      if (sums.empty()) continue;
      for (int64_t c = 0; c < channels; ++c) sums.add_one(c, shares[c], k);
    }
  }

  const BorderPooling& job_;
  Scratch<T> staging_;
};

}  // namespace

template <>
void BorderAlignBackward::run<kBackend>() const {
  dispatch_sums_and_geometry(map.dtype, boxes.dtype, [&]<class T, class G> {
    Sweep sweep = sweep_of<G>(*this);
    sweep.unpadded = pooled.channels <= kSpreadSingly;
    sweep.make_visitor = [&] -> Sweep::Visit {
      return std::bind_front(&BorderSpreader<T, G>::operator(),
                             std::make_shared<BorderSpreader<T, G>>(*this));
    };
    sweep.accumulate<T>();
  });
}

}  // namespace regionops
