// Windows above one another that chose the same row chose the same pixel in it. So the gradients move down
// their columns to that row, and then along it together: 2K shifted sums in place of K * K. A shift is the
// same distance in memory everywhere, so in either layout a run of rows is one long row.
#include "ops/max_pool/cpu_shifts.h"

#include <atomic>
#include <vector>

#include "cpu/lanes.h"
#include "cpu/lookahead.h"
#include "cpu/parallel.h"
#include "cpu/repeat.h"
#include "cpu/scratch.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int64_t kTileNumbers = 2048, kLongestRow = 1 << 18;
constexpr int64_t kSlack = 64;  // Bytes past a tile, for whole stores.

// The highest of the K bits of `takes[i]` says whether the sum takes `from[0][i]`, and so on. As many
// numbers are fetched from each of `soon`.
template <int K, class T, class S, class D, class... Soon>
[[gnu::noinline]] void add_chosen(const std::array<const S*, K> from, const uint8_t* takes, D* to,
                                  int64_t count, const Soon*... soon) {
  constexpr int kSignBit = 8 * sizeof(T) - 1;
  partition<T>(count, [&](auto group) INLINE_LAMBDA {
    (fetch_ahead<0>(soon, group.first), ...);
    const auto bits = native_labels(group.get(takes, 0));
    Vec<T> sum(0);
    unrolled<K>([&](auto n) INLINE_LAMBDA {
      sum = choose(bits << (kSignBit - (K - 1 - n)) < 0, sum + group.get(from[n], 0), sum);
    });
    group.put(to, 0, sum);
  });
}

template <int K, class S>
class Shifter {
  using T = Acc<S>;
  static constexpr int kReach = K / 2;

 public:
  explicit Shifter(const MaxPooling& job)
      : job_(job),
        depth_(job.input.depth()),
        row_size_(job.x.inputs * depth_),
        rows_(job.input.planes() * job.y.inputs),
        tile_rows_(clamped<int64_t>(fitting_rows(row_size_, job.y.inputs), 1, rows_)),
        size_(round_up(tile_rows_ * row_size_ + kSlack, kSlack)),
        margin_(round_up(kReach * depth_, kSlack)),
        bytes_(5 * size_ + 2 * margin_, K),
        sums_(memory_.get(size_ + 2 * margin_) + margin_) {
    std::fill_n(sums_ - margin_, size_ + 2 * margin_, T(0));
    for (int64_t x = 0; x < job.x.outputs; ++x) {
      const Range taps = job.x.taps(x);
      std::fill_n(first_columns() + x * depth_, depth_, uint8_t(taps.begin));
      std::fill_n(column_counts() + x * depth_, depth_, uint8_t(taps.size()));
    }
    repeat(std::span(first_columns(), size_), row_size_);
    repeat(std::span(column_counts(), size_), row_size_);
  }

  // Returns how many gradients went into `rows`, which are numbered through the planes.
  int64_t run(Range rows) {
    int64_t taken = 0;
    for (int64_t first = rows.begin, end = 0; first < rows.end; first = end) {
      const bool inner = first >= kReach && first < rows_ - kReach;
      end = inner ? lesser(lesser(first + tile_rows_, rows.end), rows_ - kReach) : first + 1;
      taken += add_tile({first, end});
    }
    return taken;
  }

 private:
  // Tiles of whole planes share their `real_rows`.
  static int64_t fitting_rows(int64_t row_size, int64_t height) {
    const int64_t rows = kTileNumbers / row_size;
    return rows < height ? rows : rows / height * height;
  }

  uint8_t* first_columns() { return bytes_.data(); }
  uint8_t* column_counts() { return bytes_.data() + size_; }
  uint8_t* real_rows() { return bytes_.data() + 2 * size_; }
  uint8_t* takes() { return bytes_.data() + 3 * size_; }
  uint8_t* columns() { return bytes_.data() + 4 * size_ + margin_; }

  int64_t add_tile(Range rows) {
    const int64_t count = rows.size() * row_size_;
    std::array<const S*, K> grads;
    std::array<const uint8_t*, K> taps;
    std::array<uint8_t, K> first_taps;
    for (int n = 0; n < K; ++n) {
      // For a row off the tensor the middle one stands in. `real_rows` then leaves it out.
      const int shift = Range{0, rows_}.holds(rows.begin + n - kReach) ? n - kReach : 0;
      grads[n] = job_.pooled.as<const S>() + (rows.begin + shift) * row_size_;
      taps[n] = job_.indices.as<const uint8_t>() + (rows.begin + shift) * row_size_;
      first_taps[n] = uint8_t((kReach - shift) * K);
    }
    S* result = job_.input.as<S>() + rows.begin * row_size_;
    mark_real_rows(rows.begin % job_.y.inputs);
    match_rows(taps, first_taps, count);
    add_chosen<K, T>(grads, takes(), sums_, count, result);
    std::fill_n(takes() + count, 8, 0);
    int64_t taken = 0;
    for (int64_t i = 0; i < count; i += 8) {
      uint64_t bits = 0;
      std::memcpy(&bits, takes() + i, sizeof bits);
      taken += std::popcount(bits);
    }

    std::fill_n(columns() + count, kReach * depth_, K);
    match_columns(count);
    std::array<const T*, K> sums;
    for (int n = 0; n < K; ++n) sums[n] = sums_ + (n - kReach) * depth_;
    add_chosen<K, T>(sums, takes(), result, count, grads.back() + count, taps.back() + count);
    return taken;
  }

  // Which of the K rows around each are in its plane.
  void mark_real_rows(int64_t top) {
    if (std::exchange(marked_top_, top) == top) return;
    const int64_t height = job_.y.inputs, row_size = row_size_;
    uint8_t* to = real_rows();
    for (int64_t y = top, left = tile_rows_; left > 0; --left, to += row_size) {
      const int64_t above = lesser<int64_t>(y, kReach), below = lesser<int64_t>(height - 1 - y, kReach);
      const auto bits = uint8_t((2U << (kReach + above)) - (1U << (kReach - below)));
      for (int64_t i = 0; i < row_size; i += 32) std::memset(opaque(to + i), bits, 32);
      if (++y == height) y = 0;
    }
  }

  // Of the windows that chose a row, those that chose its leftmost pixel are taken, if that is real.
  [[gnu::noinline]] void match_rows(const std::array<const uint8_t*, K> taps,
                                    const std::array<uint8_t, K> first_taps, int64_t count) {
    const uint8_t *firsts = first_columns(), *counts = column_counts(), *real = real_rows();
    uint8_t *chosen = columns(), *to = takes();
    KEEP_LOOP
    for (int64_t i = 0; i < count; ++i) {
      std::array<uint8_t, K> column;
      uint8_t least = UINT8_MAX, bits = 0;
      unrolled<K>([&](auto n) INLINE_LAMBDA {
        column[n] = uint8_t(taps[n][i] - first_taps[n]);
        least = lesser(least, column[n]);
      });
      unrolled<K>([&](auto n) INLINE_LAMBDA { bits = uint8_t(2 * bits + (column[n] == least)); });
      chosen[i] = least;
      to[i] = uint8_t(bits & real[i] & -int(uint8_t(least - firsts[i]) < counts[i]));
    }
  }

  [[gnu::noinline]] void match_columns(int64_t count) {
    const uint8_t* chosen = columns();
    uint8_t* to = takes();
    const int64_t depth = depth_;
    KEEP_LOOP
    for (int64_t i = 0; i < count; ++i) {
      uint8_t bits = 0;
      unrolled<K>([&](auto n) INLINE_LAMBDA {
        bits = uint8_t(2 * bits + (chosen[i + (n - kReach) * depth] == K - 1 - n));
      });
      to[i] = bits;
    }
  }

  const MaxPooling& job_;
  int64_t depth_, row_size_, rows_, tile_rows_, size_, margin_, marked_top_ = -1;
  std::vector<uint8_t> bytes_;
  Scratch<T> memory_;
  T* sums_;
};

template <int K>
bool add_shifted(const MaxPooling& job) {
  const auto fits = [](const PoolAxis& axis) {
    return axis.kernel == K && axis.padding == K / 2 && axis.stride == 1 && axis.dilation == 1;
  };
  if (!fits(job.y) || !fits(job.x)) return false;
  return dispatch_floating(job.input.dtype, [&]<class S> {
    const int64_t rows = job.input.planes() * job.y.inputs, threads = threads_for(3 * job.input.numel());
    const int64_t size = ceil_div(rows, tasks_for(threads));
    std::atomic<int64_t> taken = 0;
    parallel_workers(ceil_div(rows, size), threads, [&](TaskQueue& queue) {
      Shifter<K, S> shifter(job);
      for (int64_t task = 0; queue.pop(task);) taken += shifter.run(block_of(rows, size, task));
    });
    return taken == job.pooled.numel();
  });
}

}  // namespace

bool add_shifted_gradients(const MaxPooling& job) {
  if (job.indices.dtype != DType::uint8 || job.x.inputs * job.input.depth() > kLongestRow) return false;
  if constexpr (kBackend == Backend::baseline) {
    return false;  // A scatter beats its short vectors.
  } else {
    return add_shifted<3>(job) || add_shifted<5>(job) || add_shifted<7>(job);
  }
}

}  // namespace regionops::inline CPU_CAPABILITY
