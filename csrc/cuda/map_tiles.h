// Gradients without atomics. A block owns a tile of a map, and each of its threads one channel. It adds the
// regions that touch the tile in a fixed order, and writes the tile once, zeros included.
#pragma once

#include <span>

#include "cuda/channels.h"
#include "cuda/region_index.h"

namespace regionops::cuda {

inline constexpr int kTileChannels = RegionIndex::kThreads, kTileWidth = 8;

template <class T>
inline constexpr int kTileHeight = 256 / sizeof(T) / kTileWidth;

template <class T>
using TileSums = T[kTileHeight<T>][kTileWidth];

struct Tile {
  int level;
  Footprint footprint;
  int64_t channel;  // Of the first thread.
  int64_t target;   // The offset of its first pixel in the level's tensor.
  int share, shares;
  int64_t partial;  // The number of this share among all that need adding up.
};

// Numbers the tiles of up to `Levels` tensors. An image is `parts` maps, each with a run of its channels. Where
// tiles are few and regions many, several blocks share a tile's regions.
template <int Levels>
class MapTiles {
 public:
  MapTiles(std::span<const Image> levels, int parts, int tile_height, int64_t regions)
      : parts_(parts), channels_(levels[0].channels / parts), channel_blocks_(ceil_div(channels_, kTileChannels)),
        maps_(levels[0].batch * parts), level_count_(int(levels.size())), tile_height_(tile_height) {
    constexpr int64_t kLeastRegions = 8;  // On a map, for each share.
    const int64_t most_shares = clamped<int64_t>(regions / greater<int64_t>(1, kLeastRegions * maps()), 1, 64);
    for (int i = 0; i < level_count_; ++i) {
      const Image& image = levels[i];
      const int64_t across = ceil_div(image.width, kTileWidth), down = ceil_div(image.height, tile_height);
      const int64_t tiles = maps_ * down * across * channel_blocks_.value();
      const int64_t shares = clamped<int64_t>(TUNE(5, 2) * kBusyBlocks / greater<int64_t>(tiles, 1), 1, most_shares);
      levels_[i] = {image, Divisor(across), Divisor(down), Divisor(shares), tiles * shares};
      rows_ = greater(rows_, image.height);
      blocks_ += tiles * shares;
      if (shares > 1) partials_ += tiles * shares;
    }
  }

  int64_t maps() const { return maps_ * level_count_; }
  int64_t rows() const { return rows_; }
  int64_t blocks() const { return blocks_; }
  int64_t partials() const { return partials_; }
  DEVICE int64_t channels() const { return channels_; }
  DEVICE const DeviceImage& image(int level) const { return levels_[level].image; }

  // With `only_shared`, blocks that have a tile to themselves are not counted.
  DEVICE Tile tile(int64_t block, bool only_shared) const {
    // Coarse levels have the longest lists, so they start first.
    int number = Levels == 1 ? 0 : level_count_ - 1;
    int64_t partials = 0;
    for (; number > 0; --number) {
      const Level& level = levels_[number];
      if (only_shared && level.shares.value() == 1) continue;
      if (block < level.blocks) break;
      block -= level.blocks;
      if (level.shares.value() > 1) partials += level.blocks;
    }
    const Level& level = levels_[number];
    const auto [piece, share] = level.shares.divide(block);
    const auto [square, channel_block] = channel_blocks_.divide(piece);
    const auto [strip, column] = level.across.divide(square);
    const auto [map, row] = level.down.divide(strip);
    const auto [n, part] = parts_.divide(map);
    const Reach reach{block_of(level.image.height, tile_height_, row), block_of(level.image.width, kTileWidth, column)};
    const int64_t channel = channel_block * kTileChannels;
    return {number, {number * maps_ + map, reach}, channel, level.image.offset(n, part * channels_ + channel, reach.rows.begin, reach.columns.begin),
            int(share), int(level.shares.value()), partials + block};
  }

 private:
  struct Level {
    DeviceImage image;
    Divisor across, down, shares;
    int64_t blocks;
  };

  Level levels_[Levels];
  Divisor parts_;
  int64_t channels_;
  Divisor channel_blocks_;
  int64_t maps_, rows_ = 0, blocks_ = 0, partials_ = 0;
  int level_count_, tile_height_;
};

// Where channels are planes, each warp turns its sums in shared memory, so that its lanes write neighbours.
template <class S>
class TileWriter {
 public:
  using T = Acc<S>;
  static constexpr int kHeight = kTileHeight<T>;

  DEVICE void write(const DeviceImage& image, const Tile& tile, int channels, int thread, const TileSums<T>& sums) {
    const auto [rows, columns] = tile.footprint.reach;
    const int height = int(rows.size()), width = int(columns.size());
    S* corner = image.as<S>() + tile.target;
    if (image.channels_last) {
      if (thread >= channels) return;
#pragma unroll
      for (int y = 0; y < kHeight; ++y, corner = advanced(corner, image.row_stride)) {
        if (y < height) Channels<kTileWidth>{image.pixel_stride, width}.write(corner + thread, sums[y]);
      }
      return;
    }
    const int lane = thread % kWarp, first = thread - lane, count = lesser(kWarp, channels - first);
    if (count <= 0) return;
#pragma unroll
    for (int top = 0; top < kHeight; top += kWarp / kTileWidth) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kWarp; ++i) turned_[thread][i] = sums[top + i / kTileWidth][i % kTileWidth];
      __syncwarp();
      const int y = top + lane / kTileWidth, x = lane % kTileWidth;
      if (y >= height || x >= width) continue;
      S* target = corner + image.offset(0, first, y, x);
#pragma unroll 8
      for (int c = 0; c < count; ++c, target = advanced(target, image.channel_stride)) *target = static_cast<S>(turned_[first + c][lane]);
    }
  }

 private:
  T turned_[kTileChannels][kWarp + 1];
};

// `Regions` has a `Shared` type, `footprint(i)`, and `gather(tile, thread, shared, sums, for_each_list)`.
template <class S, class Regions>
struct GatherTiles {
  using T = Acc<S>;
  static constexpr int kThreads = kTileChannels, kLeastBlocks = Regions::kLeastBlocks;

  struct Shared {
    RegionIndex::Shared index;
    union {
      typename Regions::Shared regions;
      TileWriter<S> writer;
    };
  };

  Regions regions;
  RegionIndex index;
  MapTiles<Regions::kLevels> tiles;
  T* partials;  // [shares, pixels, channels]

  DEVICE void operator()(int64_t block, int thread, Shared& shared) const {
    const Tile tile = tiles.tile(block, false);
    const int channels = int(lesser<int64_t>(kThreads, tiles.channels() - tile.channel));
    TileSums<T> sums = {};
    regions.gather(tile, thread < channels, thread, shared.regions, sums, [&](auto&& visit) {
      index.for_each_list(tile.footprint, tile.share, tile.shares, thread, shared.index, visit);
    });
    if (tile.shares == 1) {
      __syncthreads();
      return shared.writer.write(tiles.image(tile.level), tile, channels, thread, sums);
    }
    T* target = partials + tile.partial * kTileHeight<T> * kTileWidth * kThreads + thread;
if (thread >= channels) return;
#pragma unroll
    for (int i = 0; i < kTileHeight<T> * kTileWidth; ++i) target[i * kThreads] = sums[i / kTileWidth][i % kTileWidth];
  }
};

// A thread adds up one row of one channel. Each share of a tile brings a block for that.
template <class S, int Levels>
struct AddShares {
  using T = Acc<S>;
  static constexpr int kThreads = 256, kPixels = kTileHeight<T> * kTileWidth;
  struct Shared {};

  MapTiles<Levels> tiles;
  const T* partials;

  DEVICE void operator()(int64_t block, int thread, Shared& /*shared*/) const {
    const Tile tile = tiles.tile(block, true);
    const DeviceImage& image = tiles.image(tile.level);
    const auto [rows, columns] = tile.footprint.reach;
    for (int i = tile.share * kThreads + thread; i < rows.size() * kTileChannels; i += tile.shares * kThreads) {
      const int y = i / kTileChannels, channel = i % kTileChannels;
      if (tile.channel + channel >= tiles.channels()) continue;
      const T* row = partials + ((tile.partial - tile.share) * kPixels + y * kTileWidth) * kTileChannels + channel;
      T sums[kTileWidth] = {};
#pragma unroll 4
      for (int share = 0; share < tile.shares; ++share) {
#pragma unroll
        for (int x = 0; x < kTileWidth; ++x) sums[x] += row[(share * kPixels + x) * kTileChannels];
      }
      Channels<kTileWidth>{image.pixel_stride, int(columns.size())}.write_either(image.as<S>() + tile.target + image.offset(0, channel, y, 0), sums);
    }
  }
};

// Overwrites `levels` with the sum of `count` regions.
template <class S, class Regions>
void gather_regions(const Regions& regions, int64_t count, std::span<const Image> levels, int parts) {
  using T = Acc<S>;
  const MapTiles<Regions::kLevels> tiles(levels, parts, kTileHeight<T>, count);
  const IndexedRegions index(regions, count, tiles.maps(), tiles.rows());
  std::optional<Workspace<T>> memory;
  T* partials = tiles.partials() > 0 ? memory.emplace(tiles.partials() * kTileHeight<T> * kTileWidth * kTileChannels).get() : nullptr;
  for_each_block(tiles.blocks(), GatherTiles<S, Regions>{regions, *index, tiles, partials});
  for_each_block(tiles.partials(), AddShares<S, Regions::kLevels>{tiles, partials});
}

}  // namespace regionops::cuda
