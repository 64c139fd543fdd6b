// The mean over upright boxes, going backward. Each warp tabulates one patch against the tile, a line of bins in
// each lane, and then every thread adds its channel of those patches to sums in registers.
#include "cuda/channels_last.h"
#include "cuda/map_tiles.h"
#include "ops/roi_align/cuda_patches.h"

namespace regionops::cuda {
namespace {

#ifndef GB
#define GB 4
#define GR 2
#define GP 1
#endif

template <class S, class G>
struct PatchRegions {
  using T = Acc<S>;
  static constexpr int kLevels = kMaxLevels, kLeastBlocks = sizeof(G) == 4 ? GB : 2;
  static constexpr int kHeight = kTileHeight<T>, kSlots = kTileChannels / kWarp;
  static constexpr int kRows = GR, kColumns = 4;  // Bins whose gradients are loaded together.
  static_assert(2 * kSide == kWarp && kHeight <= kTileWidth);

  struct Slot {
    alignas(16) T weights[2 * kSide][kTileWidth];  // Of a line of bins on each line of pixels.
    int64_t offset;  // Of the first gradient.
    unsigned lines;  // Those that read the tile.
  };

  struct Shared {
    Slot slots[kSlots];
  };

  Boxes<kMaxLevels> boxes;
  Patches patches;
  DeviceImage grads;  // Channels-last.

  DEVICE Footprint footprint(int64_t number) const {
    const Patches::Patch patch = patches[number];
    const auto [level, image, roi] = boxes.upright_box<G>(patch.k);
    return {level * boxes.batch + image, roi.reach(patch.rows, patch.columns, boxes.maps[level].height, boxes.maps[level].width)};
  }

  template <class ForEachList>
  DEVICE void gather(const Tile& tile, bool has_channel, int thread, Shared& shared, TileSums<T>& sums,
                     ForEachList&& for_each_list) const {
    for_each_list([&](const RegionIndex::List& list) {
      for (int first = 0; first < list.count; first += kSlots) {
        const int count = lesser(kSlots, list.count - first), warp = thread / kWarp;
        if (first > 0) __syncthreads();
        if (warp < count) tabulate(list[first + warp], tile, thread % kWarp, shared.slots[warp]);
        __syncthreads();
        DEVICE_KEEP_LOOP
        for (int slot = 0; slot < count && has_channel; ++slot) add(shared.slots[slot], thread, sums);
      }
    });
  }

 private:
  DEVICE void tabulate(int64_t number, const Tile& tile, int line, Slot& slot) const {
    const Patches::Patch patch = patches[number];
    const Range pixels = line < kSide ? tile.footprint.reach.rows : tile.footprint.reach.columns;
    const int first = int(pixels.begin), count = int(pixels.size());
    bool reads = false;
    fill(slot.weights[line], T(0));
    for_each_line_tap(boxes.upright_box<G>(patch.k).roi, patch, boxes.maps[tile.level], line, [&](int pixel, G weight) {
      if (unsigned(pixel - first) >= unsigned(count)) return;
      slot.weights[line][pixel - first] = T(weight);
      reads = true;
    });
    const unsigned lines = __ballot_sync(~0U, reads);
    const int64_t offset = grads.offset(patch.k, tile.channel, patch.rows.begin, patch.columns.begin);
    if (line == 0) slot.lines = lines, slot.offset = offset;
#if GP
    constexpr int kLine = 128 / sizeof(S), kLines = kTileChannels / kLine;
    const unsigned columns = lines >> kSide;
    const int q = __ffs(int(columns)) - 1 + line / kLines, channel = line % kLines * kLine;
    if (columns == 0 || (columns >> q & 1) == 0 || tile.channel + channel >= grads.channels) return;
    for (unsigned rows = lines & 0xFFFF; rows != 0; rows &= rows - 1)
      prefetch(grads.as<const S>() + offset + grads.offset(0, 0, __ffs(int(rows)) - 1, q) + channel);
#endif
  }

  DEVICE void add(const Slot& slot, int thread, TileSums<T>& sums) const {
    const unsigned rows = slot.lines & 0xFFFF, columns = slot.lines >> kSide;
    if (rows == 0 || columns == 0) return;
    const int bottom = kWarp - __clz(int(rows)), left = __ffs(int(columns)) - 1, right = kWarp - __clz(int(columns));
    const S* first = grads.as<const S>() + slot.offset + thread;
    DEVICE_KEEP_LOOP
    for (int p = __ffs(int(rows)) - 1; p < bottom; p += kRows) {
      T along[kRows][kTileWidth] = {};
      DEVICE_KEEP_LOOP
      for (int q = left; q < right; q += kColumns) {
        const S* source = first + grads.offset(0, 0, p, q);
        T loaded[kRows][kColumns];
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          if (i > 0) source = advanced(source, p + i < bottom ? grads.row_stride : 0);
          Channels<kColumns>{grads.pixel_stride, right - q}.load(loaded[i], source);
        }
#pragma unroll
        for (int j = 0; j < kColumns; ++j) {
          if (j > 0 && q + j >= right) break;
          // Skipping zeros keeps a gradient that is not finite from the pixels that its bin does not read.
          Channels<kTileWidth, true>{}.read(slot.weights[kSide + q + j], [&](int x, T weight) {
#pragma unroll
            for (int i = 0; i < kRows; ++i) {
              if (weight != 0) along[i][x] = std::fma(weight, loaded[i][j], along[i][x]);
            }
          });
        }
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (p + i >= bottom) break;
        Channels<kHeight, true>{}.read(slot.weights[p + i], [&](int y, T weight) { add_unless_zero(sums[y], weight, along[i]); });
      }
    }
  }
};

}  // namespace

void spread_separably(const RoiPooling& job) {
  const ChannelsLast grads(job.pooled);
  dispatch_storage_and_geometry(job.pooled.dtype, job.rois.dtype, [&]<class S, class G>() {
    const PatchRegions<S, G> regions{Boxes<kMaxLevels>(job), Patches(job.pooled), *grads};
    gather_regions<S>(regions, regions.patches.count(), job.maps, 1);
  });
}

}  // namespace regionops::cuda
