// Gradients without atomics. A block owns a tile of a map and some of its channels, finds the regions that
// touch it, adds them in their sorted order and writes the tile once, zeros included.
#pragma once

#include "cuda/channels.h"
#include "geometry/linear.h"

namespace regionops::cuda {

struct Footprint {
  int64_t map;  // Which image of which level, or part of one.
  Reach reach;
};

// Regions in order of map, then of top row, then of number.
struct RegionIndex {
  struct Extent {
    int top, bottom, left, right;
  };

  Pairs sorted;
  const Extent* extents;
  const int* tallest;
  int64_t count, rows;  // No map has more rows.

  template <int Threads>
  using List = SharedList<int64_t, Threads>;

  // Calls `visit(count)` in all threads, each time `list` holds more of the regions that touch `tile`.
  template <int Threads, class Visit>
  DEVICE void for_each_list(const Footprint& tile, int thread, List<Threads>& list, Visit&& visit) const {
    const auto first_from = [&](int64_t row) {
      return partition_point({0, count},
                             [&](int64_t i) { return int64_t(sorted.keys[i]) < tile.map * rows + row; });
    };
    const int64_t begin = first_from(greater<int64_t>(0, tile.reach.rows.begin - *tallest));
    const int64_t end = first_from(tile.reach.rows.end);
    for (int64_t first = begin; first < end; first += Threads) {
      const int64_t region = first + thread < end ? int64_t(sorted.values[first + thread]) : -1;
      const Extent extent = region >= 0 ? extents[region] : Extent{};
      visit(list.fill(thread, tile.reach.meets({{extent.top, extent.bottom}, {extent.left, extent.right}}),
                      region));
    }
  }
};

template <class Regions>
struct LocateRegions {
  Regions regions;
  Pairs pairs;
  RegionIndex::Extent* extents;
  int* tallest;
  int64_t maps, rows;

  DEVICE void operator()(int64_t region) const {
    const auto [map, reach] = regions.footprint(region);
    pairs.keys[region] = reach.empty() ? maps * rows : map * rows + reach.rows.begin;
    pairs.values[region] = region;
    extents[region] = {int(reach.rows.begin), int(reach.rows.end), int(reach.columns.begin),
                       int(reach.columns.end)};
    if (!reach.empty()) atomicMax(tallest, int(reach.rows.size()));
  }
};

// `regions.footprint(i)` says what region i can touch.
class IndexedRegions {
 public:
  template <class Regions>
  IndexedRegions(const Regions& regions, int64_t count, int64_t maps, int64_t rows)
      : pairs_(count), extents_(count), tallest_(1) {
    fill_bytes(tallest_.get(), 0, sizeof(int));
    for_each_index(count,
                   LocateRegions<Regions>{regions, pairs_.get(), extents_.get(), tallest_.get(), maps, rows});
    pairs_ = pairs_.sorted(maps * rows);
    index_ = {pairs_.get(), extents_.get(), tallest_.get(), count, rows};
  }

  const RegionIndex& operator*() const { return index_; }

 private:
  PairBuffer pairs_;
  Workspace<RegionIndex::Extent> extents_;
  Workspace<int> tallest_;
  RegionIndex index_{};
};

// Numbers the tiles of some maps of one size, with blocks of channels innermost.
class MapTiles {
 public:
  struct Tile {
    Footprint footprint;
    int64_t channel;
  };

  MapTiles() = default;
  MapTiles(int64_t maps, int64_t channels, const Image& size, int tile_channels, int tile_height,
           int tile_width)
      : blocks_(ceil_div(channels, tile_channels)),
        across_(ceil_div(size.width, tile_width)),
        down_(ceil_div(size.height, tile_height)),
        count_(maps * down_.value() * across_.value() * ceil_div(channels, tile_channels)),
        height_(size.height),
        width_(size.width),
        tile_channels_(tile_channels),
        tile_height_(tile_height),
        tile_width_(tile_width) {}

  HOST_DEVICE int64_t count() const { return count_; }

  DEVICE Tile operator[](int64_t number) const {
    const auto [tile, block] = blocks_.divide(number);
    const auto [strip, column] = across_.divide(tile);
    const auto [map, row] = down_.divide(strip);
    return {{map, {block_of(height_, tile_height_, row), block_of(width_, tile_width_, column)}},
            block * tile_channels_};
  }

 private:
  Divisor blocks_, across_, down_;
  int64_t count_ = 0, height_ = 0, width_ = 0;
  int tile_channels_ = 0, tile_height_ = 0, tile_width_ = 0;
};

}  // namespace regionops::cuda
