// Channels are in the lanes. Most voxels hold one or two points, so the loops run over hits and restart at
// each voxel without a branch, which would be mispredicted.
#include <algorithm>
#include <limits>
#include <span>
#include <vector>

#include "core/error.h"
#include "cpu/lanes.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "ops/voxel_pool/kernels.h"

namespace regionops {
namespace {

constexpr int64_t kChunkBytes = 32 << 10;  // Of the output: zeroed, then filled while it is still in cache.

void check_lists(const VoxelPooling& job) {
  require(job.offsets == nullptr || (job.offsets[0] == 0 && job.offsets[job.voxels] == job.hits),
          "offsets must run from 0 to the length of points");
  parallel_blocks(job.voxels, 4 * (job.voxels + job.hits), [&, job](Range voxels) {
    int64_t previous = voxels.begin > 0 && job.is_sound(voxels.begin - 1) ? job.row_of(voxels.begin - 1) : -1;
    for (int64_t m = voxels.begin; m < voxels.end; ++m) {
      if (!job.is_sound(m) || job.row_of(m) <= previous) {
        fail("offsets and coords must rise and stay in range, but do not at voxel ", m);
      }
      previous = job.row_of(m);
    }
    const int64_t least = job.offsets != nullptr ? 0 : -1;
    const int64_t* begin = job.points + job.hits_of(voxels.begin).begin;
    const int64_t* end = job.points + job.hits_of(voxels.end - 1).end;
    int64_t low = 0, high = -1;
    for (const int64_t* point = begin; point < end; ++point)
      low = lesser(low, *point), high = greater(high, *point);
    require(low >= least && high < job.point_count, "the voxels hold point ", low < least ? low : high,
            ", but there are features for ", job.point_count);
  });
}

// The hits of some consecutive voxels, each with what it needs to know of its voxel.
class HitList {
 public:
  struct Entry {
    int64_t hit, row, count;
    bool first, last;
  };

  std::span<const Entry> expand(const VoxelPooling job, Range voxels) {
    if (voxels.empty()) return {};
    const int64_t most = job.hits_of(voxels.end - 1).end - job.hits_of(voxels.begin).begin;
    Entry *const begin = entries_.get(most + kAlways), *end = begin;
    for (int64_t m = voxels.begin; m < voxels.end; ++m) {
      const Range hits = job.hits_of(m);
      const int64_t row = job.row_of(m), count = hits.size();
      const auto put = [&](int64_t i)
                           INLINE_LAMBDA { end[i] = {hits.begin + i, row, count, i == 0, i == count - 1}; };
      unrolled<kAlways>(put);
      for (int64_t i = kAlways; i < count; ++i) put(i);
      end += count;
    }
    return {begin, end};
  }

 private:
  static constexpr int kAlways = 2;
  Scratch<Entry> entries_;
};

constexpr int64_t kHitsAhead = 24;

// Up to the first KiB of `count` numbers.
template <class S>
INLINE void prefetch(const S* first, int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(S);
  for (int64_t i = 0; i < lesser(count, 16 * kLine); i += kLine) __builtin_prefetch(first + i);
}

// Where a later hit will read.
template <class S>
INLINE const S* later_features(const VoxelPooling& job, int64_t hit) {
  return job.features.as<const S>() +
         greater<int64_t>(job.points[lesser(hit + kHitsAhead, job.hits - 1)], 0) * job.channels;
}

template <class T>
INLINE auto all_lanes_if(bool condition) {
  return native_labels(Vec<T>(label<T>(-int64_t{condition}))) < 0;
}

template <Reduction How, class S, class T, class Group>
INLINE void pool_hits(const VoxelPooling job, std::span<const HitList::Entry> entries, Group group) {
  const Vec<T> zero(0), lowest(-std::numeric_limits<T>::infinity());
  const int64_t channels = job.channels;
  Values<Group> running;
  for (const HitList::Entry& entry : entries) {
    prefetch(later_features<S>(job, entry.hit) + group.first, Group::kCount * kLanes<T>);
    const S* features = job.features.as<const S>() + job.points[entry.hit] * channels;
    S* pooled = job.pooled.as<S>() + entry.row * channels;
    const auto restart = all_lanes_if<T>(entry.first);
    each(group, [&](auto u) INLINE_LAMBDA {
      const Vec<T> value = group.get(features, u);
      if constexpr (How == Reduction::max) {
        const Vec<T> best = choose(restart, lowest, running[u]);
        const auto better = native(value) > native(best);
        running[u] = choose(better, value, best);
        group.put(pooled, u, choose(native(running[u]) > native(lowest), running[u], zero));
        if (job.winners != nullptr)
          group.put(job.winners + entry.hit * channels, u, choose(better, Vec<T>(label<T>(1)), zero));
      } else if constexpr (How == Reduction::select) {
        const auto won = native_labels(group.get(job.winners + entry.hit * channels, u)) != 0;
        running[u] = choose(restart, zero, running[u]) + choose(won, value, zero);
        group.put(pooled, u, running[u]);
      } else {
        running[u] = choose(restart, value, running[u] + value);
        group.put(pooled, u, running[u] / Vec<T>(T(entry.count)));
      }
    });
  }
  if (How != Reduction::max || job.winners == nullptr) return;
  // So far every point that led its voxel is marked. The last of them won.
  Values<Group> settled;
  for (size_t i = entries.size(); i-- > 0;) {
    uint8_t* marks = job.winners + entries[i].hit * channels;
    const auto restart = all_lanes_if<T>(entries[i].last);
    each(group, [&](auto u) INLINE_LAMBDA {
      const auto open = native_labels(choose(restart, zero, settled[u])) == 0;
      const Vec<T> mark = choose(open, group.get(marks, u), zero);
      settled[u] = choose(open, mark, settled[u]);
      group.put(marks, u, mark);
    });
  }
}

// The first voxel whose row is at least `row`.
int64_t voxel_from(const VoxelPooling& job, Range among, int64_t row) {
  return partition_point(among, [&](int64_t m) { return job.row_of(m) < row; });
}

template <Reduction How, class S>
void pool(const VoxelPooling job, Range rows) {
  using T = Acc<S>;
  const int64_t chunk = ceil_div(kChunkBytes, job.channels * int64_t{sizeof(S)});
  HitList list;
  int64_t next = voxel_from(job, {0, job.voxels}, rows.begin);
  for (int64_t first = rows.begin; first < rows.end; first += chunk) {
    const int64_t end = lesser(first + chunk, rows.end);
    const Range voxels{next, voxel_from(job, {next, lesser(next + chunk, job.voxels)}, end)};
    std::memset(static_cast<void*>(job.pooled.as<S>() + first * job.channels), 0,
                (end - first) * job.channels * sizeof(S));
    const auto entries = list.expand(job, voxels);
    partition<T, 4>(job.channels,
                    [&](auto group) INLINE_LAMBDA { pool_hits<How, S, T>(job, entries, group); });
    next = voxels.end;
  }
}

// The mean of one point, or of none.
template <class S>
void copy_rows(const VoxelPooling job, Range rows) {
  const int64_t bytes = job.channels * int64_t{sizeof(S)};
  for (int64_t m = rows.begin; m < rows.end; ++m) {
    if (job.point_count > 0) prefetch(later_features<S>(job, m), job.channels);
    char* row = job.pooled.as<char>() + m * bytes;
    job.points[m] < 0 ? std::memset(row, 0, bytes)
                      : std::memcpy(row, job.features.as<const char>() + job.points[m] * bytes, bytes);
  }
}

// Zeroed sums for the points `owned`. Half types get float32 rows, but only for the points that are in a
// voxel.
template <class S, class T = Acc<S>>
class PointSums {
 public:
  PointSums(const VoxelPooling& job, Range owned)
      : owned_(owned), channels_(job.channels), target_(job.features.as<S>() + owned.begin * channels_) {
    std::memset(static_cast<void*>(target_), 0, owned.size() * channels_ * sizeof(S));
    if constexpr (kWidened) {
      rows_.resize(owned.size());
      for (const int64_t point : std::span(job.points, job.hits)) {
        if (!owned.holds(point) || rows_[point - owned.begin] != 0) continue;
        used_.push_back(point - owned.begin);
        rows_[point - owned.begin] = std::ssize(used_);
      }
      wide_.resize(used_.size() * channels_);
    }
  }

  INLINE T* of(int64_t point) {
    if constexpr (kWidened) {
      return &wide_[(rows_[point - owned_.begin] - 1) * channels_];
    } else {
      return target_ + (point - owned_.begin) * channels_;
    }
  }

  void finish() {
    for (const int64_t point : used_) {
      const T* sums = of(owned_.begin + point);
      partition<T>(channels_, [&](auto group) INLINE_LAMBDA {
        group.put(target_ + point * channels_, 0, group.get(sums, 0));
      });
    }
  }

 private:
  static constexpr bool kWidened = !std::is_same_v<S, T>;
  Range owned_;
  int64_t channels_;
  S* target_;
  std::vector<int64_t> rows_, used_;  // Rows count from 1.
  std::vector<T> wide_;
};

// Adds, in the order of the hits, the gradients of the points `owned`.
template <class S, class T = Acc<S>>
void gather_gradients(const VoxelPooling job, Range owned) {
  constexpr int64_t kVoxelsAtOnce = 2048;
  const int64_t channels = job.channels;
  PointSums<S> sums(job, owned);
  HitList list;
  Scratch<const HitList::Entry*> own_memory;
  for (int64_t index = 0; index * kVoxelsAtOnce < job.voxels; ++index) {
    const auto entries = list.expand(job, block_of(job.voxels, kVoxelsAtOnce, index));
    const HitList::Entry** own = own_memory.get(std::ssize(entries));
    int64_t count = 0;
    for (const HitList::Entry& entry : entries) {
      own[count] = &entry;
      count += uint64_t(job.points[entry.hit] - owned.begin) < uint64_t(owned.size());
    }
    for (int64_t i = 0; i < count; ++i) {
      const HitList::Entry &entry = *own[i], &later = *own[lesser(i + kHitsAhead, count - 1)];
      prefetch(job.pooled.as<const S>() + later.row * channels, channels);
      prefetch(sums.of(job.points[later.hit]), channels);
      const S* grads = job.pooled.as<const S>() + entry.row * channels;
      T* sum = sums.of(job.points[entry.hit]);
      partition<T>(channels, [&](auto group) INLINE_LAMBDA {
        Vec<T> grad = group.get(grads, 0);
        if (job.reduction == Reduction::select) {
          grad =
              choose(native_labels(group.get(job.winners + entry.hit * channels, 0)) != 0, grad, Vec<T>(0));
        } else if (job.offsets != nullptr) {
          grad = grad / Vec<T>(T(entry.count));
        }
        group.put(sum, 0, group.get(sum, 0) + grad);
      });
    }
  }
  sums.finish();
}

}  // namespace

template <>
void VoxelPoolForward::run<kBackend>() const {
  check_lists(*this);
  dispatch_floating(features.dtype, [&]<class S>() {
    parallel_blocks(rows, rows * channels + hits * (channels + 16), [&](Range block) {
      if (reduction == Reduction::mean && offsets == nullptr && !dense) return copy_rows<S>(*this, block);
      if (reduction == Reduction::mean) return pool<Reduction::mean, S>(*this, block);
      reduction == Reduction::max ? pool<Reduction::max, S>(*this, block)
                                  : pool<Reduction::select, S>(*this, block);
    });
  });
}

template <>
void VoxelPoolBackward::run<kBackend>() const {
  check_lists(*this);
  const int64_t threads = threads_for((point_count + 2 * hits) * channels),
                size = ceil_div(point_count, threads);
  dispatch_floating(features.dtype, [&]<class S>() {
    parallel_workers(size > 0 ? ceil_div(point_count, size) : 0, threads, [&](TaskQueue& queue) {
      for (int64_t task = 0; queue.pop(task);) gather_gradients<S>(*this, block_of(point_count, size, task));
    });
  });
}

}  // namespace regionops
