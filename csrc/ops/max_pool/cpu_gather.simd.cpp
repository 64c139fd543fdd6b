// The backward for the common small windows. A block of stride x stride pixels visits the outputs whose
// windows meet it, in row order, and each pixel takes the lanes whose tap names it. So the result is written
// once, with the bits that a scatter gives.
//
// The windows' shape is a constant: with loops over run-time shapes, a scatter is faster.
#include "ops/max_pool/cpu_gather.h"

#include <atomic>

#include "cpu/lanes.h"
#include "cpu/lookahead.h"
#include "cpu/parallel.h"
#include "cpu/streaming.h"
#include "ops/max_pool/cpu_padded.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

// In numbers. Fetching ahead takes a third off a large backward.
constexpr int64_t kSourceLead = 512, kResultLead = 1536;

// Along one axis, with a padding of Offset plus some whole strides.
template <int Kernel, int Stride, int Offset>
struct Along {
  static constexpr int kKernel = Kernel, kStride = Stride;
  // Block q is met by kCount windows, from `first(axis) + q` on.
  static constexpr int kBefore = (Kernel - 1 - Offset) / Stride,
                       kCount = kBefore + 1 + (Stride - 1 + Offset) / Stride;

  static bool describe(const PoolAxis& axis) {
    return axis.kernel == Kernel && axis.stride == Stride && axis.padding % Stride == Offset &&
           axis.dilation == 1;
  }
  static int64_t first(const PoolAxis& axis) { return axis.padding / Stride - kBefore; }
  static constexpr int tap(int window, int pixel) { return pixel + Offset - Stride * (window - kBefore); }
};

template <class Down, class Across = Down>
struct Windows {
  using Y = Down;
  using X = Across;
  static constexpr int kPixels = Y::kStride * X::kStride;  // Of a block.
};

template <class T>
using Numbers = Native<Label<T>, kLanes<T>>;

template <class T>
struct Output {
  Vec<T> grads, taps;
};

// One row of a block: its sums, and how many gradients are in each.
template <class T, int Stride>
struct BlockRow {
  std::array<Vec<T>, Stride> sums, counts;
};

// `output(m, n)` gives window (m, n) of the block.
template <class W, class T, class Fetch, class Y = W::Y, class X = W::X>
INLINE std::array<BlockRow<T, X::kStride>, Y::kStride> sum_block(Fetch&& output) {
  std::array<BlockRow<T, X::kStride>, Y::kStride> block;
  unrolled<W::kPixels>([&](auto p) INLINE_LAMBDA {
    block[p / X::kStride].sums[p % X::kStride] = block[p / X::kStride].counts[p % X::kStride] = Vec<T>(0);
  });
  unrolled<Y::kCount * X::kCount>([&](auto window) INLINE_LAMBDA {
    constexpr int kM = decltype(window)::value / X::kCount, kN = decltype(window)::value % X::kCount;
    const Output<T> from = output(kM, kN);
    unrolled<W::kPixels>([&](auto p) INLINE_LAMBDA {
      constexpr int kY = decltype(p)::value / X::kStride, kX = decltype(p)::value % X::kStride;
      constexpr int kI = Y::tap(kM, kY), kJ = X::tap(kN, kX);
      if constexpr (kI >= 0 && kI < Y::kKernel && kJ >= 0 && kJ < X::kKernel) {
        const auto named = native_labels(from.taps) == kI * X::kKernel + kJ;
        Vec<T>& sum = block[kY].sums[kX];
        Vec<T>& count = block[kY].counts[kX];
        sum = sum + choose(named, from.grads, Vec<T>(0));
        // A comparison gives a mask register on AVX-512, and -1 elsewhere.
        count = kBackend == Backend::avx512
                    ? choose(named, std::bit_cast<Vec<T>>(native_labels(count) + 1), count)
                    : std::bit_cast<Vec<T>>(native_labels(count) - named);
      }
    });
  });
  return block;
}

// One row of blocks.
template <class W, class S>
struct Strip {
  S* result;
  int64_t rows;  // Of the result.
  // Each row of outputs. One that does not exist is empty.
  std::array<const S*, W::Y::kCount> grads;
  std::array<const uint8_t*, W::Y::kCount> taps;
  std::array<int64_t, W::Y::kCount> lengths;
};

template <class W, class S, class T = Acc<S>>
INLINE void gather_deep(const Strip<W, S>& strip, const PoolAxis& x, int64_t depth, Numbers<T>& taken) {
  for (int64_t left = 0, window = W::X::first(x); left < x.inputs; left += W::X::kStride, ++window) {
    partition<T>(depth, [&](auto group) INLINE_LAMBDA {
      const auto block = sum_block<W, T>([&](int m, int n) INLINE_LAMBDA -> Output<T> {
        const int64_t at = (window + n) * depth;
        if (uint64_t(at) >= uint64_t(strip.lengths[m])) [[unlikely]]
          return {Vec<T>(0), Vec<T>(label<T>(-1))};
        if (m + 1 == W::Y::kCount && n + 1 == W::X::kCount) {
          fetch_ahead<kSourceLead>(strip.grads[m], at + group.first);
          fetch_ahead<kSourceLead>(strip.taps[m], at + group.first);
        }
        return {group.get(strip.grads[m] + at, 0), group.get(strip.taps[m] + at, 0)};
      });
      unrolled<W::kPixels>([&](auto p) INLINE_LAMBDA {
        const int y = p / W::X::kStride, across = p % W::X::kStride;
        if (p > 0 && (y >= strip.rows || left + across >= x.inputs)) [[unlikely]]
          return;
        const int64_t at = (y * x.inputs + left + across) * depth;
        fetch_ahead<kResultLead>(strip.result, at + group.first);
        group.put(strip.result + at, 0, block[y].sums[across]);
        taken += native_labels(block[y].counts[across]) & native_labels(group.live());
      });
    });
  }
}

// The lanes are consecutive blocks of one channel. Those past a row of outputs are read and ignored.
template <class W, class S, class T = Acc<S>>
INLINE void gather_planar(const Strip<W, S>& strip, int64_t first, int64_t length, Numbers<T>& taken) {
  constexpr int kStride = W::X::kStride;
  static_assert(kStride == 2);
  Numbers<T> lanes = lane_numbers<T>();
  for (int64_t q = 0; q * kStride < length; q += kLanes<T>, lanes += kLanes<T>) {
    const auto block = sum_block<W, T>([&](int m, int n) INLINE_LAMBDA -> Output<T> {
      const int64_t shift = first + n, at = q + shift;
      const auto on_row = lanes_within<T>(lanes + Label<T>(shift), strip.lengths[m]);
      return {load<T>(strip.grads[m] + at),
              choose(on_row, load<T>(strip.taps[m] + at), Vec<T>(label<T>(-1)))};
    });
    const int64_t left = length - q * kStride;
    fetch_ahead<kSourceLead>(strip.grads.back(), q);
    fetch_ahead<kSourceLead>(strip.taps.back(), q);
    for (int64_t i = 0; i < W::kPixels * kLanes<T>; i += 64 / sizeof(S))
      fetch_ahead<kResultLead>(strip.result, W::kPixels * q + i);
    unrolled<W::Y::kStride>([&](auto y) INLINE_LAMBDA {
      if (y > 0 && y >= strip.rows) [[unlikely]]
        return;
      const auto& [sums, counts] = block[y];
      S* to = strip.result + y * length + q * kStride;
      unrolled<kStride>([&](auto u) INLINE_LAMBDA {
        const Vec<T> values = zip<decltype(u)::value>(sums[0], sums[1]);
        if (left >= kStride * kLanes<T>) [[likely]] {
          taken += native_labels(counts[u]);
          return store(to + u * kLanes<T>, values);
        }
        taken += lanes * kStride + Label<T>(u) < Label<T>(length) ? native_labels(counts[u]) : Numbers<T>{};
        if (left > u * kLanes<T>) store(to + u * kLanes<T>, values, lesser(left - u * kLanes<T>, kLanes<T>));
      });
    });
  }
}

// `blocks` are rows of blocks, numbered through the planes. `result` stands for the first.
template <class W, class S, bool Deep, class T = Acc<S>>
int64_t gather_strips(const MaxPooling job, const PaddedRuns<S>& grads, const PaddedRuns<uint8_t>& taps,
                      Range blocks, S* result) {
  const int64_t depth = job.input.depth(), length = job.x.inputs * depth, row_size = job.x.outputs * depth;
  const int64_t per_plane = ceil_div(job.y.inputs, W::Y::kStride);
  int64_t plane = blocks.begin / per_plane, q = blocks.begin % per_plane;
  Numbers<T> taken{};
  for (int64_t left = blocks.size(); left > 0; --left) {
    Strip<W, S> strip{result, job.y.inputs - q * W::Y::kStride};
    result += lesser<int64_t>(strip.rows, W::Y::kStride) * length;
    const int64_t top = W::Y::first(job.y) + q;
    unrolled<W::Y::kCount>([&](auto m) INLINE_LAMBDA {
      const bool exists = uint64_t(top + m) < uint64_t(job.y.outputs);
      const int64_t start = (plane * job.y.outputs + (exists ? top + m : 0)) * row_size;
      strip.grads[m] = grads.at(start), strip.taps[m] = taps.at(start),
      strip.lengths[m] = exists ? row_size : 0;
    });
    if constexpr (Deep) {
      gather_deep(strip, job.x, depth, taken);
    } else {
      gather_planar(strip, W::X::first(job.x), length, taken);
    }
    if (++q == per_plane) q = 0, ++plane;
  }
  int64_t total = 0;
  for (int lane = 0; lane < kLanes<T>; ++lane) total += taken[lane];
  return total;
}

// Calls `write(some strips, where they go)` on runs that cover `strips`, each of which is `height` rows.
template <class S, class Write>
void write_strips(const Image& result, int64_t height, Range strips, Write&& write) {
  constexpr int64_t kSentBytes = 4 << 10, kSize = sizeof(S);
  const int64_t length = result.width * result.depth(), per_plane = ceil_div(result.height, height);
  // The half types wait for their conversion rather than for memory.
  const bool streams =
      kSize > 2 && Streamer::pays_for(result.numel() * kSize) && Streamer::fits(height * length * kSize);
  const int64_t together = streams ? ceil_div(kSentBytes, height * length * kSize) : strips.size();
  const auto top = [&](int64_t strip) {
    return strip / per_plane * result.height + strip % per_plane * height;
  };
  Streamer streamer;
  for (int64_t first = strips.begin; first < strips.end; first += together) {
    const Range some{first, lesser(first + together, strips.end)}, rows{top(some.begin), top(some.end)};
    streamer.write(streams, {result + rows.begin * length, length}, rows.size(), length,
                   [&](Matrix to) { write(some, to.as<S>()); });
  }
}

template <class W>
std::optional<int64_t> gather(const MaxPooling& job) {
  if (!W::Y::describe(job.y) || !W::X::describe(job.x)) return {};
  return dispatch_floating(job.input.dtype, [&]<class S> -> std::optional<int64_t> {
    // Short vectors, rows of stride 1, short rows and shallow pixels have too few gradients for each
    // comparison. Mask registers make comparisons and parts of vectors cheaper.
    decltype(&gather_strips<W, S, true>) strips = nullptr;
    constexpr bool kMasks = kBackend == Backend::avx512;
    constexpr int64_t kShortestRow = kMasks ? 20 : sizeof(S) != 4 ? 64 : W::X::kKernel == 2 ? 28 : 48;
    if constexpr (5 * W::Y::kKernel * W::X::kKernel <= 3 * kLanes<Acc<S>> * W::kPixels) {
      if (job.input.depth() == kLanes<Acc<S>> || job.input.depth() >= (kMasks ? 1 : 2) * kLanes<Acc<S>>)
        strips = gather_strips<W, S, true>;
    }
    if constexpr (W::X::kStride == 2) {
      if (job.input.depth() == 1 && job.x.inputs >= kShortestRow && job.x.outputs <= kLongestPadded)
        strips = gather_strips<W, S, false>;
    }
    if (strips == nullptr) return {};
    const int64_t margin = job.input.depth() == 1 ? 2 * kLanes<Acc<S>> : 0;
    const PaddedRuns<S> grads(job.pooled, job.x.outputs, margin);
    const PaddedRuns<uint8_t> taps(job.indices, job.x.outputs, margin);
    std::atomic<int64_t> taken = 0;
    parallel_blocks(job.input.planes() * ceil_div(job.y.inputs, W::Y::kStride),
                    job.input.numel() + 2 * job.pooled.numel(), [&](Range blocks) {
                      int64_t own = 0;
                      write_strips<S>(job.input, W::Y::kStride, blocks, [&](Range some, S* result) {
                        own += strips(job, grads, taps, some, result);
                      });
                      taken += own;
                    });
    return taken;
  });
}

template <class... W>
std::optional<int64_t> gather_any(const MaxPooling& job) {
  std::optional<int64_t> taken;
  static_cast<void>(((taken = gather<W>(job)) || ...));
  return taken;
}

}  // namespace

std::optional<int64_t> gather_gradients(const MaxPooling& job) {
  if (job.indices.dtype != DType::uint8) return {};
  using One = Along<1, 1, 0>;
  using Halving = Along<2, 2, 0>;
  return gather_any<Windows<One>, Windows<Along<2, 1, 0>>, Windows<Along<3, 1, 0>>, Windows<Halving>,
                    Windows<Along<2, 2, 1>>, Windows<Along<3, 2, 0>>, Windows<Along<3, 2, 1>>,
                    Windows<One, Halving>, Windows<Halving, One>, Windows<Halving, Along<2, 1, 0>>,
                    Windows<One, Along<3, 2, 1>>>(job);
}

}  // namespace regionops::inline CPU_CAPABILITY
