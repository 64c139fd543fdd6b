// Each box has one owner, which searches the index for its points.
#include <algorithm>
#include <atomic>

#include "cpu/repeat.h"
#include "ops/point_index/cpu_index.h"

namespace regionops {
namespace {

int bits_for(int64_t count) { return std::bit_width(uint64_t(greater<int64_t>(count, 1) - 1)); }

// A hit is one number, whose fields of bits are x, y, z and the point. So hits sort by voxel and then by
// point, and unpack without dividing.
class HitPacking {
 public:
  HitPacking(VoxelGrid grid, int64_t points)
      : z_from_(bits_for(points)),
        y_from_(z_from_ + bits_for(grid.z)),
        x_from_(y_from_ + bits_for(grid.y)),
        bits_(x_from_ + bits_for(grid.x)) {}

  int bits() const { return bits_; }
  int point_bits() const { return z_from_; }

  template <class Hit>
  INLINE Hit pack(int64_t point, Voxel v) const {
    return Hit(v.x) << x_from_ | Hit(v.y) << y_from_ | Hit(v.z) << z_from_ | Hit(point);
  }
  int64_t point(auto hit) const { return field(hit, 0, z_from_); }
  Voxel voxel(auto hit) const {
    return {int(hit >> x_from_), int(field(hit, y_from_, x_from_)), int(field(hit, z_from_, y_from_))};
  }
  bool same_voxel(auto a, auto b) const { return (a ^ b) >> z_from_ == 0; }

 private:
  static int64_t field(auto hit, int from, int to) {
    return int64_t(hit >> from) & ((int64_t{1} << (to - from)) - 1);
  }
  int z_from_, y_from_, x_from_, bits_;
};

// Stable, by the bits from `low` up to `high`. The result is in place or in `memory`.
template <class Hit>
std::span<Hit> radix_sorted(std::span<Hit> hits, int low, int high, Scratch<Hit>& memory) {
  constexpr int kMostDigitBits = 8;
  const int passes = int(ceil_div(high - low, kMostDigitBits));
  const int digit_bits = passes > 0 ? int(ceil_div(high - low, passes)) : 0;
  std::span<Hit> spare(memory.get(2 * std::ssize(hits)), hits.size());
  // Among the hits of one digit. Counting while scattering would make each load wait for the store before it.
  Hit* const ranks = spare.data() + hits.size();
  for (int shift = low; shift < high; shift += digit_bits) {
    const auto digit = [&](Hit hit) { return size_t(hit >> shift) & ((1U << digit_bits) - 1); };
    std::array<int64_t, 1 << kMostDigitBits> starts;
    std::fill_n(starts.begin(), 1 << digit_bits, 0);
    for (size_t i = 0; i < hits.size(); ++i) ranks[i] = starts[digit(hits[i])]++;
    std::exclusive_scan(starts.begin(), starts.begin() + (1 << digit_bits), starts.begin(), int64_t{0});
    for (size_t i = 0; i < hits.size(); ++i) spare[starts[digit(hits[i])] + int64_t(ranks[i])] = hits[i];
    std::swap(hits, spare);
  }
  return hits;
}

// A voxel mostly lies in one slot, so a stable sort by voxel leaves little to do, unless they are crowded.
template <class Hit>
std::span<Hit> sorted(std::span<Hit> hits, HitPacking packing, Scratch<Hit>& memory) {
  if (bits_for(std::ssize(hits)) > packing.bits() - packing.point_bits() + 4)
    return radix_sorted(hits, 0, packing.bits(), memory);
  hits = radix_sorted(hits, packing.point_bits(), packing.bits(), memory);
  for (size_t i = 1; i < hits.size(); ++i) {
    if (hits[i - 1] < hits[i]) continue;
    size_t begin = i - 1, end = i + 1;
    while (begin > 0 && packing.same_voxel(hits[begin - 1], hits[i])) --begin;
    while (end < hits.size() && packing.same_voxel(hits[end], hits[i])) ++end;
    end - begin == 2 ? std::swap(hits[i - 1], hits[i]) : std::sort(hits.data() + begin, hits.data() + end);
    i = end - 1;
  }
  return hits;
}

// The kept hits of some consecutive boxes.
template <class Hit>
struct Found {
  std::vector<Hit> hits;
  std::vector<int64_t> box_ends;
  int64_t voxels = 0;

  void append(std::span<Hit> sorted, HitPacking packing, int64_t capacity) {
    const int64_t count = std::ssize(sorted);
    int64_t started = lesser<int64_t>(count, 1), overflows = 0;
    for (int64_t i = 1; i < count; ++i) started += !packing.same_voxel(sorted[i], sorted[i - 1]);
    for (int64_t i = capacity; i < count; ++i)
      overflows += packing.same_voxel(sorted[i], sorted[i - capacity]);
    if (overflows == 0) hits.append_range(sorted);
    for (int64_t i = 0; i < count && overflows > 0; ++i) {
      if (i < capacity || !packing.same_voxel(sorted[i], sorted[i - capacity])) hits.push_back(sorted[i]);
    }
    box_ends.push_back(std::ssize(hits));
    voxels += started;
  }

  // Walks backward without a branch: the last hit to write a voxel's offset is its first.
  void write(int64_t first_box, int64_t first_voxel, int64_t first_hit, HitPacking packing,
             Voxelize::Result result) const {
    int64_t row = first_voxel + voxels - 1;
    const Hit* const all = hits.data();
    for (int64_t box = std::ssize(box_ends) - 1; box >= 0; --box) {
      const int64_t begin = box > 0 ? box_ends[box - 1] : 0;
      for (int64_t i = box_ends[box] - 1; i >= begin; --i) {
        const Voxel voxel = packing.voxel(all[i]);
        int32_t* coords = result.coords + 4 * row;
        coords[0] = int32_t(first_box + box), coords[1] = voxel.x, coords[2] = voxel.y, coords[3] = voxel.z;
        result.offsets[row] = first_hit + i;
        result.points[first_hit + i] = packing.point(all[i]);
        row -= i == begin ? 1 : int64_t{!packing.same_voxel(all[i - 1], all[i])};
      }
    }
  }
};

template <class G, class Hit>
void voxelize(const Voxelize& job, HitPacking packing) {
  const PointIndex<G> index(job.scene);
  const int64_t threads = threads_for(index.work());
  const int64_t size = greater<int64_t>(1, ceil_div(job.scene.box_count, 2 * tasks_for(threads)));
  const int64_t tasks = ceil_div(job.scene.box_count, size);
  std::vector<Found<Hit>> found(tasks);
  parallel_workers(tasks, threads, [&](TaskQueue& queue) {
    Scratch<Hit> memory, spare;
    const auto pack = [packing](int64_t /*place*/, int64_t point, Voxel voxel)
                          INLINE_LAMBDA { return packing.pack<Hit>(point, voxel); };
    for (int64_t task = 0; queue.pop(task);) {
      const Range boxes = block_of(job.scene.box_count, size, task);
      Found<Hit> own;
      for (int64_t r = boxes.begin; r < boxes.end; ++r)
        own.append(sorted(index.search(r, job.grid, memory, pack), packing, spare), packing, job.capacity);
      found[task] = std::move(own);
    }
  });

  std::vector<int64_t> voxels{0}, hits{0};
  for (const Found<Hit>& part : found) {
    voxels.push_back(voxels.back() + part.voxels);
    hits.push_back(hits.back() + std::ssize(part.hits));
  }
  const Voxelize::Result result = job.allocate(voxels.back(), hits.back());
  result.offsets[voxels.back()] = hits.back();
  parallel_blocks(tasks, 8 * hits.back(), [&](Range block) {
    for (int64_t task = block.begin; task < block.end; ++task) {
      found[task].write(task * size, voxels[task], hits[task], packing, result);
    }
  });
}

// Calls `body(r, its points, spare memory)` for each box, in parallel.
template <class Body>
void search_boxes(const Scene& scene, int64_t more_work, Body&& body) {
  dispatch_real(scene.points.dtype, [&]<class G> {
    const PointIndex<G> index(scene);
    parallel_blocks(scene.box_count, index.work() + more_work, [&](Range boxes) {
      Scratch<int64_t> memory, spare;
      for (int64_t r = boxes.begin; r < boxes.end; ++r)
        body(r,
             index.search(r, {1, 1, 1}, memory,
                          [](int64_t /*place*/, int64_t point, Voxel /*voxel*/) { return point; }),
             spare);
    });
  });
}

// The minima are kept by place, where boxes that are far apart share no cache line.
template <class G>
void find_lowest_boxes(const Scene& scene, int32_t* result) {
  const PointIndex<G> index(scene);
  const std::span<const int64_t> points = index.points();
  std::vector<uint32_t> lowest(points.size(), UINT32_MAX);
  parallel_blocks(scene.box_count, index.work(), [&](Range boxes) {
    Scratch<int64_t> memory;
    const auto place_of = [](int64_t place, int64_t /*point*/, Voxel /*voxel*/) { return place; };
    for (int64_t r = boxes.begin; r < boxes.end; ++r) {
      const auto box = uint32_t(r % scene.box_samples.run);
      for (const int64_t place : index.search(r, {1, 1, 1}, memory, place_of)) {
        const std::atomic_ref own(lowest[place]);
        uint32_t seen = own.load(std::memory_order_relaxed);
        while (box < seen && !own.compare_exchange_weak(seen, box, std::memory_order_relaxed)) {
        }
      }
    }
  });
  parallel_blocks(scene.point_count, scene.point_count / 4,
                  [&](Range block) { std::fill_n(result + block.begin, block.size(), -1); });
  for (size_t place = 0; place < points.size(); ++place) result[points[place]] = int32_t(lowest[place]);
}

}  // namespace

template <>
void Voxelize::run<kBackend>() const {
  const HitPacking packing(grid, scene.point_count);
  dispatch_real(scene.points.dtype, [&]<class G> {
    packing.bits() < 64 ? voxelize<G, uint64_t>(*this, packing) : voxelize<G, __uint128_t>(*this, packing);
  });
}

template <>
void PointsInBoxes::run<kBackend>() const {
  if (!all) return dispatch_real(scene.points.dtype, [&]<class G> { find_lowest_boxes<G>(scene, result); });
  const int64_t boxes_each = scene.box_samples.run, size = scene.point_count * boxes_each;
  parallel_blocks(size, size / 4, [&](Range block) { std::fill_n(result + block.begin, block.size(), 0); });
  search_boxes(scene, 0, [&](int64_t r, std::span<int64_t> points, Scratch<int64_t>& /*spare*/) {
    const int64_t box = r % boxes_each;
    for (const int64_t point : points) result[point * boxes_each + box] = 1;
  });
}

template <>
void SampleBoxPoints::run<kBackend>() const {
  search_boxes(scene, scene.box_count * count,
               [&](int64_t r, std::span<int64_t> points, Scratch<int64_t>& spare) {
                 points = radix_sorted(points, 0, bits_for(scene.point_count), spare);
                 int64_t* slots = result + r * count;
                 slots[0] = -1;
                 std::copy_n(points.begin(), lesser(count, std::ssize(points)), slots);
                 repeat(std::span(slots, count), greater<int64_t>(std::ssize(points), 1));
               });
}

}  // namespace regionops
