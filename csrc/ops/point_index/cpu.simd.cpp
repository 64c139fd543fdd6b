// Each box has one owner, which searches the index for its points.
#include <algorithm>
#include <atomic>

#include "ops/point_index/cpu_index.h"

namespace regionops {
namespace {

struct Hit {
  int64_t point;
  uint64_t voxel;  // Packed.
};

// Voxels as fields of bits, which sort as their numbers do and unpack without dividing.
class VoxelPacking {
 public:
  explicit VoxelPacking(VoxelGrid grid)
      : x_bits_(bits_for(grid.x)), y_bits_(bits_for(grid.y)), z_bits_(bits_for(grid.z)) {}

  int bits() const { return x_bits_ + y_bits_ + z_bits_; }
  uint64_t pack(Voxel v) const { return (((uint64_t(v.x) << y_bits_) + v.y) << z_bits_) + v.z; }
  Voxel unpack(uint64_t packed) const {
    const auto field = [&](int shift, int bits) {
      return int(packed >> shift & ((uint64_t{1} << bits) - 1));
    };
    return {field(y_bits_ + z_bits_, x_bits_), field(z_bits_, y_bits_), field(0, z_bits_)};
  }

 private:
  static int bits_for(int64_t cells) { return int(std::bit_width(uint64_t(cells - 1))); }
  int x_bits_, y_bits_, z_bits_;
};

// By voxel, then by point. A voxel mostly lies in one slot, so a stable sort by voxel leaves little to do.
void sort_hits(std::vector<Hit>& hits, std::vector<Hit>& spare, int bits) {
  constexpr int kMostDigitBits = 8;
  const int passes = int(ceil_div(bits, kMostDigitBits)),
            digit_bits = passes > 0 ? int(ceil_div(bits, passes)) : 0;
  spare.resize(hits.size());
  for (int pass = 0; pass < passes; ++pass) {
    const auto digit = [&](const Hit& hit) {
      return hit.voxel >> (pass * digit_bits) & ((1U << digit_bits) - 1);
    };
    std::array<int64_t, 1 << kMostDigitBits> starts;
    std::fill_n(starts.begin(), 1 << digit_bits, 0);
    for (const Hit& hit : hits) ++starts[digit(hit)];
    std::exclusive_scan(starts.begin(), starts.begin() + (1 << digit_bits), starts.begin(), int64_t{0});
    for (const Hit& hit : hits) spare[starts[digit(hit)]++] = hit;
    hits.swap(spare);
  }
  for (size_t i = 1; i < hits.size(); ++i) {
    if (!((hits[i].voxel == hits[i - 1].voxel) & (hits[i].point < hits[i - 1].point))) continue;
    size_t begin = i - 1, end = i + 1;
    while (begin > 0 && hits[begin - 1].voxel == hits[i].voxel) --begin;
    while (end < hits.size() && hits[end].voxel == hits[i].voxel) ++end;
    std::sort(hits.data() + begin, hits.data() + end,
              [](const Hit& a, const Hit& b) { return a.point < b.point; });
    i = end - 1;
  }
}

// The kept hits of some consecutive boxes.
struct Found {
  std::vector<Hit> hits;
  std::vector<int64_t> box_ends;
  int64_t voxels = 0;

  void append(const std::vector<Hit>& sorted, int64_t capacity) {
    size_t end = hits.size();
    hits.resize(end + sorted.size());
    int64_t rank = 0, started = 0;
    for (size_t i = 0; i < sorted.size(); ++i) {
      const bool continues = i > 0 && sorted[i].voxel == sorted[i - 1].voxel;
      rank = (rank + 1) & -int64_t{continues};
      started += !continues;
      hits[end] = sorted[i];
      end += rank < capacity;
    }
    hits.resize(end);
    box_ends.push_back(int64_t(end));
    voxels += started;
  }

  // Walks backward without a branch: the last hit to write a voxel's offset is its first.
  void write(int64_t first_box, int64_t first_voxel, int64_t first_hit, VoxelPacking packing,
             Voxelize::Result result) const {
    int64_t row = first_voxel + voxels - 1;
    for (int64_t box = std::ssize(box_ends) - 1; box >= 0; --box) {
      const int64_t begin = box > 0 ? box_ends[box - 1] : 0;
      for (int64_t i = box_ends[box] - 1; i >= begin; --i) {
        const Voxel voxel = packing.unpack(hits[i].voxel);
        const std::array<int32_t, 4> coords{int32_t(first_box + box), voxel.x, voxel.y, voxel.z};
        std::memcpy(result.coords + 4 * row, coords.data(), sizeof coords);
        result.offsets[row] = first_hit + i;
        result.points[first_hit + i] = hits[i].point;
        row -= i == begin ? 1 : int64_t{hits[i - 1].voxel != hits[i].voxel};
      }
    }
  }
};

template <class G>
void voxelize(const Voxelize& job) {
  const PointIndex<G> index(job.scene);
  const VoxelPacking packing(job.grid);
  const int64_t threads = threads_for(index.work());
  const int64_t size = greater<int64_t>(1, ceil_div(job.scene.box_count, 2 * tasks_for(threads)));
  const int64_t tasks = ceil_div(job.scene.box_count, size);
  std::vector<Found> found(tasks);
  parallel_workers(tasks, threads, [&](TaskQueue& queue) {
    std::vector<Hit> hits, spare;
    for (int64_t task = 0; queue.pop(task);) {
      const Range boxes = block_of(job.scene.box_count, size, task);
      for (int64_t r = boxes.begin; r < boxes.end; ++r) {
        hits.clear();
        index.search(r, job.grid,
                     [&](int64_t point, Voxel voxel) { hits.push_back({point, packing.pack(voxel)}); });
        sort_hits(hits, spare, packing.bits());
        found[task].append(hits, job.capacity);
      }
    }
  });

  std::vector<int64_t> voxels{0}, hits{0};
  for (const Found& part : found) {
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

// Calls `body(boxes, search)` in parallel, where `search(r, hit)` calls `hit(point)` for the points of box r.
template <class Body>
void search_boxes(const Scene& scene, int64_t more_work, Body&& body) {
  dispatch_real(scene.points.dtype, [&]<class G>() {
    const PointIndex<G> index(scene);
    parallel_blocks(scene.box_count, index.work() + more_work, [&](Range boxes) {
      body(boxes, [&](int64_t r, auto&& hit) {
        index.search(r, {1, 1, 1}, [&](int64_t point, Voxel /*voxel*/) { hit(point); });
      });
    });
  });
}

}  // namespace

template <>
void Voxelize::run<kBackend>() const {
  dispatch_real(scene.points.dtype, [&]<class G>() { voxelize<G>(*this); });
}

template <>
void PointsInBoxes::run<kBackend>() const {
  const int64_t boxes_each = scene.box_samples.run, size = scene.point_count * (all ? boxes_each : 1);
  parallel_blocks(size, size / 4, [&](Range block) {
    std::memset(result + block.begin, all ? 0 : 0xFF, block.size() * sizeof(int32_t));
  });
  search_boxes(scene, 0, [&](Range boxes, auto&& search) {
    for (int64_t r = boxes.begin; r < boxes.end; ++r) {
      const auto box = uint32_t(r % boxes_each);
      if (all) {
        search(r, [&](int64_t point) { result[point * boxes_each + box] = 1; });
        continue;
      }
      search(r, [&](int64_t point) {
        std::atomic_ref lowest(
            reinterpret_cast<uint32_t&>(result[point]));  // Unsigned, so -1 is the highest.
        uint32_t seen = lowest.load(std::memory_order_relaxed);
        while (box < seen && !lowest.compare_exchange_weak(seen, box, std::memory_order_relaxed)) {
        }
      });
    }
  });
}

template <>
void SampleBoxPoints::run<kBackend>() const {
  const int point_bits = int(std::bit_width(uint64_t(scene.point_count)));
  search_boxes(scene, scene.box_count * count, [&](Range boxes, auto&& search) {
    std::vector<Hit> hits, spare;
    for (int64_t r = boxes.begin; r < boxes.end; ++r) {
      hits.clear();
      search(r, [&](int64_t point) { hits.push_back({point, uint64_t(point)}); });
      sort_hits(hits, spare, point_bits);
      int64_t* slots = result + r * count;
      for (int64_t slot = 0, next = 0; slot < count;
           ++slot, next = next + 1 == std::ssize(hits) ? 0 : next + 1) {
        slots[slot] = hits.empty() ? -1 : hits[next].point;
      }
    }
  });
}

}  // namespace regionops
