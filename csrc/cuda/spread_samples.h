// The gradient of pool_samples.h. Every channel has its own winner, so the sums of a tile lie in shared memory.
// A block works out the taps of a few cells once, and each thread then adds its channel of them.
#pragma once

#include "cuda/channels_last.h"
#include "cuda/map_tiles.h"

namespace regionops::cuda {

template <class S, class Cells>
struct SampleRegions {
  using T = Acc<S>;
  static constexpr int kLevels = 1, kLeastBlocks = 5, kThreads = kTileChannels;
  static constexpr int kAhead = 8;  // Cells whose gradients are loaded together.
  static constexpr uint8_t kOutside = 0xFF;

  struct alignas(4) Pixels {
    uint8_t of_tile[4];
  };

  struct Shared {
    T sums[kTileHeight<T> * kTileWidth][kThreads];
    Pack<T> weights[kThreads][4 / Pack<T>::kSize];
    Pixels pixels[kThreads];
    int64_t offsets[kThreads];  // Of the cells' gradients.
    Counter most_samples;
  };

  Cells cells;
  Image grads;  // Channels-last, as is `argmax`.
  Buffer argmax;
  Divisor pixels;
  int height, width, parts;

  DEVICE auto cell(int64_t number) const {
    const auto [n, pixel] = pixels.divide(number);
    return cells.cell(n, int(pixel));
  }

  DEVICE Footprint footprint(int64_t number) const {
    const auto own = cell(number);
    return {own.image * parts + own.part, own.reach(height, width)};
  }

  template <class ForEachList>
  DEVICE void gather(const Tile& tile, bool has_channel, int thread, Shared& shared, TileSums<T>& sums,
                     ForEachList&& for_each_list) const {
    for (auto& pixel : shared.sums) pixel[thread] = 0;
    if (thread == 0) shared.most_samples = 1;
    for_each_list([&](const RegionIndex::List& list) {
      // A page is one sample for each thread: `run` of them from each of a batch of cells.
      const int64_t samples = most_samples(list, thread, shared);
      const int run = int(lesser<int64_t>(samples, kThreads)), batch = kThreads / run;
      const int slot = thread / run, along = thread % run;
      for (int first = 0; first < list.count; first += batch) {
        const int count = lesser(batch, list.count - first);
        for (int64_t page = 0; page < samples; page += run) {
          if (slot < count) {
            if (along == 0) shared.offsets[slot] = list[first + slot] * grads.channels;
            tabulate(list[first + slot], page + along, tile.footprint.reach, thread, shared);
          }
          __syncthreads();
          if (has_channel) add_page(tile.channel + thread, count, page, run, thread, shared);
          __syncthreads();
        }
      }
    });
#pragma unroll
    for (int i = 0; i < kTileHeight<T> * kTileWidth; ++i) sums[i / kTileWidth][i % kTileWidth] = shared.sums[i][thread];
  }

 private:
  DEVICE int64_t most_samples(const RegionIndex::List& list, int thread, Shared& shared) const {
    if (cells.samples_each() > 0) return cells.samples_each();
    Counter most = 0;
    for (int i = thread; i < list.count; i += kThreads) most = greater(most, Counter(cell(list[i]).samples()));
    if (most > 0) atomicMax(&shared.most_samples, most);
    __syncthreads();
    return int64_t(shared.most_samples);
  }

  DEVICE void tabulate(int64_t number, int64_t sample, Reach tile, int thread, Shared& shared) const {
    const auto own = cell(number);
    const bool exists = sample < own.samples();
    const BilinearTap<T> tap = bilinear_tap<T>(own.at(exists ? sample : 0), height, width);
    const auto pixel = [&](int y, int x) {
      const unsigned row = y - int(tile.rows.begin), column = x - int(tile.columns.begin);
      return exists && tap.inside && row < kTileHeight<T> && column < kTileWidth ? uint8_t(row * kTileWidth + column) : kOutside;
    };
    shared.pixels[thread] = {pixel(tap.top, tap.left), pixel(tap.top, tap.right), pixel(tap.bottom, tap.left),
                             pixel(tap.bottom, tap.right)};
    const T share = argmax.present() ? T(1) : T(own.weight());
    const T weights[] = {tap.top_left * share, tap.top_right * share, tap.bottom_left * share, tap.bottom_right * share};
    Channels<4, true>{}.write(shared.weights[thread][0].values, weights);
  }

  DEVICE void add_page(int64_t channel, int count, int64_t page, int run, int thread, Shared& shared) const {
    DEVICE_KEEP_LOOP
    for (int first = 0; first < count; first += kAhead) {
      const auto offset = [&](int i) { return shared.offsets[lesser(first + i, count - 1)] + channel; };
      S grad[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) grad[i] = grads.as<const S>()[offset(i)];
      if (argmax.present()) {
        int64_t winner[kAhead];
        with_integers(argmax, [&](const auto* stored) {
#pragma unroll
          for (int i = 0; i < kAhead; ++i) winner[i] = argmax_value(stored[offset(i)]) - page;
        });
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          if (first + i < count && uint64_t(winner[i]) < uint64_t(run))
            add_sample((first + i) * run + int(winner[i]), static_cast<T>(grad[i]), thread, shared);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          if (first + i >= count) break;
          DEVICE_KEEP_LOOP
          for (int sample = 0; sample < run; ++sample)
            add_sample((first + i) * run + sample, static_cast<T>(grad[i]), thread, shared);
        }
      }
    }
  }

  DEVICE static void add_sample(int entry, T grad, int thread, Shared& shared) {
    const Pixels pixels = shared.pixels[entry];
    Channels<4, true>{}.read(shared.weights[entry][0].values, [&](int corner, T weight) {
      if (pixels.of_tile[corner] == kOutside) return;
      T& sum = shared.sums[pixels.of_tile[corner]][thread];
      sum = std::fma(weight, grad, sum);
    });
  }
};

// `cells.samples_each()` is 0 if cells differ in that.
template <class S, class Cells>
void spread_samples(const Cells& cells, const Image& map, const Image& pooled, const Image& argmax, int parts) {
  const ChannelsLast grads(pooled), winners(argmax);
  const SampleRegions<S, Cells> regions{cells, *grads, *winners, Divisor(pooled.pixels()), int(map.height), int(map.width), parts};
  gather_regions<S>(regions, pooled.batch * pooled.pixels(), {&map, 1}, parts);
}

}  // namespace regionops::cuda
