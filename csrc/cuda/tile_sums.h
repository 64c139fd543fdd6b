// The two ways in which the threads of a block hold the sums of a tile.
#pragma once

#include "cuda/channels.h"
#include "cuda/map_tiles.h"

namespace regionops::cuda {

inline constexpr int kTileThreads = RegionIndex::kThreads;

// For many channels: a thread holds every pixel of one.
template <class S>
struct DeepSums {
  using T = Acc<S>;
  static constexpr bool kDeep = true;
  static constexpr int kHeight = 32 / sizeof(T), kWidth = 8, kChannels = kTileThreads;

  struct Shared {
    T turned[kChannels][kWarp + 1];
  };

  T values[kHeight][kWidth] = {};

  // Calls `visit(y, x, channel, sum)`.
  template <class Visit>
  DEVICE void for_each(int thread, Visit&& visit) const {
#pragma unroll
    for (int i = 0; i < kHeight * kWidth; ++i)
      visit(i / kWidth, i % kWidth, thread, values[i / kWidth][i % kWidth]);
  }

  DEVICE void write(const DeviceImage& image, const Tile& tile, int thread, Shared& shared) const {
    const int height = int(tile.footprint.reach.rows.size()),
              width = int(tile.footprint.reach.columns.size());
    S* corner = image.as<S>() + tile.target;
    if (image.channels_last) {
      if (thread >= tile.channels) return;
#pragma unroll
      for (int y = 0; y < kHeight; ++y, corner = advanced(corner, image.row_stride)) {
        if (y < height) Channels<kWidth>{image.pixel_stride, width}.write(corner + thread, values[y]);
      }
      return;
    }
    // Each warp turns its sums, so that its lanes write neighbours.
    const int lane = thread % kWarp, first = thread - lane, count = lesser(kWarp, tile.channels - first);
    if (count <= 0) return;
#pragma unroll
    for (int top = 0; top < kHeight; top += kWarp / kWidth) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kWarp; ++i) shared.turned[thread][i] = values[top + i / kWidth][i % kWidth];
      __syncwarp();
      const int y = top + lane / kWidth, x = lane % kWidth;
      if (y >= height || x >= width) continue;
      S* target = corner + image.offset(0, first, y, x);
#pragma unroll 8
      for (int c = 0; c < count; ++c, target = advanced(target, image.channel_stride))
        *target = static_cast<S>(shared.turned[first + c][lane]);
    }
  }
};

// For few: a thread holds some channels of kRows pixels below one another.
template <class S>
struct ShallowSums {
  using T = Acc<S>;
  static constexpr bool kDeep = false;
  static constexpr int kHeight = 16, kWidth = 16, kChannels = 4, kRows = kHeight * kWidth / kTileThreads;

  struct Shared {};

  T values[kRows][kChannels] = {};

  DEVICE static int row(int thread, int i) { return thread / kWidth * kRows + i; }
  DEVICE static int column(int thread) { return thread % kWidth; }

  template <class Visit>
  DEVICE void for_each(int thread, Visit&& visit) const {
#pragma unroll
    for (int i = 0; i < kRows * kChannels; ++i)
      visit(row(thread, i / kChannels), column(thread), i % kChannels, values[i / kChannels][i % kChannels]);
  }

  DEVICE void write(const DeviceImage& image, const Tile& tile, int thread, Shared& /*shared*/) const {
    const auto [rows, columns] = tile.footprint.reach;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (row(thread, i) >= rows.size() || column(thread) >= columns.size()) return;
      channels_of<kChannels>(image, tile.channels)
          .write_either(image.as<S>() + tile.target + image.offset(0, 0, row(thread, i), column(thread)),
                        values[i]);
    }
  }
};

}  // namespace regionops::cuda
