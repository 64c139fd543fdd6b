// Each channel has its own winner, but they all lie on one line. So a short side is walked pixel by pixel,
// with the channels in the lanes, and every lane adds where its own winner is.
#include "cpu/lanes.h"
#include "ops/border_align/cpu_regions.h"

namespace regionops {
namespace {

constexpr int64_t kLongestWalk = 32;  // Beyond this many pixels it is faster to add one channel at a time.

template <class T, class G>
class BorderSpreader {
 public:
  explicit BorderSpreader(const BorderPooling& job) : job_(job) {}

  void operator()(const Footprint& footprint, const Window window) {
    pitch_ = round_up(window.channels.size(), kLanes<T>);
    const int64_t size = footprint.cells.size() * pitch_;
    T *grads = staging_.get(2 * size + 2 * pitch_), *labels = grads + size;
    lows_ = lows_memory_.get(pitch_);
    near_ = labels + size, far_ = near_ + pitch_;
    if (window.channels.size() < pitch_) std::fill_n(grads, 2 * size, T(0));
    const Patch patch{footprint.image, window.channels, footprint.cells};
    read_patch(job_.pooled, patch, grads, pitch_);
    read_patch(job_.argmax, patch, labels, pitch_);
    for (int64_t k = footprint.cells.begin / kSides; k < footprint.cells.end / kSides; ++k) {
      window.ahead->step();
      const BoxCorners<G> box = box_at<G>(job_, footprint.image, k);
      if (box.finite()) {
        unrolled<kSides>([&](auto side) INLINE_LAMBDA {
          spread<decltype(side)::value>(box, grads + side * pitch_, labels + side * pitch_, window);
        });
      }
      grads += kSides * pitch_, labels += kSides * pitch_;
    }
  }

 private:
  template <int Side>
  INLINE void spread(BoxCorners<G> box, const T* grads, const T* labels, const Window& window) {
    constexpr bool kAcross = Side % 2 == 0;
    Border<G> border(box, Side, job_.pool_size);
    const int height = int(job_.map.height), width = int(job_.map.width), pool_size = job_.pool_size;
    const LinearTap<G> line = kAcross ? linear_tap(border.from.y, height) : linear_tap(border.from.x, width);
    const Reach reach = border.reach(height, width);
    if (reach.empty() || !reach.rows.meets(window.owned)) return;

    Label<T>* lows = lows_;
    T *near = near_, *far = far_;
    const auto place = [&](int64_t c) INLINE_LAMBDA {
      const int t = int(std::bit_cast<Label<T>>(labels[c]));
      Point<G> at = border.at(t, pool_size);
      LinearTap<G> tap = kAcross ? linear_tap(at.x, width) : linear_tap(at.y, height);
      lows[c] = (tap.inside & (unsigned(t) <= unsigned(pool_size))) ? tap.lo : kNowhere;
      near[c] = (1 - T(tap.frac)) * grads[c];
      far[c] = T(tap.frac) * grads[c];
    };
    for (int64_t first = 0; first < pitch_; first += kLanes<T>) {
      KEEP_LOOP
      for (int64_t lane = 0; lane < kLanes<T>; ++lane) place(first + lane);
    }

    // `add(pixel along the side, body)` calls `body(numbers, weight)` for the two pixels across it.
    const auto add = [&](int64_t along, auto&& body) INLINE_LAMBDA {
      unrolled<2>([&](auto second) INLINE_LAMBDA {
        const int64_t across = second ? line.hi : line.lo, y = kAcross ? across : along,
                      x = kAcross ? along : across;
        if (!window.owned.holds(y)) return;
        body(window.rows.at<T>(y) + Side * window.part_stride + x * window.pixel_stride,
             second ? T(line.frac) : 1 - T(line.frac));
      });
    };
    const Range walk = kAcross ? reach.columns : reach.rows;
    if (walk.size() > lesser(kLongestWalk, 2 * window.channels.size()))
      return one_by_one(walk, window.channels.size(), add);
    partition<T, 4>(pitch_, [&](auto group) INLINE_LAMBDA { in_lanes(walk, group, add); });
  }

  template <class Group, class Add>
  INLINE void in_lanes(Range walk, Group group, Add&& add) const {
    Values<Group> low, near, far, carried;
    each(group, [&](auto u) INLINE_LAMBDA {
      low[u] = group.get(lows_, u), near[u] = group.get(near_, u), far[u] = group.get(far_, u),
      carried[u] = Vec<T>(0);
    });
    for (int64_t along = walk.begin; along < walk.end; ++along) {
      Values<Group> share;
      each(group, [&](auto u) INLINE_LAMBDA {
        const auto here = native_labels(low[u]) == Label<T>(along);
        share[u] = choose(here, near[u], carried[u]);
        carried[u] = choose(here, far[u], Vec<T>(0));
      });
      add(along, [&](T* sums, T weight) INLINE_LAMBDA {
        each(group, [&](auto u) INLINE_LAMBDA {
          group.put(sums, u, multiply_add(Vec<T>(weight), share[u], group.get(sums, u)));
        });
      });
    }
  }

  template <class Add>
  INLINE void one_by_one(Range walk, int64_t channels, Add&& add) const {
    for (int64_t c = 0; c < channels; ++c) {
      const auto add_share = [&](int64_t along, T share) INLINE_LAMBDA {
        if (!walk.holds(along)) return;
        add(along, [&](T* sums, T weight) INLINE_LAMBDA { sums[c] = multiply_add(weight, share, sums[c]); });
      };
      add_share(lows_[c], near_[c]);
      add_share(lows_[c] + 1, far_[c]);
    }
  }

  static constexpr int kNowhere = -2;

  const BorderPooling& job_;
  int64_t pitch_ = 0;
  Scratch<T> staging_;
  Scratch<Label<T>> lows_memory_;
  // For each channel, the pixel before its winner, and the shares of its gradient for that pixel and the
  // next.
  Label<T>* lows_ = nullptr;
  T *near_ = nullptr, *far_ = nullptr;
};

// With one channel in the window, the cells are in the lanes.
template <class T, class G>
void spread_plane(const BorderPooling& job, const Footprint& footprint, const Window& window) {
  std::array<T, kRegionBoxes * kSides> grads, labels{};
  const Patch patch{footprint.image, window.channels, footprint.cells};
  read_patch(job.pooled, patch, grads.data(), 1);
  read_patch(job.argmax, patch, labels.data(), 1);
  for (int64_t first = 0; first < footprint.cells.size(); first += kGroupCells) {
    const int64_t cells = lesser<int64_t>(kGroupCells, footprint.cells.size() - first),
                  box = (footprint.cells.begin + first) / kSides;
    const auto winner = [&](int cell) INLINE_LAMBDA { return int(native_labels(labels[first + cell])); };
    SampleRow<T> row;
    BorderGroup<G>(job, footprint.image, {box, box + cells / kSides}).fill(row, winner);
    for (int cell = 0; cell < cells; ++cell) {
      if (cell % kSides == 0) window.ahead->step();
      if (row.top[cell] < 0 || unsigned(winner(cell)) > unsigned(job.pool_size)) continue;
      row.spread(cell, window, cell % kSides * window.part_stride, Single<T>{}, {grads[first + cell]});
    }
  }
}

}  // namespace

template <>
void BorderAlignBackward::run<kBackend>() const {
  dispatch_sums_and_geometry(map.dtype, boxes.dtype, [&]<class T, class G>() {
    Sweep sweep = sweep_of<G>(*this);
    sweep.single_planes = 4;
    sweep.make_visitor = [&]() -> Sweep::Visit {
      auto spreader = std::make_shared<BorderSpreader<T, G>>(*this);
      return [&, spreader](const Footprint& footprint, const Window& window) {
        window.pixel_stride == 1 ? spread_plane<T, G>(*this, footprint, window)
                                 : (*spreader)(footprint, window);
      };
    };
    sweep.accumulate<T>();
  });
}

}  // namespace regionops
