// The lanes are consecutive outputs, and a window never leaves the registers. Two vectors of a row split into
// even and odd pixels, which are the last two taps. The tap before them is the odd pixels, one lane back.
#include "ops/max_pool/cpu_halving.h"

#include <limits>

#include "cpu/lookahead.h"
#include "cpu/parallel.h"
#include "ops/max_pool/cpu_padded.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int64_t kShortestRow = 20;
constexpr int64_t kInputLead = 4096;  // In numbers. Without fetching ahead, a large call takes twice as long.

// The rows under one row of windows. For one that is padding, a real neighbour stands in.
template <int Kernel, class S>
struct Rows {
  std::array<const S*, Kernel> pixels;
  std::array<int, Kernel> first_taps;
};

template <int Kernel, bool Labelled, class S, class T = Acc<S>>
INLINE void pool_row(const Rows<Kernel, S>& rows, const PoolAxis& x, S* values, uint8_t* taps) {
  // Without labels the order is free, so the rows merge before they are split.
  constexpr int kSplitRows = Labelled ? Kernel : 1;
  const Vec<T> lowest(-std::numeric_limits<T>::infinity());
  const int64_t skipped = Kernel - 2 - x.padding, length = x.inputs - skipped;
  const auto for_row = [&](auto i, auto&& read) INLINE_LAMBDA {
    Vec<T> merged = read(rows.pixels[i]);
    if constexpr (!Labelled)
      unrolled<Kernel - 1>([&](auto n) INLINE_LAMBDA { merged = larger(read(rows.pixels[n + 1]), merged); });
    return merged;
  };
  std::array<Vec<T>, kSplitRows> earlier;
  unrolled<kSplitRows>([&](auto i) INLINE_LAMBDA {
    earlier[i] =
        skipped > 0 ? for_row(i, [](const S* row) INLINE_LAMBDA { return Vec<T>(T(*row)); }) : lowest;
  });
  auto first_real = lane_numbers<T>() < Label<T>(x.padding) ? native_labels(Vec<T>(label<T>(1))) : 0;

  for (int64_t q = 0; q < x.outputs; q += kLanes<T>, first_real = decltype(first_real){}) {
    for (int64_t i = 0; i < 4 * kLanes<T>; i += 64 / sizeof(S))
      fetch_ahead<kInputLead>(rows.pixels.back(), x.inputs + 4 * q + i);
    const int64_t left = length - 2 * q;
    Vec<T> best, winner;
    unrolled<kSplitRows>([&](auto i) INLINE_LAMBDA {
      std::array<Vec<T>, 2> pair;
      unrolled<2>([&](auto u) INLINE_LAMBDA {
        pair[u] = for_row(
            i, [&](const S* row) INLINE_LAMBDA { return load<T>(row + skipped + 2 * q + u * kLanes<T>); });
        if (left < 2 * kLanes<T>)
          pair[u] = choose(lane_numbers<T>() < Label<T>(left - u * kLanes<T>), pair[u], lowest);
      });
      const Vec<T> odd = take_lanes<1, 2>(pair[0], pair[1]);
      const std::array columns{take_lanes<kLanes<T> - 1, 1>(earlier[i], odd),
                               take_lanes<0, 2>(pair[0], pair[1]), odd};
      earlier[i] = odd;
      unrolled<Kernel>([&](auto j) INLINE_LAMBDA {
        const Vec<T> value = columns[3 - Kernel + j], tap(label<T>(rows.first_taps[i] + j));
        if (i == 0 && j == 0) {
          best = value, winner = std::bit_cast<Vec<T>>(native_labels(tap) + first_real);
        } else if constexpr (Labelled) {
          offer(value, tap, best, winner);
        } else {
          best = larger(value, best);
        }
      });
    });
    if (const int64_t room = x.outputs - q; room < kLanes<T>) {
      store(values + q, best, room);
      if constexpr (Labelled) store(taps + q, winner, room);
    } else {
      store(values + q, best);
      if constexpr (Labelled) store(taps + q, winner);
    }
  }
}

// `outputs` are rows, numbered through the planes.
template <int Kernel, bool Labelled, class S>
void pool_rows(const MaxPooling job, const PaddedRuns<S>& input, Range outputs) {
  int64_t plane = outputs.begin / job.y.outputs, oy = outputs.begin % job.y.outputs;
  for (int64_t row = outputs.begin; row < outputs.end; ++row) {
    Rows<Kernel, S> rows;
    const int64_t top = 2 * oy - job.y.padding;
    unrolled<Kernel>([&](auto i) INLINE_LAMBDA {
      const int64_t y = clamped<int64_t>(top + i, 0, job.y.inputs - 1);
      rows.pixels[i] = input.at((plane * job.y.inputs + y) * job.x.inputs);
      rows.first_taps[i] = int(y - top) * Kernel;
    });
    pool_row<Kernel, Labelled>(rows, job.x, job.pooled.as<S>() + row * job.x.outputs,
                               Labelled ? job.indices.as<uint8_t>() + row * job.x.outputs : nullptr);
    if (++oy == job.y.outputs) oy = 0, ++plane;
  }
}

template <int Kernel>
bool pool(const MaxPooling& job) {
  const auto halves = [](const PoolAxis& axis) {
    return axis.kernel == Kernel && axis.stride == 2 && axis.dilation == 1 && axis.padding <= Kernel - 2;
  };
  if (!halves(job.y) || !halves(job.x)) return false;
  dispatch_floating(job.input.dtype, [&]<class S> {
    const PaddedRuns<S> input(job.input, job.x.inputs, 2 * kLanes<Acc<S>> + 1);
    const auto run = job.indices.present() ? pool_rows<Kernel, true, S> : pool_rows<Kernel, false, S>;
    parallel_blocks(job.pooled.planes() * job.y.outputs, job.input.numel() + job.pooled.numel(),
                    [&](Range rows) { run(job, input, rows); });
  });
  return true;
}

}  // namespace

bool pool_by_halving(const MaxPooling& job) {
  if (job.input.depth() > 1 || job.x.inputs < kShortestRow || job.x.inputs > kLongestPadded) return false;
  if (job.indices.present() && job.indices.dtype != DType::uint8) return false;
  return pool<2>(job) || pool<3>(job);
}

}  // namespace regionops::inline CPU_CAPABILITY
