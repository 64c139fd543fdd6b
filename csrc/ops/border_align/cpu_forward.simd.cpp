// The samples of a side share its two rows or columns. Those are blended into one line first, which halves
// the loads, and the samples then blend two neighbours on that line. The lanes are the channels, or where
// those are few or far apart, the boxes.
#include "cpu/reduce.h"
#include "ops/border_align/cpu_regions.h"

namespace regionops {
namespace {

constexpr int kVectorsPooled = 4;
constexpr int kPooledSingly = 2;  // Up to this many channels.
constexpr int kSamplesAtOnce = 32;
constexpr int kOffMap = 2 * kSamplesAtOnce;  // After the line come two zeros.

template <class T>
INLINE Vec<T> blend(Vec<T> first, Vec<T> second, Vec<T> frac) {
  return multiply_add(frac, second, std::bit_cast<Vec<T>>(1 - native(frac)) * first);
}

template <class T>
class BorderPooler {
 public:
  explicit BorderPooler(const BorderPooling& job) : job_(job) {
    std::fill_n(line_.data() + kOffMap * kSlot, 2 * kSlot, T(0));
  }

  template <class G>
  void visit(const Footprint& footprint, const Window& window) {
    const RegionBoxes<G> boxes(job_, footprint);
    const int64_t channels = window.channels.size();
    boxes_in_lanes_ =
        window.rows.table == nullptr && (window.channel_stride != 1 || channels <= kPooledSingly);
    pitch_ = boxes_in_lanes_ ? channels : round_up(channels, kLanes<T>);
    const int64_t size = kRegionBoxes * kSides * pitch_;
    values_ = staging_.get(2 * size), labels_ = values_ + size;
    const Patch patch{footprint.image, window.channels, footprint.cells};
    const bool records = job_.reduction == Reduction::max && job_.argmax.present();
    if (job_.reduction == Reduction::select) read_patch(job_.argmax, patch, labels_, pitch_);
    unrolled<kSides>([&](auto side) { pool_side<decltype(side)::value>(boxes, window); });
    for (int64_t cell = 0; cell < footprint.cells.size(); cell += kSides) {
      if (boxes[cell / kSides].finite()) continue;
      std::memset(values_ + cell * pitch_, kAllBits, kSides * pitch_ * sizeof(T));
      std::memset(labels_ + cell * pitch_, kAllBits, kSides * pitch_ * sizeof(T));
    }
    streamer_.write_patch(window.streams, job_.pooled, patch, values_, pitch_);
    if (records) streamer_.write_patch(window.streams, job_.argmax, patch, labels_, pitch_);
  }

 private:
  static constexpr int kSlot = kVectorsPooled * kLanes<T>;

  // One sample of each box.
  struct Samples {
    PerBox<int> pixel, slot;
    PerBox<T> frac;
  };

  // A line holds every pixel of a short side, and the two of each sample of a long one.
  INLINE static bool is_short(int pixels, int samples) { return pixels < 2 * samples; }

  template <int Side, class G>
  void pool_side(const RegionBoxes<G>& boxes, const Window& window) {
    const auto sides = Sides<T, G>::template of<Side>(job_, boxes);
    for (int first = 0; first <= job_.pool_size; first += kSamplesAtOnce) {
      const int count = lesser(kSamplesAtOnce, job_.pool_size + 1 - first);
      locate(sides, first, count);
      dispatch_storage<T>(window.rows.dtype, [&]<class S> {
        dispatch_winner(job_.reduction, job_.argmax, [&]<class Reducer>(Reducer /*how*/) {
          const Range numbers{first, first + count};
          if (boxes_in_lanes_) return pool_boxes<S, Reducer>(sides, Side, numbers, window);
          pool_channels<Side % 2 == 0, S, Reducer>(sides, Side, boxes.count(), numbers, window);
        });
      });
    }
  }

  template <class G>
  void locate(const Sides<T, G>& sides, int first, int count) {
    for (int i = 0; i < count; ++i) {
      Samples& samples = samples_[i];
      KEEP_LOOP
      for (int k = 0; k < kRegionBoxes; ++k) {
        LinearTap<G> tap = sides.tap(k, first + i);
        const int begin = sides.begin[k], end = sides.end[k];
        const bool inside = tap.inside & (tap.lo >= begin) & (tap.lo < end);
        const int slot = is_short(end - begin, count) ? tap.lo - begin : 2 * i;
        samples.pixel[k] = inside ? tap.lo : begin;
        samples.slot[k] = (inside ? slot : kOffMap) * kSlot;
        samples.frac[k] = T(tap.frac);
      }
    }
  }

  template <class S>
  using Corners = std::array<PerBox<S>, 4>;

  template <class S>
  [[gnu::noinline]] void gather(const SidePixels<T>& sides, int64_t count, const S* plane, int64_t along,
                                int64_t across, Corners<S>* corners) const {
    for (int k = 0; k < kRegionBoxes; ++k) {
      const S *near = plane + sides.line[k] * across, *far = plane + sides.next_line[k] * across;
      for (int64_t i = 0; i < count; ++i) {
        const int pixel = samples_[i].pixel[k];
        const int64_t first = pixel * along, second = pixel + 1 < sides.end[k] ? first + along : first;
        Corners<S>& to = corners[i];
        to[0][k] = near[first], to[1][k] = far[first], to[2][k] = near[second], to[3][k] = far[second];
      }
    }
  }

  template <class S, class Reducer>
  [[gnu::noinline]] void pool_boxes(const SidePixels<T>& sides, int side, Range numbers,
                                    const Window& window) {
    constexpr int kVectors = kRegionBoxes / kLanes<T>;
    constexpr Whole<T, kVectors> kBoxes{0, kRegionBoxes - kLanes<T>};
    const auto [along, across] = side % 2 == 0 ? std::pair(window.pixel_stride, window.rows.pitch)
                                               : std::pair(window.rows.pitch, window.pixel_stride);
    for (int k = 0; k < kRegionBoxes; k += kSides) window.ahead->step();
    alignas(64) std::array<Corners<S>, kSamplesAtOnce> corners;
    for (int64_t c = 0, pitch = kSides * pitch_; c < pitch_; ++c) {
      gather(sides, numbers.size(),
             window.rows.as<const S>() + side * window.part_stride + c * window.channel_stride, along, across,
             corners.data());
      T *values = values_ + side * pitch_ + c, *labels = labels_ + side * pitch_ + c;
      alignas(64) PerBox<T> best, winner{};
      if (numbers.begin > 0 || job_.reduction == Reduction::select) {
        for (int k = 0; k < kRegionBoxes; ++k) best[k] = values[k * pitch], winner[k] = labels[k * pitch];
      }
      Reducer::template take<true>(
          numbers, best.data(), winner.data(), kBoxes, [&](int64_t t, auto&& use) INLINE_LAMBDA {
            const Samples& samples = samples_[t - numbers.begin];
            each(kBoxes, [&](auto u) INLINE_LAMBDA {
              const auto corner = [&](int i) INLINE_LAMBDA {
                return kBoxes.get(corners[t - numbers.begin][i].data(), u);
              };
              const Vec<T> frac = kBoxes.get(sides.line_frac.data(), u);
              const Vec<T> value = blend(blend(corner(0), corner(1), frac), blend(corner(2), corner(3), frac),
                                         kBoxes.get(samples.frac.data(), u));
              use(u, choose(native_labels(kBoxes.get(samples.slot.data(), u)) < kOffMap * kSlot, value,
                            Vec<T>(0)));
            });
          });
      for (int k = 0; k < kRegionBoxes; ++k) values[k * pitch] = best[k];
      for (int k = 0; k < kRegionBoxes && job_.argmax.present(); ++k) labels[k * pitch] = winner[k];
    }
  }

  template <bool AlongRow, class S, class Reducer>
  [[gnu::noinline]] void pool_channels(const SidePixels<T>& sides, int side, int64_t boxes, Range numbers,
                                       const Window window) {
    const int64_t channels = window.channels.size(), pitch = pitch_;
    const int64_t readable = window.rows.table != nullptr ? pitch : channels;  // A ring pads its pixels.
    const Samples* samples = samples_.data();
    T* line = line_.data();
    for (int64_t k = 0; k < boxes; ++k) {
      if (k % kSides == 0) window.ahead->step();
      const int begin = sides.begin[k], last = sides.end[k] - 1;
      partition<T, kVectorsPooled>(readable, [&]<class Group>(Group group) INLINE_LAMBDA {
        const auto on_line = at_start(Whole<T, Group::kCount>{});
        if (begin <= last) {
          const int64_t offset = side * window.part_stride + group.first;
          const auto from = at_start(group);
          const auto lines = [&](int across) INLINE_LAMBDA {
            const S* row = AlongRow ? window.rows.at<const S>(across) + offset : nullptr;
            return [&, row, column = offset + across * window.pixel_stride](int pixel) INLINE_LAMBDA {
              return AlongRow ? row + pixel * window.pixel_stride : window.rows.at<const S>(pixel) + column;
            };
          };
          const auto near = lines(sides.line[k]), far = lines(sides.next_line[k]);
          const Vec<T> frac(sides.line_frac[k]);
          const auto blend_into = [&](T* slot, int pixel) INLINE_LAMBDA {
            const S *first = near(pixel), *second = far(pixel);
            each(group, [&](auto u) INLINE_LAMBDA {
              on_line.put(slot, u, blend(from.get(first, u), from.get(second, u), frac));
            });
          };
          T* slot = line;
          if (is_short(last + 1 - begin, int(numbers.size()))) {
            for (int pixel = begin; pixel <= last; ++pixel, slot += kSlot) blend_into(slot, pixel);
            if (last + 1 == sides.size) blend_into(slot, last);
          } else {
            for (int64_t i = 0; i < numbers.size(); ++i, slot += 2 * kSlot) {
              blend_into(slot, samples[i].pixel[k]);
              blend_into(slot + kSlot, lesser(samples[i].pixel[k] + 1, last));
            }
          }
        }
        const int64_t at = (k * kSides + side) * pitch + group.first;
        Reducer::template take<true>(
            numbers, values_ + at, labels_ + at, on_line, [&](int64_t t, auto&& use) INLINE_LAMBDA {
              const Samples& sample = samples[t - numbers.begin];
              const T* slot = line + sample.slot[k];
              const Vec<T> frac(sample.frac[k]);
              each(group, [&](auto u) INLINE_LAMBDA {
                use(u, blend(on_line.get(slot, u), on_line.get(slot + kSlot, u), frac));
              });
            });
      });
    }
  }

  const BorderPooling& job_;
  bool boxes_in_lanes_ = false;
  int64_t pitch_ = 0;
  Scratch<T> staging_;
  Streamer streamer_;
  T *values_ = nullptr, *labels_ = nullptr;
  alignas(64) std::array<Samples, kSamplesAtOnce> samples_;
  alignas(64) std::array<T, (kOffMap + 2) * kSlot> line_;
};

}  // namespace

template <>
void BorderAlignForward::run<kBackend>() const {
  dispatch_sums_and_geometry(map.dtype, boxes.dtype, [&]<class T, class G> {
    Sweep sweep = sweep_of<G>(*this);
    sweep.can_stream = true;
    sweep.planar = !map.channels_last && pooled.channels <= kPooledSingly;
    sweep.make_visitor = [&] -> Sweep::Visit {
      return std::bind_front(&BorderPooler<T>::template visit<G>, std::make_shared<BorderPooler<T>>(*this));
    };
    sweep.read<T>();
  });
}

}  // namespace regionops
