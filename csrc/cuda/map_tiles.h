// Cuts maps into tiles, one for each block.
#pragma once

#include <span>

#include "cuda/device_image.h"
#include "cuda/divisor.h"
#include "cuda/region_index.h"

namespace regionops::cuda {

struct TileShape {
  int height, width, channels;
};

struct Tile {
  int level, channels;
  Footprint footprint;
  int64_t channel;  // The first.
  int64_t target;   // The offset of its first pixel in the level's tensor.
  int share, shares;
  int64_t partial;  // The number of this share among all that need adding up.
};

// Numbers the tiles of up to `Levels` tensors. An image is `parts` maps, each with as many of its channels as
// `pooled` has. Where tiles are few and regions many, several blocks share a tile's regions.
template <int Levels>
class MapTiles {
 public:
  MapTiles(std::span<const Image> levels, int parts, TileShape shape, int64_t regions, const Image& pooled)
      : shape_(shape),
        parts_(parts),
        channel_blocks_(ceil_div(pooled.channels, shape.channels)),
        channels_(pooled.channels),
        maps_(levels[0].batch * parts),
        level_count_(int(levels.size())) {
    // The shares of a level take no more room than the pooled tensor, or a few MiB.
    const int64_t room = greater<int64_t>(pooled.numel(), 1 << 20);
    const int64_t most_shares = clamped<int64_t>(regions / greater<int64_t>(1, maps()), 1, 64);
    for (int i = 0; i < level_count_; ++i) {
      const Image& image = levels[i];
      const int64_t across = ceil_div(image.width, shape.width), down = ceil_div(image.height, shape.height);
      const int64_t tiles = maps_ * down * across * ceil_div(channels_, shape.channels);
      const int64_t wanted = lesser(3 * kBusyBlocks, room / greater(1, partial_size()));
      const int64_t shares = clamped<int64_t>(wanted / greater<int64_t>(tiles, 1), 1, most_shares);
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
  DEVICE const DeviceImage& image(int level) const { return levels_[level].image; }

  // A share's sums are [height, width, depth].
  HOST_DEVICE int depth() const { return int(lesser<int64_t>(channels_, shape_.channels)); }
  HOST_DEVICE int partial_size() const { return shape_.height * shape_.width * depth(); }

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
    const Reach reach{block_of(level.image.height, shape_.height, row),
                      block_of(level.image.width, shape_.width, column)};
    const Range channels = block_of(channels_, shape_.channels, channel_block);
    return {number,
            int(channels.size()),
            {number * maps_ + map, reach},
            channels.begin,
            level.image.offset(n, part * channels_ + channels.begin, reach.rows.begin, reach.columns.begin),
            int(share),
            int(level.shares.value()),
            partials + block};
  }

 private:
  struct Level {
    DeviceImage image;
    Divisor across, down, shares;
    int64_t blocks;
  };

  Level levels_[Levels];
  TileShape shape_;
  Divisor parts_, channel_blocks_;
  int64_t channels_, maps_, rows_ = 0, blocks_ = 0, partials_ = 0;
  int level_count_;
};

}  // namespace regionops::cuda
