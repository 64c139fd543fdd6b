// Pools bilinear samples that do not separate into two axes: borders, rotated boxes and maxima.
//
// An output pixel is a cell. A Cell type has `finite`, `samples()`, `at(sample)`, `weight()` for a mean, and
// `reach(height, width)`.
#pragma once

#include <limits>

#include "core/reduction.h"
#include "cuda/map_tiles.h"

namespace regionops::cuda {

template <class S>
inline constexpr int kSampleChannels = sizeof(S) == 8 ? 4 : 8;

// Pools the cell at `place` from the channels of `map` that start at `source`.
template <class S, class Cell>
DEVICE void pool_cell(const Cell& cell, const Image& map, const S* source, const Pooled& pooled,
                      Place place) {
  using T = Acc<S>;
  constexpr int kWidth = kSampleChannels<S>;
  const Reduction how = pooled.reduction;
  const int height = int(map.height), width = int(map.width);
  const auto channels = [&](const Image& image) {
    return channels_of<kWidth>(image, place.channel, pooled.values.channels);
  };
  const auto here = [&](const Image& image) {
    return image + image.offset(place.n, place.channel, place.pixel);
  };
  T result[kWidth];
  int winner[kWidth];
  fill(result, how == Reduction::max ? -std::numeric_limits<T>::infinity() : T(0));
  fill(winner, -1);
  if (how == Reduction::select) channels(pooled.argmax).read_indices(here(pooled.argmax), winner);

  // Where all the samples miss the map, one stands for them. That bounds the cost of a huge box.
  int64_t samples = cell.finite ? cell.samples() : 0;
  if (samples > kWarp && cell.reach(height, width).empty()) samples = 1;
  DEVICE_KEEP_LOOP
  for (int64_t sample = 0; sample < samples; ++sample) {
    const BilinearTap<T> tap = bilinear_tap<T>(cell.at(sample), height, width);
    T value[kWidth] = {};
    const auto add = [&](int64_t y, int x, T weight) {
      channels(map).add(value, weight, source + (y * width + x) * map.pixel_stride());
    };
    if (tap.inside) {
      add(tap.top, tap.left, tap.top_left);
      add(tap.top, tap.right, tap.top_right);
      add(tap.bottom, tap.left, tap.bottom_left);
      add(tap.bottom, tap.right, tap.bottom_right);
    }
    const bool leads = sample == 0 && pooled.first_sample_leads;
#pragma unroll
    for (int r = 0; r < kWidth; ++r) {
      if (how == Reduction::mean) {
        result[r] += value[r];
      } else if (how == Reduction::select ? winner[r] == sample : leads || value[r] > result[r]) {
        result[r] = value[r];
        winner[r] = int(sample);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < kWidth; ++r) {
    result[r] = how == Reduction::mean ? result[r] * T(cell.weight()) : winner[r] < 0 ? T(0) : result[r];
    if (!cell.finite) result[r] = std::numeric_limits<T>::quiet_NaN();
  }
  channels(pooled.values).write(here(pooled.values).template as<S>(), result);
  if (how == Reduction::max && pooled.argmax.present())
    channels(pooled.argmax).write_indices(here(pooled.argmax), winner);
}

// The gradient. Every channel has its own winner, so a thread owns one channel of a tile, in shared memory,
// and adds cell after cell to it. Regions are single cells: `cells.cell(i)` and `cells.footprint(i)` describe
// pixel i of the pooled tensor. A map is one of `parts` groups of channels of an image.
template <class S, class Cells>
struct SpreadSamples {
  using T = Acc<S>;
  using Cell = decltype(std::declval<Cells>().cell(0));
  static constexpr int kThreads = 64, kTileHeight = 32 / sizeof(T), kTileWidth = 16;
  static constexpr int kAhead = 4;  // Cells whose gradients are loaded together.

  struct Shared {
    RegionIndex::List<kThreads> list;
    alignas(Cell) unsigned char cells[kThreads * sizeof(Cell)];
    T sums[kTileHeight * kTileWidth][kThreads + 1];  // Padded, as it is read along both axes.
  };

  Cells cells;
  RegionIndex index;
  MapTiles tiles;
  Image map, grads, argmax;  // The last two are channels-last.
  int parts;

  DEVICE void operator()(int64_t block, int thread, Shared& shared) const {
    const auto [tile, first_channel] = tiles[block];
    const Reach reach = tile.reach;
    const int64_t channel = first_channel + thread;
    Cell* listed = reinterpret_cast<Cell*>(shared.cells);
    for (auto& pixel : shared.sums) pixel[thread] = 0;
    index.for_each_list(tile, thread, shared.list, [&](int count) {
      if (thread < count) listed[thread] = cells.cell(shared.list.values[thread]);
      __syncthreads();
      for (int first = 0; first < count && channel < grads.channels; first += kAhead) {
        T grad[kAhead];
        int winner[kAhead][1];
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          const int64_t at = shared.list.values[lesser(first + i, count - 1)] * grads.channels + channel;
          grad[i] = static_cast<T>(grads.as<const S>()[at]);
          winner[i][0] = 0;
          if (argmax.present()) Channels<1>{1, 1}.read_indices(argmax + at, winner[i]);
        }
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          if (first + i < count) spread(listed[first + i], grad[i], winner[i][0], reach, thread, shared);
        }
      }
    });
    __syncthreads();
    write(tile, first_channel, thread, shared);
  }

 private:
  DEVICE void spread(const Cell& cell, T grad, int winner, Reach tile, int thread, Shared& shared) const {
    Range samples{0, cell.samples()};
    if (argmax.present()) {
      samples = samples.holds(winner) ? Range{winner, winner + int64_t{1}} : Range{};
    } else {
      grad *= T(cell.weight());
    }
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      const BilinearTap<T> tap = bilinear_tap<T>(cell.at(sample), int(map.height), int(map.width));
      const auto add = [&](int y, int x, T weight) {
        const unsigned row = y - int(tile.rows.begin), column = x - int(tile.columns.begin);
        if (row >= kTileHeight || column >= kTileWidth) return;
        T& sum = shared.sums[row * kTileWidth + column][thread];
        sum = std::fma(weight, grad, sum);
      };
      if (!tap.inside) continue;
      add(tap.top, tap.left, tap.top_left);
      add(tap.top, tap.right, tap.top_right);
      add(tap.bottom, tap.left, tap.bottom_left);
      add(tap.bottom, tap.right, tap.bottom_right);
    }
  }

  DEVICE void write(const Footprint& tile, int64_t first_channel, int thread, const Shared& shared) const {
    constexpr int kPixels = kTileHeight * kTileWidth;
    S* target =
        map.as<S>() + map.offset(tile.map / parts, tile.map % parts * grads.channels + first_channel, 0);
    for (int i = thread; i < kPixels * kThreads; i += kThreads) {
      const int pixel = map.channels_last ? i / kThreads : i % kPixels,
                c = map.channels_last ? thread : i / kPixels;
      const int64_t y = tile.reach.rows.begin + pixel / kTileWidth,
                    x = tile.reach.columns.begin + pixel % kTileWidth;
      if (y < map.height && x < map.width && first_channel + c < grads.channels) {
        target[map.offset(0, c, y * map.width + x)] = static_cast<S>(shared.sums[pixel][c]);
      }
    }
  }
};

template <class S, class Cells>
void spread_samples(const Cells& cells, const Image& map, const Image& pooled, const Image& argmax,
                    int parts) {
  using Kernel = SpreadSamples<S, Cells>;
  const ChannelsLast grads(pooled), winners(argmax);
  const IndexedRegions index(cells, pooled.batch * pooled.pixels(), map.batch * parts, map.height);
  const MapTiles tiles(map.batch * parts, pooled.channels, map, Kernel::kThreads, Kernel::kTileHeight,
                       Kernel::kTileWidth);
  for_each_block(tiles.count(), Kernel{cells, *index, tiles, map, *grads, *winners, parts});
}

}  // namespace regionops::cuda
