// The mean over upright boxes. The samples of a bin merge into one short list of weights per axis, which a
// block works out once in shared memory for all its channels.
#include <limits>

#include "ops/roi_align/cuda_boxes.h"

namespace regionops::cuda {
namespace {

constexpr int kSide = 16;  // Of a patch of bins, and of a tile of pixels.

// Boxes cut into patches of at most kSide x kSide bins, so that their weights fit in shared memory.
class Patches {
 public:
  struct Patch {
    int64_t k;
    Range rows, columns;
  };

  explicit Patches(const Image& pooled)
      : across_(ceil_div(pooled.width, kSide)),
        down_(ceil_div(pooled.height, kSide)),
        count_(pooled.pixels() > 0 ? pooled.batch * down_.value() * across_.value() : 0),
        height_(pooled.height),
        width_(pooled.width) {}

  int64_t count() const { return count_; }

  DEVICE Patch operator[](int64_t number) const {
    const auto [strip, column] = across_.divide(number);
    const auto [k, row] = down_.divide(strip);
    return {k, block_of(height_, kSide, row), block_of(width_, kSide, column)};
  }

 private:
  Divisor across_, down_;
  int64_t count_, height_, width_;
};

// Line `line` of a patch is bin row `line`, or from kSide on a bin column. Calls `emit(pixel, weight)`.
template <class G, class Emit>
DEVICE void for_each_line_tap(const Roi<G>& roi, const Patches::Patch& patch, const Image& map, int line,
                              Emit&& emit) {
  const bool down = line < kSide;
  const Range bins = down ? patch.rows : patch.columns;
  const int64_t bin = bins.begin + line % kSide;
  const BinAxis<G> axis = down ? roi.y : roi.x;
  if (bin < bins.end) for_each_bin_tap(axis, int(bin), int(down ? map.height : map.width), emit);
}

constexpr int kBlockChannels = 128;
constexpr int kMostTaps = 33;  // Of a list in shared memory.

// A block pools one patch over a run of channels. Patches with a longer list work theirs out again where it
// is used, in a launch of their own, as that takes twice the registers.
template <class S, class G, bool LongLists>
struct PoolPatches {
  using T = Acc<S>;
  static constexpr int kThreads = 256, kWidth = sizeof(S) == 2 && !LongLists ? 8 : 4;

  struct Shared {
    T weights[2 * kSide][kMostTaps];
    int pixels[2 * kSide][kMostTaps];
    int counts[2 * kSide];
  };

  RoiJob job;
  Patches patches;
  Divisor channel_blocks;

  DEVICE void operator()(int64_t block, int thread, Shared& shared) const {
    const auto [number, channel_block] = channel_blocks.divide(block);
    const Patches::Patch patch = patches[number];
    const PlacedRoi<G> box = job.upright_box<G>(patch.k);
    const Image &map = job.maps[box.level], &pooled = job.pooled;
    if (thread < 2 * kSide) {
      int count = 0;
      for_each_line_tap(box.roi, patch, map, thread, [&](int pixel, G weight) {
        if (count < kMostTaps)
          shared.pixels[thread][count] = pixel, shared.weights[thread][count] = T(weight);
        ++count;
      });
      shared.counts[thread] = count;
    }
    __syncthreads();
    if ((__ballot_sync(~0U, shared.counts[thread % kWarp] > kMostTaps) != 0) != LongLists) return;

    const Range run = block_of(pooled.channels, kBlockChannels, channel_block);
    const int across = int(patch.columns.size()), bins = int(patch.rows.size()) * across;
    const int groups = int(ceil_div(run.size(), kWidth));
    for (int i = thread; i < bins * groups; i += kThreads) {
      const int inner = map.channels_last ? groups : bins, major = i / inner, minor = i - major * inner;
      const int bin = map.channels_last ? major : minor, row = bin / across, column = bin - row * across;
      const int64_t channel = run.begin + (map.channels_last ? minor : major) * kWidth;
      const auto channels = channels_of<kWidth>(map, channel, run.end);
      const S* source = map.as<const S>() + map.offset(box.image, channel, 0);
      T sums[kWidth];
      fill(sums, box.roi.finite ? T(0) : std::numeric_limits<T>::quiet_NaN());
      const auto add = [&](int y, int x, T weight) {
        channels.add(sums, weight, source + (y * int(map.width) + x) * map.pixel_stride());
      };
      if constexpr (!LongLists) {
        const int rows = shared.counts[row], columns = shared.counts[kSide + column];
        DEVICE_KEEP_LOOP
        for (int a = 0; a < rows; ++a) {
          DEVICE_KEEP_LOOP
          for (int b = 0; b < columns; ++b) {
            add(shared.pixels[row][a], shared.pixels[kSide + column][b],
                shared.weights[row][a] * shared.weights[kSide + column][b]);
          }
        }
      } else {
        for_each_line_tap(box.roi, patch, map, row, [&](int y, G down) {
          for_each_line_tap(box.roi, patch, map, kSide + column,
                            [&](int x, G along) { add(y, x, T(down) * T(along)); });
        });
      }
      const int64_t pixel = (patch.rows.begin + row) * pooled.width + patch.columns.begin + column;
      channels_of<kWidth>(pooled, channel, run.end)
          .write(pooled.as<S>() + pooled.offset(patch.k, channel, pixel), sums);
    }
  }
};

template <class G>
struct PatchRegions {
  RoiJob job;
  Patches patches;

  DEVICE Footprint footprint(int64_t number) const {
    const Patches::Patch patch = patches[number];
    const PlacedRoi<G> box = job.upright_box<G>(patch.k);
    const Image& map = job.maps[box.level];
    return {box.level * map.batch + box.image,
            box.roi.reach(patch.rows, patch.columns, int(map.height), int(map.width))};
  }
};

// A thread owns one pixel of a tile, with its channels in registers. Patches come a warp's worth at a time:
// each lane of a warp tabulates one line of bins against the tile, and then every pixel gathers the bins that
// read it.
template <class S, class G>
struct GatherPatches {
  using T = Acc<S>;
  static constexpr int kThreads = kSide * kSide, kWidth = sizeof(G) == 4 ? 32 : 8, kSlots = kThreads / kWarp;
  static_assert(2 * kSide == kWarp);

  struct Shared {
    RegionIndex::List<kThreads> list;
    T weights[kSlots][2 * kSide][kSide + 1];  // Of a line of bins on each line of pixels.
    unsigned bins[kSlots][2 * kSide];         // For each line of pixels, the lines of bins that read it.
    int64_t first_grads[kSlots];
  };

  PatchRegions<G> regions;
  RegionIndex index;
  MapTiles tiles[kMaxLevels];

  DEVICE void operator()(int64_t block, int thread, Shared& shared) const {
    // Coarse levels have the longest lists, so they start first.
    int64_t level = regions.job.level_count - 1;
    for (; block >= tiles[level].count(); --level) block -= tiles[level].count();
    const Image &map = regions.job.maps[level], &pooled = regions.job.pooled;
    const MapTiles::Tile tile = tiles[level][block];
    const Reach reach = tile.footprint.reach;
    const int row = thread / kSide, column = thread % kSide;
    const auto grads = channels_of<kWidth>(pooled, tile.channel, pooled.channels);
    T sums[kWidth] = {};

    index.for_each_list({level * map.batch + tile.footprint.map, reach}, thread, shared.list, [&](int count) {
      for (int first = 0; first < count; first += kSlots) {
        const int slots = lesser(kSlots, count - first);
        if (thread / kWarp < slots)
          tabulate(shared.list.values[first + thread / kWarp], map, tile, thread, shared);
        __syncthreads();
        for (int slot = 0; slot < slots; ++slot) {
          const S* source = pooled.as<const S>() + shared.first_grads[slot];
          for (unsigned ps = shared.bins[slot][row]; ps != 0; ps &= ps - 1) {
            for (unsigned qs = shared.bins[slot][kSide + column]; qs != 0; qs &= qs - 1) {
              const int p = __ffs(int(ps)) - 1, q = __ffs(int(qs)) - 1;
              grads.add(sums, shared.weights[slot][p][row] * shared.weights[slot][kSide + q][column],
                        source + (p * pooled.width + q) * pooled.pixel_stride());
            }
          }
        }
        __syncthreads();
      }
    });

    const int64_t y = reach.rows.begin + row, x = reach.columns.begin + column;
    if (y >= map.height || x >= map.width) return;
    channels_of<kWidth>(map, tile.channel, map.channels)
        .write(map.as<S>() + map.offset(tile.footprint.map, tile.channel, y * map.width + x), sums);
  }

 private:
  // By one whole warp.
  DEVICE void tabulate(int64_t number, const Image& map, const MapTiles::Tile& tile, int thread,
                       Shared& shared) const {
    const int slot = thread / kWarp, line = thread % kWarp;
    const Patches::Patch patch = regions.patches[number];
    const Image& pooled = regions.job.pooled;
    const Range pixels = line < kSide ? tile.footprint.reach.rows : tile.footprint.reach.columns;
    unsigned read = 0;
    for_each_line_tap(regions.job.template upright_box<G>(patch.k).roi, patch, map, line,
                      [&](int pixel, G weight) {
                        if (!pixels.holds(pixel)) return;
                        shared.weights[slot][line][pixel - pixels.begin] = T(weight);
                        read |= 1U << (pixel - pixels.begin);
                      });
    for (int pixel = 0; pixel < kSide; ++pixel) {
      const unsigned readers = __ballot_sync(~0U, (read >> pixel & 1) != 0);
      if (line % kSide == pixel) shared.bins[slot][line] = line < kSide ? readers & 0xFFFF : readers >> kSide;
    }
    if (line == 0) {
      shared.first_grads[slot] =
          pooled.offset(patch.k, tile.channel, patch.rows.begin * pooled.width + patch.columns.begin);
    }
  }
};

}  // namespace

void pool_separably(const RoiPooling& job) {
  dispatch_storage_and_geometry(job.pooled.dtype, job.rois.dtype, [&]<class S, class G>() {
    const Patches patches(job.pooled);
    const int64_t channel_blocks = ceil_div(job.pooled.channels, kBlockChannels);
    const int64_t blocks = patches.count() * channel_blocks, ratio = job.sampling.sampling_ratio;
    for_each_block(blocks, PoolPatches<S, G, false>{RoiJob(job), patches, Divisor(channel_blocks)});
    if (ratio > 0 && 2 * ratio <= kMostTaps) return;
    for_each_block(blocks, PoolPatches<S, G, true>{RoiJob(job), patches, Divisor(channel_blocks)});
  });
}

void spread_separably(const RoiPooling& job) {
  dispatch_storage_and_geometry(job.pooled.dtype, job.rois.dtype, [&]<class S, class G>() {
    using Kernel = GatherPatches<S, G>;
    const PatchRegions<G> regions{RoiJob(job), Patches(job.pooled)};
    int64_t rows = 0, blocks = 0;
    for (const Image& map : job.maps) rows = greater(rows, map.height);
    const IndexedRegions index(regions, regions.patches.count(), std::ssize(job.maps) * job.maps[0].batch,
                               rows);
    Kernel kernel{regions, *index, {}};
    for (size_t level = 0; level < job.maps.size(); ++level) {
      const Image& map = job.maps[level];
      kernel.tiles[level] = MapTiles(map.batch, map.channels, map, Kernel::kWidth, kSide, kSide);
      blocks += kernel.tiles[level].count();
    }
    for_each_block(blocks, kernel);
  });
}

}  // namespace regionops::cuda
