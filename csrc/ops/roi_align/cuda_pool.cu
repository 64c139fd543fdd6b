// The mean over upright boxes, going forward. A block takes one patch and a run of channels, sums down the
// columns into shared memory, and from there along the rows.
#include <algorithm>
#include <limits>

#include "cuda/channels.h"
#include "cuda/warps.h"
#include "ops/roi_align/cuda_patches.h"

namespace regionops::cuda {
namespace {

constexpr int kMostTaps = 32;  // Of a list in shared memory.

struct Job {
  Boxes<kMaxLevels> boxes;
  Image maps[kMaxLevels], pooled;
  Patches patches;
  Divisor patch_count;
  int block_channels, lane_bits = 0;

  explicit Job(const RoiPooling& job) : boxes(job), pooled(job.pooled), patches(job.pooled), patch_count(patches.count()) {
    std::copy(job.maps.begin(), job.maps.end(), maps);
    block_channels = TUNE(8, 128);
    while (block_channels > 16 && blocks() < TUNE(9, 4) * kBusyBlocks) block_channels /= 2;
  }

  int64_t blocks() const { return patches.count() * ceil_div(pooled.channels, block_channels); }
};

// What a block works on.
template <class G>
struct Task {
  Patches::Patch patch;
  Range channels;
  PlacedRoi<G> box;

  // Channels are outermost, so that overlapping boxes find them in the cache.
  DEVICE Task(const Job& job, int64_t block) {
    const auto [channel_block, number] = job.patch_count.divide(block);
    patch = job.patches[number];
    channels = block_of(job.pooled.channels, job.block_channels, channel_block);
  }

  DEVICE void place(const Job& job) { box = job.boxes.upright_box<G>(patch.k); }

  template <class Emit>
  DEVICE void for_each_tap(const Job& job, int line, Emit&& emit) const {
    for_each_line_tap(box.roi, patch, job.boxes.maps[box.level], line, emit);
  }

  template <class S, class T, int Width>
  DEVICE void write(const Image& pooled, int64_t channel, int row, int column, const T (&sums)[Width]) const {
    const int64_t pixel = (patch.rows.begin + row) * pooled.width + patch.columns.begin + column;
    channels_of<Width>(pooled, channel, channels.end).write(pooled.as<S>() + pooled.offset(patch.k, channel, pixel), sums);
  }
};

#ifndef PT
#define PT 256
#define PB 4
#define PC 32768
#endif

template <class S, class G, bool Packed>
struct PoolPatches {
  using T = Acc<S>;
  static constexpr int kThreads = PT, kLeastBlocks = sizeof(G) == 4 ? PB : 2;
  static constexpr int kWidth = Packed ? Pack<S>::kSize : 32 / sizeof(T), kAhead = Packed ? 4 : 2;
  static constexpr int kCapacity = PC / (kWidth * sizeof(T));
  static_assert(kCapacity >= kSide * kMostTaps);

  // The sums of a row of bins have a slot for each column that it reads. Where those have wide gaps, a slot is a
  // tap of a bin instead.
  struct Shared {
    SharedRuns<T, kWidth, kCapacity> slots;
    T weights[2 * kSide][kMostTaps + 1];
    int pixels[2 * kSide][kMostTaps + 1];
    int counts[2 * kSide];
    int64_t level, image;
    int left, width, longest;  // `left` is -1 if slots are taps.
    bool finite;
  };

  Job job;

  DEVICE void operator()(int64_t block, int thread, Shared& shared) const {
    Task<G> task(job, block);
    if (thread < kWarp) tabulate(task, thread, shared);
    __syncthreads();
    if (shared.width > kCapacity) return;

    // A line is a row of bins in a set of `1 << bits` runs of channels.
    const Image& map = job.maps[shared.level];
    const int width = shared.width, left = shared.left, longest = shared.longest;
    const int rows = int(task.patch.rows.size()), columns = int(task.patch.columns.size()), channels = int(task.channels.size());
    int bits = job.lane_bits;
    while (width << bits > kCapacity) --bits;
    const int lines = (channels + (kWidth << bits) - 1) / (kWidth << bits) * rows;
    const int turn = kCapacity / (greater(width, 1) << bits);
    const SmallDivisor by_rows(rows), by_width(width), by_columns(columns), by_longest(longest);
    const S* image = map.as<const S>() + map.offset(shared.image, task.channels.begin, 0);

    for (int first = 0; first < lines; first += turn) {
      const auto for_each_item = [&](int length, const SmallDivisor& by_length, auto&& visit) {
        const int count = lesser(turn, lines - first) * length << bits;
        DEVICE_KEEP_LOOP
        for (int i = thread; i < count; i += kThreads) {
          const auto [line, along] = by_length.divide(i >> bits);
          const auto [set, row] = by_rows.divide(first + line);
          const int lane = i & ((1 << bits) - 1), channel = ((set << bits) + lane) * kWidth;
          if (channel < channels) visit((line * width << bits) + lane, channel, row, along);
        }
      };
      if (first > 0) __syncthreads();
      for_each_item(width, by_width, [&](int start, int channel, int row, int slot) {
        int x = left + slot;
        if (left < 0) {
          const auto [column, tap] = by_longest.divide(slot);
          if (tap >= shared.counts[kSide + column]) return;
          x = shared.pixels[kSide + column][tap];
        }
        T sums[kWidth] = {};
        sum_down(map, image + map.offset(0, channel, x), channels_of<kWidth, Packed>(map, channel, channels), row, shared, sums);
        shared.slots.store(start + (slot << bits), sums);
      });
      __syncthreads();
      for_each_item(columns, by_columns, [&](int start, int channel, int row, int column) {
        T sums[kWidth];
        fill(sums, shared.finite ? T(0) : std::numeric_limits<T>::quiet_NaN());
        const int count = shared.counts[kSide + column];
        DEVICE_KEEP_LOOP
        for (int tap = 0; tap < count; ++tap) {
          const int slot = left < 0 ? column * longest + tap : shared.pixels[kSide + column][tap] - left;
          shared.slots.add(sums, shared.weights[kSide + column][tap], start + (slot << bits));
        }
        task.template write<S>(job.pooled, task.channels.begin + channel, row, column, sums);
      });
    }
  }

 private:
  // By one whole warp.
  DEVICE void tabulate(Task<G>& task, int line, Shared& shared) const {
    task.place(job);
    int count = 0;
    task.for_each_tap(job, line, [&](int pixel, G weight) {
      if (count < kMostTaps) shared.pixels[line][count] = pixel, shared.weights[line][count] = T(weight);
      ++count;
    });
    shared.counts[line] = count;
    const bool too_long = __ballot_sync(~0U, count > kMostTaps) != 0, reads = line >= kSide && count > 0 && !too_long;
    const int longest = warp_max(reads ? count : 0), right = warp_max(reads ? shared.pixels[line][count - 1] + 1 : 0);
    const int left = right - warp_max(reads ? right - shared.pixels[line][0] : 0);
    const int taps = longest * int(task.patch.columns.size());
    if (line > 0) return;
    shared.level = task.box.level, shared.image = task.box.image, shared.finite = task.box.roi.finite;
    shared.left = right - left <= taps ? left : -1;
    shared.width = too_long ? INT32_MAX : lesser(right - left, taps);
    shared.longest = longest;
  }

  DEVICE static void sum_down(const Image& map, const S* column, Channels<kWidth, Packed> channels, int row,
                              const Shared& shared, T (&sums)[kWidth]) {
    const int count = shared.counts[row];
    const int64_t pitch = map.width * map.pixel_stride();
    DEVICE_KEEP_LOOP
    for (int first = 0; first < count; first += kAhead) {
      S values[kAhead][kWidth];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i < count) channels.load(values[i], column + shared.pixels[row][first + i] * pitch);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i < count) add_scaled(sums, shared.weights[row][first + i], values[i]);
      }
    }
  }
};

// The patches that have a longer list. A thread works it out again where it is used.
template <class S, class G>
struct PoolLongLists {
  using T = Acc<S>;
  static constexpr int kThreads = 256, kWidth = 4;

  struct Shared {
    bool wanted;
  };

  Job job;

  DEVICE void operator()(int64_t block, int thread, Shared& shared) const {
    Task<G> task(job, block);
    if (thread < kWarp) {
      task.place(job);
      int count = 0;
      task.for_each_tap(job, thread, [&](int /*pixel*/, G /*weight*/) { ++count; });
      const bool wanted = __ballot_sync(~0U, count > kMostTaps) != 0;
      if (thread == 0) shared.wanted = wanted;
    }
    __syncthreads();
    if (!shared.wanted) return;

    task.place(job);
    const Image& map = job.maps[task.box.level];
    const int across = int(task.patch.columns.size()), bins = int(task.patch.rows.size()) * across;
    const int groups = int(ceil_div(task.channels.size(), kWidth));
    for (int i = thread; i < bins * groups; i += kThreads) {
      const int bin = i / groups, row = bin / across, column = bin % across;
      const int64_t channel = task.channels.begin + i % groups * kWidth;
      const auto channels = channels_of<kWidth>(map, channel, task.channels.end);
      const S* source = map.as<const S>() + map.offset(task.box.image, channel, 0);
      T sums[kWidth] = {};
      task.for_each_tap(job, row, [&](int y, G down) {
        task.for_each_tap(job, kSide + column, [&](int x, G along) {
          channels.add(sums, T(down) * T(along), source + (y * int(map.width) + x) * map.pixel_stride());
        });
      });
      task.template write<S>(job.pooled, channel, row, column, sums);
    }
  }
};

}  // namespace

void pool_separably(const RoiPooling& pooling) {
  dispatch_storage_and_geometry(pooling.pooled.dtype, pooling.rois.dtype, [&]<class S, class G>() {
    Job job(pooling);
    const auto packs = [](const Image& map) { return can_pack(map, Pack<S>::kSize); };
    dispatch_packing<G>(std::ranges::all_of(pooling.maps, packs), [&]<bool Packed>() {
      using Kernel = PoolPatches<S, G, Packed>;
      job.lane_bits = lane_bits(job.maps[0], lesser<int64_t>(job.block_channels, job.pooled.channels), Kernel::kWidth);
      for_each_block(job.blocks(), Kernel{job});
    });
    const int ratio = pooling.sampling.sampling_ratio;
    if (ratio <= 0 || 2 * ratio > kMostTaps) for_each_block(job.blocks(), PoolLongLists<S, G>{job});
  });
}

}  // namespace regionops::cuda
