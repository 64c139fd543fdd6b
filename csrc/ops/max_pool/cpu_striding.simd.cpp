// The lanes are consecutive outputs, and a window never leaves the registers. Stride vectors of a row are
// dealt into the last Stride taps. Any tap before them is the last one again, one lane back.
#include "ops/max_pool/cpu_striding.h"

#include <limits>

#include "cpu/lookahead.h"
#include "cpu/parallel.h"
#include "ops/max_pool/cpu_padded.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int64_t kFewestWindows = 10;
constexpr int64_t kInputLead = 4096;  // In numbers. Without fetching ahead, a large call takes twice as long.

// The rows under one row of windows. For one that is padding, a real neighbour stands in.
template <int Height, class S>
struct Rows {
  std::array<const S*, Height> pixels;
  std::array<int, Height> first_taps;
};

template <int Height, int Kernel, int Stride, bool Labelled, class S, class T = Acc<S>>
INLINE void pool_row(const Rows<Height, S>& rows, const PoolAxis& x, S* values, uint8_t* taps) {
  // Without labels the order is free, so the rows merge before they are split.
  constexpr int kSplitRows = Labelled ? Height : 1;
  constexpr int kNewEach = lesser(Height, Stride) * Stride;  // Pixels for each window.
  const Vec<T> lowest(-std::numeric_limits<T>::infinity());
  const int64_t skipped = Kernel - Stride - x.padding;
  const auto for_row = [&](auto i, auto&& read) INLINE_LAMBDA {
    Vec<T> merged = read(rows.pixels[i]);
    if constexpr (!Labelled)
      unrolled<Height - 1>([&](auto n) INLINE_LAMBDA { merged = larger(read(rows.pixels[n + 1]), merged); });
    return merged;
  };
  std::array<Vec<T>, kSplitRows> earlier;
  unrolled<kSplitRows>([&](auto i) INLINE_LAMBDA {
    earlier[i] =
        skipped > 0 ? for_row(i, [](const S* row) INLINE_LAMBDA { return Vec<T>(T(*row)); }) : lowest;
  });
  auto first_real = lane_numbers<T>() == 0 ? native_labels(Vec<T>(label<T>(x.padding))) : 0;

  for (int64_t q = 0; q < x.outputs; q += kLanes<T>, first_real = decltype(first_real){}) {
    for (int64_t i = 0; i < kNewEach * kLanes<T>; i += 64 / sizeof(S))
      fetch_ahead<kInputLead>(rows.pixels.back(), (Height > 1 ? x.inputs : 0) + kNewEach * q + i);
    const int64_t first = skipped + Stride * q;
    const bool overhangs = first < 0 || first + Stride * kLanes<T> > x.inputs;
    Vec<T> best, winner;
    unrolled<kSplitRows>([&](auto i) INLINE_LAMBDA {
      std::array<Vec<T>, Stride> run;
      unrolled<Stride>([&](auto u) INLINE_LAMBDA {
        const int64_t at = first + u * kLanes<T>;
        run[u] = for_row(i, [&](const S* row) INLINE_LAMBDA { return load<T>(row + at); });
        if (overhangs)
          run[u] = choose(lanes_within<T>(lane_numbers<T>() + Label<T>(at), x.inputs), run[u], lowest);
      });
      const auto dealt = deal(run);
      const Vec<T> before =
          take_lanes<kLanes<T> - 1, 1>(std::exchange(earlier[i], dealt.back()), dealt.back());
      unrolled<Kernel>([&](auto j) INLINE_LAMBDA {
        const Vec<T> value = j < Kernel - Stride ? before : dealt[j - (Kernel - Stride)],
                     tap(label<T>(rows.first_taps[i] + j));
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
template <int Height, int Kernel, int Stride, bool Labelled, class S>
void pool_rows(const MaxPooling job, const PaddedRuns<S>& input, Range outputs) {
  int64_t plane = outputs.begin / job.y.outputs, oy = outputs.begin % job.y.outputs;
  for (int64_t row = outputs.begin; row < outputs.end; ++row) {
    Rows<Height, S> rows;
    const int64_t top = job.y.position(oy, 0);
    unrolled<Height>([&](auto i) INLINE_LAMBDA {
      const int64_t y = clamped<int64_t>(top + i, 0, job.y.inputs - 1);
      rows.pixels[i] = input.at((plane * job.y.inputs + y) * job.x.inputs);
      rows.first_taps[i] = int(y - top) * Kernel;
    });
    pool_row<Height, Kernel, Stride, Labelled>(
        rows, job.x, job.pooled.as<S>() + row * job.x.outputs,
        Labelled ? job.indices.as<uint8_t>() + row * job.x.outputs : nullptr);
    if (++oy == job.y.outputs) oy = 0, ++plane;
  }
}

template <int Height, int Kernel, int Stride>
bool pool(const MaxPooling& job) {
  if (job.y.kernel != Height || job.x.kernel != Kernel || job.x.stride != Stride) return false;
  if (job.y.stride != lesser(Height, Stride) || job.y.dilation > 1 || job.x.dilation > 1) return false;
  dispatch_floating(job.input.dtype, [&]<class S> {
    const PaddedRuns<S> input(job.input, job.x.inputs, Stride * kLanes<Acc<S>> + 1);
    const auto run = job.indices.present() ? pool_rows<Height, Kernel, Stride, true, S>
                                           : pool_rows<Height, Kernel, Stride, false, S>;
    parallel_blocks(job.pooled.planes() * job.y.outputs, job.input.numel() + job.pooled.numel(),
                    [&](Range rows) { run(job, input, rows); });
  });
  return true;
}

}  // namespace

bool pool_by_striding(const MaxPooling& job) {
  if (job.input.depth() > 1 || job.x.inputs < kFewestWindows * job.x.stride || job.x.inputs > kLongestPadded)
    return false;
  if (job.indices.present() && job.indices.dtype != DType::uint8) return false;
  const auto of_width = [&]<int Kernel, int Stride> {
    return pool<Kernel, Kernel, Stride>(job) || pool<1, Kernel, Stride>(job);
  };
  return of_width.operator()<2, 2>() || of_width.operator()<3, 2>() || of_width.operator()<3, 3>() ||
         of_width.operator()<4, 4>();
}

}  // namespace regionops::inline CPU_CAPABILITY
