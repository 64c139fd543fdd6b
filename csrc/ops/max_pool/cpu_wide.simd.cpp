// The lanes are consecutive windows. A vector from each is a square, which is turned in registers.
#include "ops/max_pool/cpu_wide.h"

#include <limits>

#include "cpu/lanes.h"
#include "cpu/lookahead.h"
#include "cpu/parallel.h"
#include "ops/max_pool/cpu_cursor.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

// Leaves the maximum in `values[0]`, and returns which of them it was. In pairs, so that few steps wait.
template <class T>
INLINE Vec<T> knock_out(Square<T>& values) {
  Square<T> numbers;
  unrolled<kLanes<T>>([&](auto i) INLINE_LAMBDA { numbers[i] = Vec<T>(label<T>(i)); });
  unrolled<std::countr_zero(uint64_t{kLanes<T>})>([&](auto round) INLINE_LAMBDA {
    constexpr int kApart = 1 << decltype(round)::value;
    unrolled<kLanes<T> / kApart / 2>([&](auto pair) INLINE_LAMBDA {
      constexpr int kFirst = 2 * kApart * decltype(pair)::value;
      offer(values[kFirst + kApart], numbers[kFirst + kApart], values[kFirst], numbers[kFirst]);
    });
  });
  return numbers[0];
}

// A Group is the first vector of a row of a window.
template <bool Labelled, class S, class Group, class T = Acc<S>>
void turn_windows(const MaxPooling job, Range windows, const Group group) {
  const Vec<T> lowest(-std::numeric_limits<T>::infinity());
  const auto turn = [&, live = native_labels(group.live()) < 0](Square<T>& square) INLINE_LAMBDA {
    if constexpr (std::is_same_v<Group, Part<T>>)
      unrolled<kLanes<T>>([&](auto i) INLINE_LAMBDA { square[i] = choose(live, square[i], lowest); });
    transpose_square<T>(square);
  };
  const int64_t last_start = greater<int64_t>(0, job.x.kernel - kLanes<T>);
  const int64_t row_step = job.y.dilation * job.x.inputs,
                label_step = job.compact() ? job.x.kernel : row_step;
  const int64_t bytes = kLanes<T> * job.y.kernel * job.x.kernel * int64_t{sizeof(S)};
  WindowCursor window(job, windows.begin);
  constexpr int64_t kAlongTheRow = 256;
  const int64_t lead =
      bytes > kMostLeadBytes ? kAlongTheRow : pixels_ahead(job, kLanes<T> * ceil_div(kLeastLeadBytes, bytes));

  for (int64_t number = windows.begin; number < windows.end; number += kLanes<T>) {
    const int64_t count = lesser(kLanes<T>, windows.end - number);
    std::array<const S*, kLanes<T>> corners;
    std::array<Label<T>, kLanes<T>> first_labels;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      corners[lane] = job.input.as<const S>() + window.corner;
      if constexpr (Labelled) first_labels[lane] = Label<T>(window.corner - window.origin);
      if (number + lane + 1 < windows.end) window.advance(job);
    }

    Square<T> square;
    square.fill(lowest);
    Vec<T> best = lowest, winner(0);
    for (int64_t row = 0; row < job.y.kernel; ++row) {
      for (int64_t next = 0; next < job.x.kernel; next += kLanes<T>) {
        // A last vector that overlaps offers some taps twice. That changes nothing.
        const int64_t column = lesser(next, last_start), at = row * row_step + column;
        unrolled<kLanes<T>>([&](auto lane) INLINE_LAMBDA {
          fetch_ahead<0>(corners[lane], at + lead);
          const Vec<T> taps = group.get(corners[lane] + at, 0);
          // Without labels the order is free, and one turn at the end will do.
          square[lane] = Labelled ? taps : larger(taps, square[lane]);
        });
        if constexpr (Labelled) {
          turn(square);
          const auto tap = native_labels(knock_out<T>(square)) + Label<T>(row * label_step + column);
          offer(square[0], std::bit_cast<Vec<T>>(tap), best, winner);
        }
      }
    }
    if constexpr (Labelled) {
      if (!job.compact())
        winner = std::bit_cast<Vec<T>>(native_labels(winner) + native_labels(load<T>(first_labels.data())));
      dispatch_integer(job.indices.dtype,
                       [&]<class I> { store(job.indices.as<I>() + number, winner, count); });
    } else {
      turn(square);
      unrolled<kLanes<T>>([&](auto i) INLINE_LAMBDA { best = larger(square[i], best); });
    }
    store(job.pooled.as<S>() + number, best, count);
  }
}

bool has_whole_windows(const PoolAxis& axis) { return axis.whole_windows().size() == axis.outputs; }

}  // namespace

bool pool_wide_windows(const MaxPooling& job) {
  if (job.input.depth() > 1 || job.x.dilation > 1 || !has_whole_windows(job.y) || !has_whole_windows(job.x))
    return false;
  return dispatch_floating(job.input.dtype, [&]<class S> {
    using T = Acc<S>;
    const int64_t windows = job.pooled.numel(), turned = job.y.kernel * round_up(job.x.kernel, kLanes<T>);
    if (job.x.kernel <= 4 || 2 * windows < kLanes<T> || turned > 3 * (job.input.numel() / windows))
      return false;
    parallel_blocks(ceil_div(windows, kLanes<T>), windows * turned, [&](Range squares) {
      const Range some{squares.begin * kLanes<T>, lesser(windows, squares.end * kLanes<T>)};
      with_first_vector<T>(job.x.kernel, [&]<class Group>(Group group) {
        (job.indices.present() ? turn_windows<true, S, Group> : turn_windows<false, S, Group>)(job, some,
                                                                                               group);
      });
    });
    return true;
  });
}

}  // namespace regionops::inline CPU_CAPABILITY
