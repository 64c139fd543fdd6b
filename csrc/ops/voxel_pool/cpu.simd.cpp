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
#include "cpu/streaming.h"
#include "ops/voxel_pool/kernels.h"

namespace regionops {
namespace {

constexpr int64_t kChunkBytes = 128 << 10;  // Of the output: zeroed, then filled while it is still in cache.
constexpr int64_t kCopiedBytes = 4 << 10;   // The same where nothing is zeroed.

// Whether these voxels are sound, and each comes after the one before it. In vectors, as they nearly always
// are.
bool are_sound(const VoxelPooling job, Range voxels) {
  int64_t bad = 0;
  if (const int64_t* offsets = job.offsets) {
    for (int64_t m = voxels.begin; m < voxels.end; ++m) bad |= offsets[m] > offsets[m + 1];
    bad |= offsets[voxels.begin] < 0 || offsets[voxels.end] > job.hits;
  }
  if (!job.dense) return bad == 0;
  // Two coordinates as one number, which sorts as they do.
  static_assert(std::endian::native == std::endian::little);
  const auto pair = [&](int64_t m, int i) INLINE_LAMBDA {
    uint64_t both = 0;
    std::memcpy(&both, job.coords + 4 * m + 2 * i, sizeof both);
    return std::rotl(both, 32);
  };
  for (int64_t m = voxels.begin; m < voxels.end; ++m) {
    const uint64_t high = pair(m, 0), low = pair(m, 1);
    bad |= ((high | low) & 0x8000000080000000) | (int64_t(high >> 32) >= job.boxes) |
           (int64_t(high & UINT32_MAX) >= job.grid.x) | (int64_t(low >> 32) >= job.grid.y) |
           (int64_t(low & UINT32_MAX) >= job.grid.z);
  }
  for (int64_t m = greater<int64_t>(voxels.begin, 1); m < voxels.end; ++m)
    bad |= (pair(m, 0) < pair(m - 1, 0)) | ((pair(m, 0) == pair(m - 1, 0)) & (pair(m, 1) <= pair(m - 1, 1)));
  return bad == 0;
}

// The hits of some consecutive voxels. Without offsets, some may have no point.
INLINE Range hits_among(const VoxelPooling& job, Range voxels) {
  return job.offsets != nullptr ? Range{job.offsets[voxels.begin], job.offsets[voxels.end]} : voxels;
}

void check_lists(const VoxelPooling& job) {
  require(job.offsets == nullptr || (job.offsets[0] == 0 && job.offsets[job.voxels] == job.hits),
          "offsets must run from 0 to the length of points");
  parallel_blocks(job.voxels, job.voxels + job.hits, [&, job](Range voxels) {
    if (!are_sound(job, voxels)) {
      int64_t m = voxels.begin;
      while (are_sound(job, {m, m + 1})) ++m;
      fail("offsets and coords must rise and stay in range, but do not at voxel ", m);
    }
    const int64_t least = job.offsets != nullptr ? 0 : -1;
    const Range hits = hits_among(job, voxels);
    int64_t low = 0, high = -1;
    for (const int64_t point : std::span(job.points + hits.begin, hits.size()))
      low = lesser(low, point), high = greater(high, point);
    require(low >= least && high < job.point_count, "the voxels hold point ", low < least ? low : high,
            ", but there are features for ", job.point_count);
  });
}

// `describe(m)` for each of those hits, where m is its voxel.
template <class Entry, class Describe>
[[gnu::noinline]] const Entry* per_hit(const VoxelPooling job, Range voxels, Scratch<Entry>& memory,
                                       Describe describe) {
  // Written whatever the count, to save a branch.
  constexpr int kAlways = greater<int>(4, 16 / sizeof(Entry));
  Entry *const entries = memory.get(hits_among(job, voxels).size() + kAlways), *next = entries;
  for (int64_t m = voxels.begin; m < voxels.end; ++m) {
    const int64_t count = hits_among(job, {m, m + 1}).size();
    const Entry entry = describe(m);
    std::fill_n(next, kAlways, entry);
    if (count > kAlways) [[unlikely]]
      std::fill_n(next, count, entry);
    next += count;
  }
  return entries;
}

// What a hit needs to know of its voxel.
struct Target {
  int64_t row, count;

  INLINE static Target of(const VoxelPooling& job, int64_t m) {
    return {job.row_of(m), hits_among(job, {m, m + 1}).size()};
  }
};

// How far to fetch ahead.
INLINE int64_t hits_ahead(const VoxelPooling& job) {
  return job.channels <= 16 ? 64 : job.channels <= 64 ? 24 : 12;
}

// Up to the first KiB of `count` numbers.
template <class S>
INLINE void prefetch(const S* first, int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(S);
  for (int64_t i = 0; i < lesser(count, 16 * kLine); i += kLine) __builtin_prefetch(first + i);
  if (count % kLine != 0) __builtin_prefetch(first + count - 1);  // Such rows start anywhere in a line.
}

// Where a later hit will read.
template <class S>
INLINE const S* later_features(const VoxelPooling& job, int64_t hit) {
  return job.features.as<const S>() +
         greater<int64_t>(job.points[lesser(hit + hits_ahead(job), job.hits - 1)], 0) * job.channels;
}

template <class T>
INLINE auto all_lanes_if(bool condition) {
  return native_labels(Vec<T>(label<T>(-int64_t{condition}))) < 0;
}

template <Reduction How, class S, class T, class Group>
INLINE void pool_hits(const VoxelPooling job, Range hits, const Target* targets, S* rows, int64_t first_row,
                      Group group) {
  const Vec<T> zero(0), lowest(-std::numeric_limits<T>::infinity());
  const int64_t channels = job.channels;
  Values<Group> running;
  for (int64_t hit = hits.begin, row = -1; hit < hits.end; ++hit) {
    const Target target = targets[hit - hits.begin];
    if (job.points[hit] < 0) continue;
    prefetch(later_features<S>(job, hit) + group.first, Group::kCount * kLanes<T>);
    const S* features = job.features.as<const S>() + job.points[hit] * channels;
    S* pooled = rows + (target.row - first_row) * channels;
    const auto restart = all_lanes_if<T>(std::exchange(row, target.row) != target.row);
    each(group, [&](auto u) INLINE_LAMBDA {
      const Vec<T> value = group.get(features, u);
      if constexpr (How == Reduction::max) {
        const Vec<T> best = choose(restart, lowest, running[u]);
        const auto better = native(value) > native(best);
        running[u] = choose(better, value, best);
        group.put(pooled, u, choose(native(running[u]) > native(lowest), running[u], zero));
        if (job.winners != nullptr)
          group.put(job.winners + hit * channels, u, choose(better, Vec<T>(label<T>(1)), zero));
      } else if constexpr (How == Reduction::select) {
        const auto won = native_labels(group.get(job.winners + hit * channels, u)) != 0;
        running[u] = choose(restart, zero, running[u]) + choose(won, value, zero);
        group.put(pooled, u, running[u]);
      } else {
        running[u] = choose(restart, value, running[u] + value);
        group.put(pooled, u, running[u] / Vec<T>(T(target.count)));
      }
    });
  }
  if (How != Reduction::max || job.winners == nullptr) return;
  // So far every point that led its voxel is marked. The last of them won.
  Values<Group> settled;
  for (int64_t hit = hits.end - 1, later = -1; hit >= hits.begin; --hit) {
    if (job.points[hit] < 0) continue;
    uint8_t* marks = job.winners + hit * channels;
    const int64_t row = targets[hit - hits.begin].row;
    const auto restart = all_lanes_if<T>(std::exchange(later, row) != row);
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

// Calls `write(rows, where they go)` on chunks that cover `rows`.
template <class S, class Write>
INLINE void write_chunks(const VoxelPooling& job, Range rows, int64_t chunk_bytes, Write&& write) {
  const int64_t bytes = job.channels * int64_t{sizeof(S)}, chunk = ceil_div(chunk_bytes, bytes);
  const bool streams = Streamer::pays_for(job.rows * bytes) && Streamer::fits(chunk * bytes);
  Streamer streamer;
  for (int64_t first = rows.begin; first < rows.end; first += chunk) {
    const Range some{first, lesser(first + chunk, rows.end)};
    streamer.write(streams, {job.pooled + first * job.channels, job.channels}, some.size(), job.channels,
                   [&](Matrix to) INLINE_LAMBDA { write(some, to.as<S>()); });
  }
}

template <Reduction How, class S>
void pool(const VoxelPooling job, Range all) {
  using T = Acc<S>;
  Scratch<Target> memory;
  int64_t next = voxel_from(job, {0, job.voxels}, all.begin);
  write_chunks<S>(job, all, kChunkBytes, [&](Range rows, S* pooled) INLINE_LAMBDA {
    const Range voxels{next, voxel_from(job, {next, lesser(next + rows.size(), job.voxels)}, rows.end)};
    std::memset(static_cast<void*>(pooled), 0, rows.size() * job.channels * sizeof(S));
    const Target* targets =
        per_hit(job, voxels, memory, [job](int64_t m) INLINE_LAMBDA { return Target::of(job, m); });
    partition<T, 4>(job.channels, [&](auto group) INLINE_LAMBDA {
      pool_hits<How, S, T>(job, hits_among(job, voxels), targets, pooled, rows.begin, group);
    });
    next = voxels.end;
  });
}

// The mean of one point, or of none.
template <class S>
void copy_rows(const VoxelPooling job, Range all) {
  const int64_t bytes = job.channels * int64_t{sizeof(S)};
  write_chunks<S>(job, all, kCopiedBytes, [&](Range rows, S* row) INLINE_LAMBDA {
    for (int64_t m = rows.begin; m < rows.end; ++m, row += job.channels) {
      if (job.point_count > 0) prefetch(later_features<S>(job, m), job.channels);
      job.points[m] < 0 ? std::memset(static_cast<void*>(row), 0, bytes)
                        : std::memcpy(static_cast<void*>(row),
                                      job.features.as<const S>() + job.points[m] * job.channels, bytes);
    }
  });
}

// Calls `visit(hit)` for those whose point is `owned`. Every thread passes over all hits, so in vectors.
template <class Visit>
INLINE void for_each_own_hit(const int64_t* points, Range hits, Range owned, Visit&& visit) {
  for (int64_t first = hits.begin; first < hits.end; first += 64) {
    uint64_t marks = 0;
    for (int64_t i = 0, length = lesser<int64_t>(64, hits.end - first); i < length; ++i)
      marks |= uint64_t{uint64_t(points[first + i] - owned.begin) < uint64_t(owned.size())} << i;
    for (; marks != 0; marks &= marks - 1) visit(first + std::countr_zero(marks));
  }
}

// Zeroed sums for the points `owned`. Half types get float32 rows, but only for the points that are in a
// voxel.
template <class S, class T = Acc<S>>
class PointSums {
 public:
  PointSums(const VoxelPooling& job, Range owned)
      : owned_(owned), channels_(job.channels), target_(job.features.as<S>() + owned.begin * channels_) {
    const Image gradient{job.features, 1, channels_, job.point_count, 1, true};
    zero_for_good(gradient, {0, {0, channels_}, owned});
    if constexpr (kWidened) {
      rows_.resize(owned.size());
      int32_t* rows = rows_.data();
      for_each_own_hit(job.points, {0, job.hits}, owned,
                       [&](int64_t hit) INLINE_LAMBDA { rows[job.points[hit] - owned.begin] = 1; });
      used_.resize(owned.size());
      int64_t count = 0;
      for (int64_t point = 0; point < owned.size(); ++point)
        used_[count] = int32_t(point), count += std::exchange(rows[point], int32_t(count));
      used_.resize(count);
      wide_ = memory_.get(count * channels_);
      std::fill_n(wide_, count * channels_, T(0));
    }
  }

  INLINE T* of(int64_t point) {
    if constexpr (kWidened) {
      return wide_ + rows_[point - owned_.begin] * channels_;
    } else {
      return target_ + (point - owned_.begin) * channels_;
    }
  }

  void finish() {
    for (size_t i = 0; i < used_.size(); ++i) {
      const int64_t point = used_[i];
      const T* sums = wide_ + i * channels_;
      prefetch(target_ + used_[lesser(i + kPointsAhead, used_.size() - 1)] * channels_, channels_);
      partition<T>(channels_, [&](auto group) INLINE_LAMBDA {
        group.put(target_ + point * channels_, 0, group.get(sums, 0));
      });
    }
  }

 private:
  static constexpr bool kWidened = !std::is_same_v<S, T>;
  static constexpr size_t kPointsAhead = 16;
  Range owned_;
  int64_t channels_;
  S* target_;
  std::vector<int32_t> rows_, used_;
  Scratch<T> memory_;
  T* wide_ = nullptr;
};

// Without a branch, for one number too.
template <class V, class Mask>
INLINE V zero_unless(Mask keep, V value) {
  if constexpr (std::is_same_v<Mask, bool>) {
    return std::bit_cast<V>(native_labels(value) & -Label<V>{keep});
  } else {
    return choose(keep, value, V(0));
  }
}

// Adds, in the order of the hits, the gradients of the points `owned`.
template <class S, class T = Acc<S>>
void gather_gradients(const VoxelPooling job, Range owned) {
  constexpr int64_t kVoxelsAtOnce = 8192;  // Their numbers fit 16 bits.
  constexpr int64_t kFewChannels = 4;      // A part of a vector touches as many cache lines as a whole one.
  const int64_t channels = job.channels;
  PointSums<S> sums(job, owned);
  Scratch<uint16_t> voxel_memory;
  struct OwnHit {
    int64_t hit;
    T* sum;
    Target target;
  };
  Scratch<OwnHit> own_memory;
  for (int64_t index = 0; index * kVoxelsAtOnce < job.voxels; ++index) {
    const Range voxels = block_of(job.voxels, kVoxelsAtOnce, index), hits = hits_among(job, voxels);
    const uint16_t* numbers = per_hit(
        job, voxels, voxel_memory, [voxels](int64_t m) INLINE_LAMBDA { return uint16_t(m - voxels.begin); });
    OwnHit* own = own_memory.get(hits.size());
    int64_t count = 0;
    for_each_own_hit(job.points, hits, owned, [&](int64_t hit) INLINE_LAMBDA {
      own[count++] = {hit, sums.of(job.points[hit]),
                      Target::of(job, voxels.begin + numbers[hit - hits.begin])};
    });
    for (int64_t i = 0; i < count; ++i) {
      const OwnHit& later = own[lesser(i + hits_ahead(job), count - 1)];
      const auto [hit, sum, target] = own[i];
      prefetch(job.pooled.as<const S>() + later.target.row * channels, channels);
      prefetch(later.sum, channels);
      const S* grads = job.pooled.as<const S>() + target.row * channels;
      const auto add = [&]<class Group>(Group group, int64_t c) INLINE_LAMBDA {
        using V = Group::Value;
        V grad = group.get(grads + c, 0);
        if (job.reduction == Reduction::select) {
          grad = zero_unless(native_labels(group.get(job.winners + hit * channels + c, 0)) != 0, grad);
        } else if (job.offsets != nullptr) {
          grad = grad / V(T(target.count));
        }
        group.put(sum + c, 0, group.get(sum + c, 0) + grad);
      };
      if (channels <= kFewChannels) {
        for (int64_t c = 0; c < channels; ++c) add(Single<T>{}, c);
      } else {
        partition<T>(channels, [&](auto group) INLINE_LAMBDA { add(group, 0); });
      }
    }
  }
  sums.finish();
}

}  // namespace

template <>
void VoxelPoolForward::run<kBackend>() const {
  check_lists(*this);
  dispatch_floating(features.dtype, [&]<class S> {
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
                size = lesser<int64_t>(ceil_div(point_count, threads), INT32_MAX);
  dispatch_floating(features.dtype, [&]<class S> {
    parallel_workers(size > 0 ? ceil_div(point_count, size) : 0, threads, [&](TaskQueue& queue) {
      for (int64_t task = 0; queue.pop(task);) gather_gradients<S>(*this, block_of(point_count, size, task));
    });
  });
}

}  // namespace regionops
