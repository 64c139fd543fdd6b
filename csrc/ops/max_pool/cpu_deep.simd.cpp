// The lanes are the channels, and each window is scanned whole. A large one takes a few taps at a time
// through all the channels, which reads memory nearly in order.
#include "ops/max_pool/cpu_deep.h"

#include <limits>
#include <vector>

#include "cpu/lanes.h"
#include "cpu/lookahead.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "ops/max_pool/cpu_cursor.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int kVectorsScanned = 4;
constexpr int64_t kTapsAtOnce = 9;
constexpr int64_t kMostTabledTaps = 1 << 14, kMostChannelsAtOnce = 4096;  // Both bound the scratch memory.

// Counted from the first tap of a window that falls on a real pixel.
template <class T>
struct RealTap {
  int64_t offset;
  T label;
};

// Evenly spaced windows that have the same real taps.
template <class S, class T = Acc<S>>
struct WindowRun {
  std::span<const RealTap<T>> taps;
  int64_t windows, channels, lead;
  const S* from;
  S* values;
  Buffer indices;
  int64_t first_label;
  int64_t from_step, to_step, label_step;
};

template <class S, class T, int Count>
INLINE void fetch_group(const S* pixel, int64_t lead, Whole<T, Count> group) {
  for (int64_t i = 0; i < Count * kLanes<T>; i += 64 / sizeof(S))
    fetch_ahead<0>(pixel, lead + group.first + i);
}

template <bool Labelled, class S, class Group, class T = Acc<S>>
INLINE void offer_taps(std::span<const RealTap<T>> taps, const S* from, int64_t lead, Group group,
                       Values<Group>& best, Values<Group>& winner) {
  for (const RealTap<T>& tap : taps) {
    fetch_group(from + tap.offset, lead, group);
    each(group, [&](auto u) INLINE_LAMBDA {
      const Vec<T> value = group.get(from + tap.offset, u);
      if constexpr (Labelled) {
        offer(value, Vec<T>(tap.label), best[u], winner[u]);
      } else {
        best[u] = larger(value, best[u]);
      }
    });
  }
}

// Where groups overlap, some taps are offered twice. That changes nothing.
template <bool Labelled, bool InPieces, class S, class T = Acc<S>>
[[gnu::noinline]] void scan_run(const WindowRun<S> run, T* leaders) {
  const int64_t count = std::ssize(run.taps);
  T* const their_labels = leaders + run.channels;
  const auto scan = [&]<class Group>(int64_t window, Range piece, Group group) INLINE_LAMBDA {
    if constexpr (std::is_same_v<Group, Whole<T, Group::kCount>>) {
      const S* from = run.from + window * run.from_step;
      Values<Group> best, winner;
      if (piece.begin == 0) {
        fetch_group(from, run.lead, group);
        each(group, [&](auto u) INLINE_LAMBDA { best[u] = group.get(from, u), winner[u] = Vec<T>(0); });
        piece.begin = 1;
      } else {
        each(group, [&](auto u) INLINE_LAMBDA {
          best[u] = group.get(leaders, u);
          if constexpr (Labelled) winner[u] = group.get(their_labels, u);
        });
      }
      offer_taps<Labelled>(run.taps.subspan(piece.begin, piece.size()), from, run.lead, group, best, winner);
      if (piece.end < count) {
        return each(group, [&](auto u) INLINE_LAMBDA {
          group.put(leaders, u, best[u]);
          if constexpr (Labelled) group.put(their_labels, u, winner[u]);
        });
      }
      const int64_t at = window * run.to_step;
      each(group, [&](auto u) INLINE_LAMBDA { group.put(run.values + at, u, best[u]); });
      if constexpr (Labelled) {
        const auto first = Label<T>(run.first_label + window * run.label_step);
        dispatch_integer(run.indices.dtype, [&]<class I> INLINE_LAMBDA {
          each(group, [&](auto u) INLINE_LAMBDA {
            group.put(run.indices.template as<I>() + at, u,
                      std::bit_cast<Vec<T>>(native_labels(winner[u]) + first));
          });
        });
      }
    }
  };
  for (int64_t window = 0; window < run.windows; ++window) {
    for (int64_t first = 0; first < (InPieces ? count : 1); first += kTapsAtOnce) {
      const Range piece{first, InPieces ? lesser(first + kTapsAtOnce, count) : count};
      cover<T, kVectorsScanned>(run.channels, [&](auto group) INLINE_LAMBDA { scan(window, piece, group); });
    }
  }
}

template <class S, class T = Acc<S>>
class WindowScanner {
 public:
  WindowScanner(const MaxPooling& job, Range channels)
      : job_(job),
        channels_(channels),
        leaders_(memory_.get(2 * channels.size())),
        in_pieces_(channels.size() > kVectorsScanned * kLanes<T> &&
                   job.y.kernel * job.x.kernel > kTapsAtOnce) {}

  void run(Range windows) {
    // Runs go along the rows, or down a lone column.
    const bool down = job_.x.outputs == 1;
    const PoolAxis& axis = down ? job_.y : job_.x;
    const Range whole = axis.whole_windows();
    const int64_t lead = Lookahead::pays_for(job_.input) ? lead_of_windows() : 0;
    WindowCursor window(job_, windows.begin);
    for (int64_t number = windows.begin, count = 0; number < windows.end; number += count) {
      const int64_t along = down ? window.oy : window.ox;
      count = whole.holds(along) ? lesser(whole.end - along, windows.end - number) : 1;
      scan(window, number, count, count == 1 ? 0 : axis.stride * (down ? job_.x.inputs : 1), lead);
      down ? window.descend(job_, count) : window.advance(job_, count);
    }
  }

 private:
  int64_t offset_of(int64_t i, int64_t j) const {
    return i * job_.y.dilation * job_.x.inputs + j * job_.x.dilation;
  }

  // To a later window, or else a later piece of a large one, or else further into the same pixel.
  int64_t lead_of_windows() const {
    const int64_t bytes = channels_.size() * int64_t{sizeof(S)}, taps = job_.y.kernel * job_.x.kernel;
    if (taps * bytes <= kMostLeadBytes)
      return pixels_ahead(job_, ceil_div(kLeastLeadBytes, taps * bytes)) * job_.input.depth();
    const int64_t later = greater(kTapsAtOnce, kLeastLeadBytes / bytes);
    if (later * bytes > kMostLeadBytes) return kLeastLeadBytes / sizeof(S);
    return offset_of(later / job_.x.kernel, later % job_.x.kernel) * job_.input.depth();
  }

  void list_taps(int64_t rows, int64_t columns) {
    if (rows == rows_ && columns == columns_) return;
    rows_ = rows, columns_ = columns;
    taps_.resize(rows * columns);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        taps_[i * columns + j] = {offset_of(i, j) * job_.input.depth(),
                                  label<T>(job_.compact() ? i * job_.x.kernel + j : offset_of(i, j))};
      }
    }
  }

  void scan(const WindowCursor& window, int64_t number, int64_t count, int64_t step, int64_t lead) {
    const Range rows = job_.y.taps(window.oy), columns = job_.x.taps(window.ox);
    const int64_t depth = job_.input.depth(), at = number * depth + channels_.begin;
    const bool labelled = job_.indices.present();
    if (rows.empty() || columns.empty()) [[unlikely]] {
      for (int64_t i = at; i < at + count * depth; i += depth) {
        std::fill_n(job_.pooled.as<S>() + i, channels_.size(), S(-std::numeric_limits<T>::infinity()));
        if (labelled)
          std::memset((job_.indices + i).data, kAllBits, channels_.size() * size_of(job_.indices.dtype));
      }
      return;
    }
    list_taps(rows.size(), columns.size());
    const int64_t pixel = window.corner + offset_of(rows.begin, columns.begin);
    const auto kernel = labelled ? (in_pieces_ ? scan_run<true, true, S> : scan_run<true, false, S>)
                                 : (in_pieces_ ? scan_run<false, true, S> : scan_run<false, false, S>);
    kernel(
        {.taps = taps_,
         .windows = count,
         .channels = channels_.size(),
         .lead = lead,
         .from = job_.input.as<const S>() + pixel * depth + channels_.begin,
         .values = job_.pooled.as<S>() + at,
         .indices = labelled ? job_.indices + at : Buffer{},
         .first_label = job_.compact() ? rows.begin * job_.x.kernel + columns.begin : pixel - window.origin,
         .from_step = step * depth,
         .to_step = depth,
         .label_step = job_.compact() ? 0 : step},
        leaders_);
  }

  const MaxPooling& job_;
  Range channels_;
  Scratch<T> memory_;
  T* leaders_;
  bool in_pieces_;
  std::vector<RealTap<T>> taps_;
  int64_t rows_ = 0, columns_ = 0;
};

// Two passes save little where windows barely overlap, and deep pixels need no turning.
bool has_separate_deep_windows(const MaxPooling& job, int64_t lanes) {
  const int64_t taps = job.y.kernel * job.x.kernel;
  if (job.input.depth() < lanes || taps > kMostTabledTaps) return false;
  if (job.x.kernel == 1) return true;
  // Each window costs some bookkeeping, which at stride 1 the passes share along a whole row.
  if (job.y.stride == 1 && job.x.stride == 1 && job.pooled.pixels() > 1 && job.input.depth() < 8 * lanes)
    return false;
  if (kBackend == Backend::avx2 && !job.indices.present() && job.y.kernel > 1 && taps > 16) return false;
  const int64_t rows_each = ceil_div(job.y.reach({0, job.y.outputs}).size(), job.y.outputs);
  return 2 * taps < 3 * (rows_each * job.x.kernel + job.y.kernel);
}

}  // namespace

bool pool_deep_windows(const MaxPooling& job) {
  return dispatch_floating(job.input.dtype, [&]<class S> {
    constexpr int64_t kWidth = kLanes<Acc<S>>;
    if (!has_separate_deep_windows(job, kWidth)) return false;
    const int64_t depth = job.input.depth(), windows = job.pooled.planes() * job.pooled.pixels();
    const int64_t work = job.input.numel() + job.pooled.numel(), threads = threads_for(work);
    const int64_t slices = greater(ceil_div(depth, kMostChannelsAtOnce),
                                   lesser(ceil_div(threads, windows), depth / (kVectorsScanned * kWidth)));
    const auto edge = [&](int64_t slice) {
      return slice == slices ? depth : slice * depth / slices / kWidth * kWidth;
    };
    parallel_blocks(slices * windows, work, [&](Range block) {
      for (int64_t slice = block.begin / windows; slice * windows < block.end; ++slice) {
        WindowScanner<S>(job, {edge(slice), edge(slice + 1)})
            .run({greater<int64_t>(0, block.begin - slice * windows),
                  lesser(windows, block.end - slice * windows)});
      }
    });
    return true;
  });
}

}  // namespace regionops::inline CPU_CAPABILITY
