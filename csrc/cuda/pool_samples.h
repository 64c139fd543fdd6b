// Pools bilinear samples that do not separate into two axes: borders, rotated boxes and maxima.
//
// An output pixel is a cell, and `cells.cell(n, pixel)` describes it. A Cell has `finite`, `samples()`,
// `at(sample)`, `weight()` for a mean, `reach(height, width)`, and the `image` and `part` that it reads. A part
// is a run of the map's channels, as long as the pooled tensor's.
#pragma once

#include <limits>

#include "core/reduction.h"
#include "cuda/channels.h"
#include "cuda/channels_last.h"
#include "geometry/linear.h"

namespace regionops::cuda {

// A thread pools kRuns runs of channels of one cell. Those of its neighbours lie between them.
template <class S, class Cells, bool Packed>
struct PoolSamples {
  using T = Acc<S>;
  static constexpr int kWidth = Packed ? Pack<S>::kSize : 4, kRuns = (Packed ? 16 : 8) / kWidth;

  Cells cells;
  Image map;
  Pooled pooled;
  int lane_bits;
  Divisor pixels, batch;

  DEVICE void operator()(int64_t i) const {
    // Channels are outermost, so that overlapping cells find them in the cache.
    const auto [image, pixel] = pixels.divide(i >> lane_bits);
    const auto [set, n] = batch.divide(image);
    const int64_t first = ((set * kRuns << lane_bits) + (i & ((1 << lane_bits) - 1))) * kWidth;
    const int run_step = kWidth << lane_bits, left = int(lesser<int64_t>(kRuns * run_step, pooled.values.channels - first));
    if (left <= 0) return;
    const auto cell = cells.cell(n, int(pixel));
    const auto place = [&, n = n, pixel = pixel](const Image& of, int run) { return of + of.offset(n, first + run * run_step, pixel); };
    const Reduction how = pooled.reduction;

    T result[kRuns][kWidth];
    int winner[kRuns][kWidth];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      fill(result[run], how == Reduction::max ? -std::numeric_limits<T>::infinity() : T(0));
      fill(winner[run], -1);
      if (how == Reduction::select)
        channels_of<kWidth>(pooled.argmax, run * run_step, left).read_indices(place(pooled.argmax, run), winner[run]);
    }

    // Where all the samples miss the map, one stands for them. That bounds the cost of a huge box.
    const int height = int(map.height), width = int(map.width);
    int64_t samples = cell.finite ? cell.samples() : 0;
    if (samples > kWarp && cell.reach(height, width).empty()) samples = 1;
    const S* source = map.as<const S>() + map.offset(cell.image, cell.part * pooled.values.channels + first, 0);
    DEVICE_KEEP_LOOP
    for (int64_t sample = 0; sample < samples; ++sample) {
      T values[kRuns][kWidth] = {};
      interpolate(bilinear_tap<T>(cell.at(sample), height, width), source, run_step, left, values);
      const auto for_each_channel = [&](auto&& update) {
#pragma unroll
        for (int c = 0; c < kRuns * kWidth; ++c)
          update(values[c / kWidth][c % kWidth], result[c / kWidth][c % kWidth], winner[c / kWidth][c % kWidth]);
      };
      if (how == Reduction::mean) {
        for_each_channel([&](T value, T& sum, int& /*winner*/) { sum += value; });
      } else if (how == Reduction::select) {
        for_each_channel([&](T value, T& chosen, int& named) { chosen = named == sample ? value : chosen; });
      } else {
        const bool leads = sample == 0 && pooled.first_sample_leads;
        for_each_channel([&](T value, T& best, int& leader) {
          if (leads || value > best) best = value, leader = int(sample);
        });
      }
    }

    const T weight = T(cell.weight());
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int r = 0; r < kWidth; ++r) {
        T& value = result[run][r];
        value = how == Reduction::mean ? value * weight : winner[run][r] < 0 ? T(0) : value;
        if (!cell.finite) value = std::numeric_limits<T>::quiet_NaN();
      }
      channels_of<kWidth>(pooled.values, run * run_step, left).write(place(pooled.values, run).template as<S>(), result[run]);
      if (how == Reduction::max && pooled.argmax.present())
        channels_of<kWidth>(pooled.argmax, run * run_step, left).write_indices(place(pooled.argmax, run), winner[run]);
    }
  }

 private:
  DEVICE void interpolate(const BilinearTap<T>& tap, const S* source, int run_step, int left, T (&values)[kRuns][kWidth]) const {
    if (!tap.inside) return;
    const auto add = [&](int y, int x, T weight) {
      const S* pixel = source + (y * int(map.width) + x) * map.pixel_stride();
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int channel = run * run_step < left ? run * run_step : 0;  // A run that does not exist repeats the first.
        channels_of<kWidth, Packed>(map, channel, left).add(values[run], weight, pixel + (Packed ? channel : channel * map.channel_stride()));
      }
    };
    add(tap.top, tap.left, tap.top_left);
    add(tap.top, tap.right, tap.top_right);
    add(tap.bottom, tap.left, tap.bottom_left);
    add(tap.bottom, tap.right, tap.bottom_right);
  }
};

// A cell has about `samples` samples.
template <class S, class G, class Cells>
void pool_samples(const Cells& cells, const Image& map, const Pooled& pooled, int64_t samples) {
  const Image& values = pooled.values;
  constexpr int kPackedWidth = Pack<S>::kSize;
  // A sample from planes costs about what turning two pixels does.
  const bool packs = sizeof(G) < 8 && values.channels % kPackedWidth == 0;
  std::optional<ChannelsLast> turned;
  const Image& source = packs && double(values.numel()) * double(samples) * TUNE(6, 2) > double(map.numel()) ? *turned.emplace(map) : map;
  dispatch_packing<G>(packs && can_pack(source, kPackedWidth), [&]<bool Packed>() {
    using Kernel = PoolSamples<S, Cells, Packed>;
    const int bits = lesser(TUNE(7, 9), lane_bits(source, ceil_div(values.channels, Kernel::kRuns), Kernel::kWidth));
    const int64_t sets = ceil_div(values.channels, Kernel::kRuns * Kernel::kWidth << bits);
    for_each_index(sets * values.batch * values.pixels() << bits,
                   Kernel{cells, source, pooled, bits, Divisor(values.pixels()), Divisor(values.batch)});
  });
}

}  // namespace regionops::cuda
