#include "cpu/sweep.h"

#include <algorithm>
#include <tuple>

#include "cpu/parallel.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int64_t kRingBytes =
    16 << 20;  // For each thread. Taller regions are read in place, or added in strips.
constexpr int64_t kRowsAhead = 3;
constexpr int64_t kPlanesAtOnce = 16;        // When reading NCHW in place.
constexpr int64_t kChannelsLastBytes = 256;  // Of each pixel, when accumulating a channels-last map.

using Footprints = std::span<const Footprint>;

struct Task {
  const Image* map;
  int64_t image;
  Footprints footprints;
  Range channels, rows;
  int64_t depth;  // Of the ring; 0 to read in place.
  bool streams;   // Whether its rows are used densely enough to be fetched as they come up.
};

// The footprints on one image of one level.
struct MapLoad {
  Footprints footprints;
  Range rows, columns;
  int64_t tallest = 0, area = 0, reads = 0;

  explicit MapLoad(Footprints on_map) : footprints(on_map) {
    for (const Footprint& footprint : footprints) {
      rows = rows.hull(footprint.rows);
      columns = columns.hull(footprint.columns);
      tallest = greater(tallest, footprint.rows.size());
      area += footprint.rows.size() * footprint.columns.size();
      reads += footprint.reads;
    }
  }
};

// Sorts the footprints, then calls `visit(map, image, load)` for every image of every level.
template <class Visit>
void for_each_map(std::span<const Image> levels, std::vector<Footprint>& footprints, Visit&& visit) {
  const auto key = [](const Footprint& f) { return std::tie(f.level, f.image, f.rows.begin, f.region); };
  const auto before = [&](const Footprint& a, const Footprint& b) { return key(a) < key(b); };
  if (!std::is_sorted(footprints.begin(), footprints.end(), before)) {
    std::sort(footprints.begin(), footprints.end(), before);
  }
  const Footprint *next = footprints.data(), *end = next + footprints.size();
  for (int64_t level = 0; level < std::ssize(levels); ++level) {
    for (int64_t image = 0; image < levels[level].batch; ++image) {
      const Footprint* first = next;
      while (next != end && next->level == level && next->image == image) ++next;
      visit(levels[level], image, MapLoad({first, next}));
    }
  }
}

int64_t total_reads(Footprints footprints) {
  int64_t reads = 0;
  for (const Footprint& footprint : footprints) reads += footprint.reads;
  return reads;
}

// The rows of one task. Only the columns that some footprint covers are ever moved.
template <class T>
class Ring {
 public:
  void start(const Task& task, const Sweep& sweep) {
    const int64_t parts = sweep.parts;
    const bool same_rows = task.footprints.data() == task_.footprints.data() &&
                           task.footprints.size() == task_.footprints.size() &&
                           task.rows.begin == task_.rows.begin && task.rows.end == task_.rows.end &&
                           task.map == task_.map;
    task_ = task;
    parts_ = parts;
    part_channels_ = task.map->channels / parts;
    if (!same_rows) survey();
    // An odd number of vectors, or the pixels of a column would compete for one set of the cache.
    part_size_ = (ceil_div(task.map->width * task.depth, kLanes<T>) | 1) * kLanes<T>;
    const int64_t row_size = (parts * part_size_ / kLanes<T> | 1) * kLanes<T>;
    T* slots = memory_.get(tallest_ * row_size);
    table_ = pointers_.get(task.map->height);
    for (int64_t y = live_.begin, slot = 0; y < live_.end; ++y, slot = slot + 1 == tallest_ ? 0 : slot + 1) {
      table_[y] = slots + slot * row_size;
    }
    int64_t pixels = 0;
    for (int64_t y = live_.begin; y < live_.end; ++y) pixels += used(y).size();
    const int64_t bytes = pixels * parts * task.channels.size() * size_of(task.map->dtype);
    ahead_.input.clear();
    ahead_.input.set_pace(bytes + bytes / 4, std::ssize(task.footprints) * sweep.steps);
  }

  Range rows_of(const Footprint& footprint) const {
    if (!footprint.rows.meets(task_.rows) || footprint.columns.empty()) return {};
    return {greater(footprint.rows.begin, task_.rows.begin), lesser(footprint.rows.end, task_.rows.end)};
  }

  Range live() const { return live_; }
  int64_t tallest() const { return tallest_; }

  Lookaheads& ahead() { return ahead_; }

  Window window() {
    return {
        {tile_of<T>(nullptr, 0), table_}, task_.depth, 1, part_size_, task_.channels, &ahead_, task_.rows};
  }

  void load(int64_t y) {
    expect(y + kRowsAhead);
    if (task_.depth == 0) return;
    if (task_.channels.size() < task_.depth) clear(y);
    for (int64_t part = 0; part < parts_ && !used(y).empty(); ++part) {
      read_patch(*task_.map, patch(part, y, used(y)), at(part, y), task_.depth);
    }
  }

  void clear(int64_t y) {
    for (int64_t part = 0; part < parts_ && !used(y).empty(); ++part) {
      std::memset(at(part, y), 0, used(y).size() * task_.depth * sizeof(T));
    }
  }

  // Writes a whole row of the map.
  void flush(int64_t y) {
    expect(y + kRowsAhead);
    const Range columns = used(y);
    for (int64_t part = 0; part < parts_; ++part) {
      fill_patch(*task_.map, patch(part, y, {0, columns.begin}), 0);
      if (!columns.empty()) write_patch(*task_.map, patch(part, y, columns), at(part, y), task_.depth);
      fill_patch(*task_.map, patch(part, y, {columns.end, task_.map->width}), 0);
    }
  }

  // Writes rows that no footprint touches.
  void flush_zeros(Range rows) {
    for (int64_t part = 0; part < parts_; ++part) {
      fill_patch(*task_.map, patch(part, rows.begin, {0, rows.size() * task_.map->width}), 0);
    }
  }

 private:
  void survey() {
    live_ = {};
    tallest_ = 0;
    for (const Footprint& footprint : task_.footprints) {
      live_ = live_.hull(rows_of(footprint));
      tallest_ = greater(tallest_, rows_of(footprint).size());
    }
    used_.assign(live_.size(), Range{task_.map->width, 0});
    for (const Footprint& footprint : task_.footprints) {
      const Range rows = rows_of(footprint);
      for (int64_t y = rows.begin; y < rows.end; ++y) {
        Range& used = used_[y - live_.begin];
        used = {lesser(used.begin, footprint.columns.begin), greater(used.end, footprint.columns.end)};
      }
    }
  }

  void expect(int64_t y) {
    if (!task_.streams || y >= live_.end) return;
    for (int64_t part = 0; part < parts_; ++part) ahead_.input.push(*task_.map, patch(part, y, used(y)));
  }

  Range used(int64_t y) const {
    const Range columns = used_[y - live_.begin];
    if (columns.empty()) return {};
    return {columns.begin / kLanes<T> * kLanes<T>,
            lesser(round_up(columns.end, kLanes<T>), task_.map->width)};
  }

  T* at(int64_t part, int64_t y) const {
    return static_cast<T*>(table_[y]) + part * part_size_ + used(y).begin * task_.depth;
  }

  Patch patch(int64_t part, int64_t y, Range columns) const {
    const int64_t channel = part * part_channels_, pixel = y * task_.map->width;
    return {task_.image,
            {channel + task_.channels.begin, channel + task_.channels.end},
            {pixel + columns.begin, pixel + columns.end}};
  }

  Task task_{};
  int64_t parts_ = 1, part_channels_ = 0, part_size_ = 0, tallest_ = 0;
  Lookaheads ahead_;
  Range live_;
  std::vector<Range> used_;
  Scratch<T> memory_;
  Scratch<void*> pointers_;
  void** table_ = nullptr;
};

Window window_in_place(const Task& task, int64_t parts, Lookaheads& ahead) {
  const Image& map = *task.map;
  const Matrix rows{map + map.offset(task.image, task.channels.begin, 0), map.width * map.pixel_stride()};
  const int64_t part_stride = map.channels / parts * map.channel_stride();
  return {{rows}, map.pixel_stride(), map.channel_stride(), part_stride, task.channels, &ahead, {}};
}

// Visits footprint i, while the pooled pixels of the next are fetched.
void visit_one(const Sweep& sweep, const Task& task, size_t i, const Window& window,
               const Sweep::Visit& visit) {
  if (i + 1 < task.footprints.size() && Lookahead::pays_for(sweep.pooled)) {
    const Footprint& next = task.footprints[i + 1];
    Lookahead& ahead = window.ahead->output;
    ahead.clear();
    const Patch patch{next.pooled_image, task.channels, next.cells};
    int64_t bytes = ahead.push(sweep.pooled, patch);
    if (sweep.argmax.present()) bytes += ahead.push(sweep.argmax, patch);
    ahead.set_pace(bytes, sweep.steps);
  }
  visit(task.footprints[i], window);
}

template <class T>
void read_task(const Sweep& sweep, const Task& task, Ring<T>& ring, const Sweep::Visit& visit) {
  if (task.depth == 0 && !task.streams) {
    Lookaheads ahead;
    const Window window = window_in_place(task, sweep.parts, ahead);
    for (size_t i = 0; i < task.footprints.size(); ++i) visit_one(sweep, task, i, window, visit);
    return;
  }
  ring.start(task, sweep);
  const Window window = task.depth > 0 ? ring.window() : window_in_place(task, sweep.parts, ring.ahead());
  int64_t loaded = 0;
  for (size_t i = 0; i < task.footprints.size(); ++i) {
    // Keeping the ring full paces the loads evenly.
    const Range rows = ring.rows_of(task.footprints[i]);
    const int64_t end = rows.empty() ? 0 : lesser(rows.begin + ring.tallest(), ring.live().end);
    for (loaded = greater(loaded, rows.begin); loaded < end; ++loaded) ring.load(loaded);
    visit_one(sweep, task, i, window, visit);
  }
}

template <class T>
void accumulate_task(const Sweep& sweep, const Task& task, Ring<T>& ring, const Sweep::Visit& visit) {
  ring.start(task, sweep);
  const Window window = ring.window();
  Range open{task.rows.begin, task.rows.begin};
  const auto close_before = [&](int64_t y) {
    for (; open.begin < lesser(y, open.end); ++open.begin) ring.flush(open.begin);
    if (open.begin >= y) return;
    ring.flush_zeros({open.begin, y});
    open = {y, y};
  };
  for (size_t i = 0; i < task.footprints.size(); ++i) {
    const Range rows = ring.rows_of(task.footprints[i]);
    if (rows.empty()) continue;
    close_before(rows.begin);
    for (; open.end < rows.end; ++open.end) ring.clear(open.end);
    visit_one(sweep, task, i, window, visit);
  }
  close_before(task.rows.end);
}

template <class T, class Run>
void run_tasks(const Sweep& sweep, const std::vector<Task>& tasks, int64_t threads, Run run) {
  parallel_workers(std::ssize(tasks), threads, [&](TaskQueue& queue) {
    Ring<T> ring;
    const Sweep::Visit visit = sweep.make_visitor();
    for (int64_t task = 0; queue.pop(task);) run(sweep, tasks[task], ring, visit);
  });
}

// Into how many pieces to cut each of `blocks` blocks of channels, for a map with this share of all the work.
int64_t pieces_for(int64_t threads, int64_t blocks, int64_t work, int64_t all_work) {
  const double share = double(work) / double(greater<int64_t>(all_work, 1));
  return ceil_div(greater<int64_t>(1, std::llround(share * double(tasks_for(threads)))), blocks);
}

}  // namespace

template <class T>
void Sweep::read() {
  const int64_t channels = levels[0].channels / parts, all_reads = total_reads(footprints);
  const int64_t threads = threads_for(all_reads * channels);
  std::vector<Task> tasks;
  for_each_map(levels, footprints, [&](const Image& map, int64_t image, const MapLoad& load) {
    if (load.footprints.empty()) return;
    const int64_t depth = lesser(vectors * kLanes<T>, round_up(channels, kLanes<T>));
    const int64_t moved = lesser(load.rows.size() * load.columns.size(), load.area * 4) * parts;
    const bool worth_a_ring = !planar && !map.channels_last && channels >= kLanes<T> / 4 &&
                              double(moved) <= read_cost * double(load.reads) &&
                              load.tallest * map.width * parts * depth * int64_t{sizeof(T)} <= kRingBytes;
    const int64_t block = map.channels_last ? channels
                          : worth_a_ring    ? depth
                          : planar          ? kPlanarChannels
                                            : kPlanesAtOnce;
    const bool dense = planar && load.rows.size() * load.columns.size() <= 4 * load.area;
    const int64_t blocks = ceil_div(channels, block), count = std::ssize(load.footprints);
    const int64_t run = ceil_div(count, pieces_for(threads, blocks, load.reads, all_reads));
    for (int64_t b = 0; b < blocks; ++b) {
      for (int64_t first = 0; first < count; first += run) {
        tasks.push_back({&map,
                         image,
                         load.footprints.subspan(first, lesser(run, count - first)),
                         block_of(channels, block, b),
                         {0, map.height},
                         worth_a_ring ? depth : 0,
                         (worth_a_ring || dense) && Lookahead::pays_for(map)});
      }
    }
  });
  run_tasks<T>(*this, tasks, threads, read_task<T>);
}

template <class T>
void Sweep::accumulate() {
  const int64_t channels = levels[0].channels / parts;
  int64_t all_work = total_reads(footprints);
  for (const Image& map : levels) all_work += map.batch * map.pixels() * parts;
  const int64_t threads = threads_for(all_work * channels);
  std::vector<Task> tasks;
  for_each_map(levels, footprints, [&](const Image& map, int64_t image, const MapLoad& load) {
    const int64_t widest = map.channels_last ? kChannelsLastBytes / int64_t{sizeof(T)} : vectors * kLanes<T>;
    const int64_t depth = channels <= greater(kLanes<T> / 4 - 1, single_planes)
                              ? 1
                              : lesser(widest, round_up(channels, kLanes<T>));
    const int64_t blocks = ceil_div(channels, depth);
    const int64_t fitting =
        greater<int64_t>(1, kRingBytes / (map.width * parts * depth * int64_t{sizeof(T)}));
    int64_t strip =
        ceil_div(map.height, pieces_for(threads, blocks, load.reads + map.pixels() * parts, all_work));
    if (load.tallest > fitting) strip = lesser(strip, fitting);
    for (int64_t b = 0; b < blocks; ++b) {
      for (int64_t s = 0; s * strip < map.height; ++s) {
        const Range rows = block_of(map.height, strip, s);
        const auto starts_at = [&](int64_t y) {
          return std::partition_point(load.footprints.begin(), load.footprints.end(),
                                      [&](const Footprint& footprint) { return footprint.rows.begin < y; });
        };
        const Footprints near{starts_at(rows.begin - load.tallest), starts_at(rows.end)};
        tasks.push_back(
            {&map, image, near, block_of(channels, depth, b), rows, depth, Lookahead::pays_for(map)});
      }
    }
  });
  run_tasks<T>(*this, tasks, threads, accumulate_task<T>);
}

template void Sweep::read<float>();
template void Sweep::read<double>();
template void Sweep::accumulate<float>();
template void Sweep::accumulate<double>();

}  // namespace regionops::inline CPU_CAPABILITY
