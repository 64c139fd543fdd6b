// A plane is one long row, so its width wastes no lanes. Along the width a lane ignores the taps that put it
// on another row. Down the height the padding is real.
#include "ops/max_pool/cpu_sliding.h"

#include <limits>
#include <numeric>

#include "cpu/lanes.h"
#include "cpu/parallel.h"
#include "cpu/repeat.h"
#include "cpu/scratch.h"
#include "ops/max_pool/cpu_padded.h"
#include "ops/max_pool/cpu_passes.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

// Smaller planes are better put in the lanes, and larger ones cut into tiles.
bool has_modest_planes(const MaxPooling& job) {
  const int64_t fewest = 40 * (kBackend == Backend::avx2 ? lesser<int64_t>(job.x.kernel, 5) : job.x.kernel);
  return job.input.pixels() >= fewest && job.input.pixels() <= 16384;
}

// `from` is read `x.padding` numbers past either end.
template <bool Labelled, class S, class T>
void slide_along(const PoolAxis x, const Label<T>* columns, int64_t pixels, const S* from, T* values,
                 T* labels) {
  const Vec<T> lowest(-std::numeric_limits<T>::infinity());
  cover<T, 4>(pixels, [&]<class Group>(Group group) INLINE_LAMBDA {
    if constexpr (std::is_same_v<Group, Whole<T, Group::kCount>>) {
      Values<Group> starts, best, winner;
      const auto value = [&](int64_t tap, int u) INLINE_LAMBDA {
        const auto on_row = lanes_within<T>(native_labels(starts[u]) + Label<T>(tap), x.inputs);
        return choose(on_row, group.get(from - x.padding + tap, u), lowest);
      };
      each(group, [&](auto u) INLINE_LAMBDA {
        starts[u] = group.get(columns, u);
        best[u] = value(0, u);
        const auto start = native_labels(starts[u]);
        if constexpr (Labelled) winner[u] = std::bit_cast<Vec<T>>(start < 0 ? -start : 0);
        fetch_ahead<2048>(from, group.at(u));
      });
      for (int64_t tap = 1; tap < x.kernel; ++tap) {
        each(group, [&](auto u) INLINE_LAMBDA {
          if constexpr (Labelled) {
            offer(value(tap, u), Vec<T>(label<T>(tap)), best[u], winner[u]);
          } else {
            best[u] = larger(value(tap, u), best[u]);
          }
        });
      }
      each(group, [&](auto u) INLINE_LAMBDA {
        group.put(values, u, best[u]);
        if constexpr (Labelled) group.put(labels, u, winner[u]);
      });
    }
  });
}

template <class S, class T = Acc<S>>
void pool_planes(const MaxPooling& job, const PaddedRuns<S>& input, Range planes) {
  const PoolAxis &y = job.y, &x = job.x;
  const int64_t pixels = job.input.pixels(), gap = y.padding * x.inputs;
  const int64_t lead = round_up(gap, kLanes<T>), size = round_up(lead + pixels + gap, kLanes<T>);
  Scratch<T> memory;
  T *values = memory.get(3 * size) + lead, *labels = values + size;
  auto* columns = reinterpret_cast<Label<T>*>(labels + size);  // Where each window starts.
  std::iota(columns, columns + x.inputs, Label<T>(-x.padding));
  repeat(std::span(columns, pixels), x.inputs);
  // Where a whole window is -inf, its first tap keeps the lead. So padding names the first real one.
  for (int64_t row = 0, at = 0; row < y.padding; ++row) {
    for (int64_t column = 0; column < x.inputs; ++column, ++at) {
      values[at - gap] = values[pixels + at] = -std::numeric_limits<T>::infinity();
      labels[at - gap] = labels[pixels + at] =
          label<T>((y.padding - row) * x.kernel + greater<int64_t>(0, x.padding - column));
    }
  }
  const bool labelled = job.indices.present();
  const Candidates between{tile_of(values - gap, x.inputs),
                           labelled ? tile_of(labels - gap, x.inputs) : Matrix{}};
  const PoolAxis padded{y.inputs + 2 * y.padding, y.kernel, 1, 0, 1, y.outputs};
  const Pass down{padded, {0, y.outputs}, 0, true, x.kernel, nullptr};

  for (int64_t plane = planes.begin; plane < planes.end; ++plane) {
    const S* from = input.at(plane * pixels);
    (labelled ? slide_along<true, S, T> : slide_along<false, S, T>)(x, columns, pixels, from, values, labels);
    const auto rows_of = [&](const Image& image) { return Matrix{image + plane * image.pixels(), x.inputs}; };
    MaxPasses<T>::across_rows(down, x.inputs, between,
                              {rows_of(job.pooled), labelled ? rows_of(job.indices) : Matrix{}});
  }
}

}  // namespace

bool pool_by_sliding(const MaxPooling& job) {
  const auto slides = [](const PoolAxis& axis) {
    return axis.stride == 1 && axis.dilation == 1 && axis.padding < axis.inputs;
  };
  if (job.input.depth() > 1 || !slides(job.y) || !slides(job.x) || job.x.outputs != job.x.inputs)
    return false;
  if (!has_modest_planes(job)) return false;
  if (job.indices.present() && job.indices.dtype != DType::uint8) return false;
  dispatch_floating(job.input.dtype, [&]<class S> {
    const PaddedRuns<S> input(job.input, job.input.pixels(), job.x.padding);
    parallel_blocks(job.input.planes(), 2 * job.input.numel(),
                    [&](Range planes) { pool_planes(job, input, planes); });
  });
  return true;
}

}  // namespace regionops::inline CPU_CAPABILITY
