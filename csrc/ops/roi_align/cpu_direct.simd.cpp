// The mean over upright boxes, one number at a time. With few channels and few samples a box reads so little
// that planning it for the vector passes would cost more than pooling it.
#include <limits>

#include "cpu/lanes.h"
#include "cpu/parallel.h"
#include "ops/roi_align/cpu_boxes.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int kMostRatio = 4;

// The taps of the bins along one axis, with indices as offsets in the map.
template <class T>
class BinTaps {
 public:
  struct Bin {
    int count;
    std::array<int64_t, 2 * kMostRatio + 1> offsets;
    std::array<T, 2 * kMostRatio + 1> weights;
  };

  explicit BinTaps(int bins) : bins_(bins) {}

  // Keeps the taps on the pixels `kept`, counted from the first of those. Returns whether there are any.
  template <class G>
  INLINE bool fill(const BinAxis<G>& axis, int size, Range kept, int64_t stride) {
    bool any = false;
    for (int p = 0; Bin& bin : bins_) {
      int count = 0;
      for_each_bin_tap(axis, p++, size, [&](int pixel, G weight) INLINE_LAMBDA {
        bin.offsets[count] = (pixel - kept.begin) * stride;
        bin.weights[count] = T(weight);
        count += kept.holds(pixel) ? 1 : 0;
      });
      bin.count = count;
      any |= count > 0;
    }
    return any;
  }

  const std::vector<Bin>& bins() const { return bins_; }

 private:
  std::vector<Bin> bins_;
};

// Calls `body(offset in the pooled tensor, first channel, count, taps down, taps across)` on each bin of each
// run of `count` channels.
template <class T, class Body>
INLINE void for_each_output(const Image& pooled, int64_t k, const BinTaps<T>& y, const BinTaps<T>& x,
                            Body&& body) {
  for_each_run<4>(pooled.channels, [&](int64_t channel, auto count) INLINE_LAMBDA {
    int64_t at = pooled.offset(k, channel, 0);
    for (const auto& down : y.bins()) {
      for (const auto& across : x.bins()) body(at, channel, count, down, across), at += pooled.pixel_stride();
    }
  });
}

// Down each column and then across, which gives the same bits as the vector passes.
template <int Count, class S, class Bin, class T = Acc<S>>
INLINE std::array<T, Count> sum_bin(const S* source, int64_t channel_stride, const Bin& down,
                                    const Bin& across) {
  std::array<T, Count> sums{};
  for (int j = 0; j < across.count; ++j) {
    std::array<T, Count> column{};
    for (int i = 0; i < down.count; ++i) {
      const S* pixel = source + down.offsets[i] + across.offsets[j];
      unrolled<Count>([&](auto c) INLINE_LAMBDA {
        column[c] = multiply_add(down.weights[i], static_cast<T>(pixel[c * channel_stride]), column[c]);
      });
    }
    unrolled<Count>([&](auto c)
                        INLINE_LAMBDA { sums[c] = multiply_add(across.weights[j], column[c], sums[c]); });
  }
  return sums;
}

template <size_t Count, class T, class Bin>
INLINE void spread_bin(const std::array<T, Count>& grads, T* target, int64_t channel_stride, const Bin& down,
                       const Bin& across) {
  for (int i = 0; i < down.count; ++i) {
    for (int j = 0; j < across.count; ++j) {
      T* pixel = target + down.offsets[i] + across.offsets[j];
      const T weight = down.weights[i] * across.weights[j];
      unrolled<Count>([&](auto c) INLINE_LAMBDA {
        pixel[c * channel_stride] = multiply_add(weight, grads[c], pixel[c * channel_stride]);
      });
    }
  }
}

// The most samples along an axis of any bin, or something over kMostRatio.
int64_t largest_ratio(const RoiPooling& job) {
  if (job.sampling.sampling_ratio > 0) return job.sampling.sampling_ratio;
  return dispatch_real(job.rois.dtype, [&]<class G> {
    int most = 1;
    for (int64_t k = 0; k < job.pooled.batch && most <= kMostRatio; ++k) {
      const Roi<G> roi = PlacedRoi<G>(job, k).roi;
      most = greater(most, greater(roi.y.visited(), roi.x.visited()));
    }
    return most;
  });
}

int64_t work_of(const RoiPooling& job) {
  const int64_t ratio = job.sampling.sampling_ratio > 0 ? job.sampling.sampling_ratio : 2;
  return job.pooled.numel() * 4 * ratio * ratio + 128 * job.pooled.batch;
}

template <class S, class G, class T = Acc<S>>
void forward(const RoiPooling& job) {
  parallel_blocks(job.pooled.batch, work_of(job), [&](Range boxes) {
    BinTaps<T> y(job.sampling.bins_y), x(job.sampling.bins_x);
    for (int64_t k = boxes.begin; k < boxes.end; ++k) {
      const PlacedRoi<G> box(job, k);
      const Image& map = job.maps[box.level];
      y.fill(box.roi.y, box.height, {0, box.height}, map.width * map.pixel_stride());
      x.fill(box.roi.x, box.width, {0, box.width}, map.pixel_stride());
      const S* source = map.as<const S>() + map.offset(box.image, 0, 0);
      const int64_t stride = map.channel_stride();
      for_each_output(
          job.pooled, k, y, x,
          [&](int64_t at, int64_t channel, auto count, const auto&... taps) INLINE_LAMBDA {
            for (const T sum : sum_bin<decltype(count)::value>(source + channel * stride, stride, taps...)) {
              job.pooled.as<S>()[at] =
                  static_cast<S>(box.roi.finite ? sum : std::numeric_limits<T>::quiet_NaN());
              at += job.pooled.channel_stride();
            }
          });
    }
  });
}

struct ListedBox {
  int64_t k;
  Range rows;
};

// Overwrites some rows of one image with the gradients of `boxes`, added in their order.
template <class S, class G, class T = Acc<S>>
void backward_strip(const RoiPooling& job, const Image& map, int64_t image, Range rows,
                    std::span<const ListedBox> boxes, Scratch<T>& scratch) {
  const Patch patch{image, {0, map.channels}, {rows.begin * map.width, rows.end * map.width}};
  const int64_t planes = map.channels / map.depth(), length = patch.pixels.size() * map.depth();
  const Matrix target{matrix_of(map, patch), map.pixels()};
  const Matrix sums = std::is_same_v<S, T> ? target : tile_of(scratch.get(planes * length), length);
  if constexpr (std::is_same_v<S, T>) {
    // Few of the cache lines of a sparse gradient are added to.
    4 * work_of(job) < map.numel() ? zero_for_good(map, patch) : fill_patch(map, patch, 0);
  } else {
    std::fill_n(sums.as<T>(), planes * length, T(0));
  }
  BinTaps<T> y(job.sampling.bins_y), x(job.sampling.bins_x);
  for (const auto& [k, reach] : boxes) {
    if (!reach.meets(rows)) continue;
    const PlacedRoi<G> box(job, k);
    if (!y.fill(box.roi.y, box.height, rows, map.width * map.pixel_stride())) continue;
    x.fill(box.roi.x, box.width, {0, box.width}, map.pixel_stride());
    const int64_t stride = map.channels_last ? 1 : sums.pitch;
    for_each_output(
        job.pooled, k, y, x, [&](int64_t at, int64_t channel, auto count, const auto&... taps) INLINE_LAMBDA {
          std::array<T, decltype(count)::value> grads;
          for (T& grad : grads)
            grad = static_cast<T>(job.pooled.as<const S>()[at]), at += job.pooled.channel_stride();
          spread_bin(grads, sums.as<T>() + channel * stride, stride, taps...);
        });
  }
  if constexpr (!std::is_same_v<S, T>) copy_matrix<T>(sums, target, planes, length);
}

template <class S, class G>
void backward(const RoiPooling& job) {
  constexpr int64_t kStripNumbers = 1 << 18;
  const int64_t batch = job.maps[0].batch, maps = std::ssize(job.maps) * batch;
  std::vector<std::vector<ListedBox>> boxes(maps);
  for (int64_t k = 0; k < job.pooled.batch && job.pooled.pixels() > 0; ++k) {
    const PlacedRoi<G> box(job, k);
    const Reach reach = box.roi.reach({0, job.pooled.height}, {0, job.pooled.width}, box.height, box.width);
    boxes[box.level * batch + box.image].push_back({k, reach.rows});
  }
  if (maps == 0) return;
  // Every strip looks at every box of its map, so there are no more strips than the threads and the cache
  // call for.
  const Image& finest = job.maps[0];
  const int64_t threads = threads_for(work_of(job) + finest.numel() / 4);
  const int64_t affordable = finest.numel() / (256 * (job.pooled.batch * job.pooled.height + 1));
  const int64_t strips =
      greater(ceil_div(threads, maps), lesser(affordable, finest.numel() / batch / kStripNumbers));
  parallel_workers(maps * strips, threads, [&](TaskQueue& queue) {
    Scratch<Acc<S>> scratch;
    for (int64_t task = 0; queue.pop(task);) {
      const int64_t number = task / strips;
      const Image& map = job.maps[number / batch];
      const Range rows = block_of(map.height, ceil_div(map.height, strips), task % strips);
      if (!rows.empty()) backward_strip<S, G>(job, map, number % batch, rows, boxes[number], scratch);
    }
  });
}

}  // namespace

bool reads_little(const RoiPooling& job) {
  const auto little = [&](int64_t ratio) {
    const int64_t channels = job.pooled.channels;
    return ratio <= kMostRatio &&
           (channels * ratio <= 12 || channels * job.pooled.pixels() * ratio * ratio <= 256);
  };
  return little(1) && little(largest_ratio(job));
}

void pool_directly(const RoiPooling& job, Direction direction) {
  dispatch_storage_and_geometry(job.pooled.dtype, job.rois.dtype, [&]<class S, class G> {
    direction == Direction::forward ? forward<S, G>(job) : backward<S, G>(job);
  });
}

}  // namespace regionops::inline CPU_CAPABILITY
