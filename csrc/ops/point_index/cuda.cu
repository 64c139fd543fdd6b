// A block searches each box. The atomics here are on integers, and what they leave in any order is then
// sorted.
#include "ops/point_index/cuda_index.h"

namespace regionops {
namespace {

using namespace cuda;

struct Totals {
  Counter hits, kept, voxels, listed;
};

// Learns the sizes of all the results in one go, so that the host waits only once. A box is tallied in shared
// memory, one occupied stretch of its voxels at a time.
template <class G>
struct CountHits {
  static constexpr int kThreads = PointIndex<G>::kThreads, kStretch = 4096;

  struct Shared {
    Counter counts[kStretch], next;
  };

  PointIndex<G> index;
  VoxelGrid grid;
  int64_t capacity;
  Totals* totals;

  DEVICE void operator()(int64_t r, int thread, Shared& shared) const {
    Totals mine{};
    for (int64_t first = 0; first < grid.size();) {
      const int size = int(lesser<int64_t>(kStretch, grid.size() - first));
      for (int i = thread; i < size; i += kThreads) shared.counts[i] = 0;
      if (thread == 0) shared.next = grid.size();
      __syncthreads();
      index.search(r, grid, thread, [&](int64_t /*point*/, Voxel voxel) {
        const int64_t at = voxel.number(grid) - first;
        if (at >= size) atomicMin(&shared.next, Counter(first + at));
        if (at >= 0 && at < size) atomicAdd(&shared.counts[at], Counter{1});
      });
      __syncthreads();
      for (int i = thread; i < size; i += kThreads) {
        mine.hits += shared.counts[i];
        mine.kept += lesser(shared.counts[i], Counter(capacity));
        mine.voxels += shared.counts[i] > 0 ? 1 : 0;
      }
      first = int64_t(shared.next);
      __syncthreads();
    }
    if (mine.hits == 0) return;
    atomicAdd(&totals->hits, mine.hits);
    atomicAdd(&totals->kept, mine.kept);
    atomicAdd(&totals->voxels, mine.voxels);
  }
};

template <class G>
struct ListHits {
  PointIndex<G> index;
  VoxelGrid grid;
  Totals* totals;
  Pairs hits;  // Points, and their voxels numbered through all the boxes.

  DEVICE void operator()(int64_t i) const {
    const int64_t r = i / PointIndex<G>::kThreads;
    index.search(r, grid, int(i % PointIndex<G>::kThreads), [&](int64_t point, Voxel voxel) {
      const Counter at = atomicAdd(&totals->listed, Counter{1});
      hits.keys[at] = point;
      hits.values[at] = r * grid.size() + voxel.number(grid);
    });
  }
};

// Voxels and their points, in order of both.
struct SortedHits {
  Totals totals;
  PairBuffer pairs;
};

template <class G>
SortedHits find_hits(const Scene& scene, VoxelGrid grid, int64_t capacity) {
  const HeldPointIndex<G> index(scene);
  const Workspace<Totals> counters(1);
  fill_bytes(counters.get(), 0, sizeof(Totals));
  for_each_block(scene.box_count, CountHits<G>{*index, grid, capacity, counters.get()});
  Totals totals{};
  read_back(&totals, counters.get(), sizeof totals);

  const auto count = int64_t(totals.hits);
  const PairBuffer hits(count);
  for_each_index(scene.box_count * PointIndex<G>::kThreads,
                 ListHits<G>{*index, grid, counters.get(), hits.get()});
  const PairBuffer by_point = hits.sorted(scene.point_count);
  sort_pairs({by_point.get().values, by_point.get().keys}, hits.get(), count,
             int(std::bit_width(uint64_t(scene.box_count * grid.size()))));
  return {totals, hits};
}

SortedHits find_hits(const Scene& scene, VoxelGrid grid, int64_t capacity) {
  return dispatch_real(scene.points.dtype, [&]<class G>() { return find_hits<G>(scene, grid, capacity); });
}

struct Ranks {
  Pairs hits;
  int64_t capacity;
  uint64_t *voxels_before, *kept_before;

  DEVICE bool starts_voxel(int64_t i) const { return i == 0 || hits.keys[i - 1] != hits.keys[i]; }
  DEVICE bool is_kept(int64_t i) const { return i < capacity || hits.keys[i - capacity] != hits.keys[i]; }

  // Before the sums.
  DEVICE void operator()(int64_t i) const {
    voxels_before[i] = starts_voxel(i) ? 1 : 0;
    kept_before[i] = is_kept(i) ? 1 : 0;
  }
};

struct WriteVoxels {
  Ranks ranks;
  VoxelGrid grid;
  Totals totals;
  Voxelize::Result result;

  DEVICE void operator()(int64_t i) const {
    if (i == int64_t(totals.hits)) {
      result.offsets[totals.voxels] = int64_t(totals.kept);
      return;
    }
    if (ranks.is_kept(i)) result.points[ranks.kept_before[i]] = int64_t(ranks.hits.values[i]);
    if (!ranks.starts_voxel(i)) return;
    const auto number = int64_t(ranks.hits.keys[i]);
    int32_t* coords = result.coords + 4 * ranks.voxels_before[i];
    coords[0] = int32_t(number / grid.size());
    coords[1] = int32_t(number / (grid.y * grid.z) % grid.x);
    coords[2] = int32_t(number / grid.z % grid.y);
    coords[3] = int32_t(number % grid.z);
    result.offsets[ranks.voxels_before[i]] = int64_t(ranks.kept_before[i]);
  }
};

template <class G>
struct MarkPoints {
  PointIndex<G> index;
  bool all;
  int32_t* result;

  DEVICE void operator()(int64_t i) const {
    const int64_t r = i / PointIndex<G>::kThreads, boxes_each = index.scene.box_samples.run,
                  box = r % boxes_each;
    index.search(r, {1, 1, 1}, int(i % PointIndex<G>::kThreads), [&](int64_t point, Voxel /*voxel*/) {
      if (all) {
        result[point * boxes_each + box] = 1;
      } else {
        atomicMin(reinterpret_cast<unsigned*>(result + point),
                  unsigned(box));  // Unsigned, so -1 is the highest.
      }
    });
  }
};

struct RepeatPoints {
  Pairs hits;
  int64_t hit_count;
  Divisor count;
  int64_t* result;

  DEVICE void operator()(int64_t i) const {
    const Divisor::Result slot = count.divide(i);
    const auto first_of = [&](int64_t box) {
      return partition_point({0, hit_count}, [&](int64_t at) { return int64_t(hits.keys[at]) < box; });
    };
    const Range own{first_of(slot.quotient), first_of(slot.quotient + 1)};
    result[i] = own.empty() ? -1 : int64_t(hits.values[own.begin + slot.remainder % own.size()]);
  }
};

}  // namespace

template <>
void Voxelize::run<Backend::cuda>() const {
  const auto [totals, hits] = find_hits(scene, grid, capacity);
  const auto count = int64_t(totals.hits);
  const PairBuffer sums(count);
  const Ranks ranks{hits.get(), capacity, sums.get().keys, sums.get().values};
  for_each_index(count, ranks);
  exclusive_sum(ranks.voxels_before, count);
  exclusive_sum(ranks.kept_before, count);
  for_each_index(count + 1,
                 WriteVoxels{ranks, grid, totals, allocate(int64_t(totals.voxels), int64_t(totals.kept))});
}

template <>
void PointsInBoxes::run<Backend::cuda>() const {
  fill_bytes(result, all ? 0 : 0xFF,
             scene.point_count * (all ? scene.box_samples.run : 1) * int64_t{sizeof(int32_t)});
  dispatch_real(scene.points.dtype, [&]<class G>() {
    const HeldPointIndex<G> index(scene);
    for_each_index(scene.box_count * PointIndex<G>::kThreads, MarkPoints<G>{*index, all, result});
  });
}

template <>
void SampleBoxPoints::run<Backend::cuda>() const {
  const auto [totals, hits] = find_hits(scene, {1, 1, 1}, count);
  for_each_index(scene.box_count * count,
                 RepeatPoints{hits.get(), int64_t(totals.hits), Divisor(count), result});
}

}  // namespace regionops
