#include "cpu/sweep.h"

#include <algorithm>
#include <tuple>

#include "cpu/parallel.h"
#include "cpu/ring.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int64_t kRingBytes =
    16 << 20;  // For each thread. Taller regions are read in place, or added in strips.
constexpr int64_t kPlanesInPlace = 16;    // How many are read at a time.
constexpr int64_t kRegionsAtOnce = 1024;  // Their plans stay in cache from one block of planes to the next.
constexpr int64_t kCachedRegionBytes = 1 << 20;  // A region up to this size is added with all its channels.
constexpr int64_t kChannelsLastBytes = 256;      // Of each pixel, when accumulating a channels-last map.

// The footprints on one image of one level.
struct MapLoad {
  Footprints footprints;
  Range rows, columns;
  int64_t tallest = 0, heights = 0, area = 0, reads = 0;

  explicit MapLoad(Footprints on_map) : footprints(on_map) {
    for (const Footprint& footprint : footprints) {
      rows = rows.hull(footprint.rows);
      columns = columns.hull(footprint.columns);
      tallest = greater(tallest, footprint.rows.size());
      heights += footprint.rows.size();
      area += footprint.rows.size() * footprint.columns.size();
      reads += footprint.reads;
    }
  }
};

// Sorts the footprints, then calls `visit(map, image, load)` for every image of every level.
template <class Visit>
void for_each_map(std::span<const Image> levels, std::span<Footprint> footprints, Visit&& visit) {
  const auto key = [](const Footprint& f) {
    return std::tie(f.level, f.image, f.rows.begin, f.columns.begin, f.region);
  };
  const auto before = [&](const Footprint& a, const Footprint& b) { return key(a) < key(b); };
  if (!std::ranges::is_sorted(footprints, before)) {
    std::ranges::sort(footprints, before);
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

// Visits footprint i, while what the next ones need is fetched.
void visit_one(const Sweep& sweep, const Task& task, size_t i, const Window& window,
               const Sweep::Visit& visit) {
  if (i + 1 < task.footprints.size() && !window.streams && Lookahead::pays_for(sweep.pooled)) {
    const Footprint& next = task.footprints[i + 1];
    Lookahead& ahead = window.ahead->output;
    ahead.restart(sweep.steps);
    const Patch patch{next.pooled_image, task.channels, next.cells};
    ahead.push(sweep.pooled, patch);
    if (sweep.argmax.present()) ahead.push(sweep.argmax, patch);
  }
  if (i + 2 < task.footprints.size()) {
    const std::span<const char> plan = task.footprints[i + 2].plan;
    for (size_t at = 0; at < plan.size(); at += 64) __builtin_prefetch(&plan[at]);
  }
  visit(task.footprints[i], window);
}

template <class T>
void read_task(const Sweep& sweep, const Task& task, Ring<T>& ring, const Sweep::Visit& visit) {
  const bool streams = sweep.can_stream && Streamer::pays_for(sweep.pooled, task.channels.size(),
                                                              task.footprints[0].cells.size());
  if (task.in_place && !task.fetches) {
    Lookaheads ahead;
    Window window = window_in_place(task, sweep.parts, ahead);
    window.streams = streams;
    for (size_t i = 0; i < task.footprints.size(); ++i) visit_one(sweep, task, i, window, visit);
    return;
  }
  ring.start(task, sweep);
  Window window = ring.window();
  window.streams = streams;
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

// Into how many pieces to cut each of `blocks` blocks of channels, for a map with this share of the tasks.
int64_t pieces_for(int64_t tasks, int64_t blocks, int64_t work, int64_t all_work) {
  const double share = double(work) / double(greater<int64_t>(all_work, 1));
  return ceil_div(greater<int64_t>(1, std::llround(share * double(tasks))), blocks);
}

template <class T>
bool stays_in_planes(const Sweep& sweep, int64_t channels) {
  return channels < greater(sweep.least_depth, kLanes<T> / 4);
}

// Whether moving that many pixels to rings costs less than reading the map in place.
template <class T>
bool ring_pays(const Sweep& sweep, const Image& map, const MapLoad& load, int64_t moved) {
  const int64_t channels = map.channels / sweep.parts;
  if (sweep.planar || map.channels_last || stays_in_planes<T>(sweep, channels)) return false;
  return double(moved * kLanes<T>) <=
         sweep.read_cost * double(load.reads) * double(lesser(channels, kLanes<T>));
}

// How deep to make the rings on a map that has this many threads to itself. Depth spreads the cost of a visit
// over more channels, but crowds the caches, and leaves the threads to share rows rather than channels.
template <class T>
int64_t ring_depth(const Sweep& sweep, const Image& map, const MapLoad& load, int64_t threads) {
  const int64_t pixels = load.tallest * map.width * sweep.parts;
  for (const int64_t vectors : {4, 2}) {
    const int64_t strips = ceil_div(threads, ceil_div(map.channels / sweep.parts, vectors * kLanes<T>));
    const bool thin_strips = strips * load.tallest > 2 * map.height;
    if (pixels <= sweep.ring_pixels / (vectors * vectors) && !thin_strips) return vectors * kLanes<T>;
  }
  return kLanes<T>;
}

// A task of the backward owns `depth` channels of `strip` rows.
struct Cut {
  int64_t depth, strip;
  bool in_place;
};

// `strip_for(blocks)` is the rows that keep the threads busy if the channels are that many blocks.
template <class T, class StripFor>
Cut cut_for_sums(const Sweep& sweep, const Image& map, const MapLoad& load, int64_t threads,
                 StripFor strip_for) {
  const int64_t channels = map.channels / sweep.parts,
                padded = sweep.unpadded ? channels : round_up(channels, kLanes<T>);
  const auto rows_that_fit = [&](int64_t depth) {
    return greater<int64_t>(1, kRingBytes / (map.width * sweep.parts * depth * int64_t{sizeof(T)}));
  };
  // Whole pixels are written in the order of memory. Where large regions pile up, parts of them stay in
  // cache.
  const bool holds_sums = map.dtype == kRealDType<T> && padded == channels;
  const bool in_order = map.channels_last && load.area <= 3 * map.pixels();
  const bool small = map.channels_last && sweep.parts == 1 &&
                     load.tallest * load.tallest <= kCachedRegionBytes / (padded * int64_t{sizeof(T)});
  const bool whole = (in_order || small) && load.tallest <= 2 * strip_for(1) &&
                     (holds_sums || load.tallest <= rows_that_fit(padded));
  const int64_t widest = whole               ? padded
                         : map.channels_last ? kChannelsLastBytes / int64_t{sizeof(T)}
                                             : ring_depth<T>(sweep, map, load, threads);
  const bool one_by_one = !sweep.unpadded && !in_order && stays_in_planes<T>(sweep, channels);
  const int64_t depth = one_by_one ? 1 : lesser(widest, padded), strip = strip_for(ceil_div(channels, depth));
  const bool in_place = map.channels_last && holds_sums && depth == channels;
  const bool fits = in_place || load.tallest <= rows_that_fit(depth);
  return {depth, fits ? strip : lesser(strip, rows_that_fit(depth)), in_place};
}

void zero_image(const Image& map, int64_t image) {
  parallel_blocks(map.pixels(), map.pixels() * map.channels / 4,
                  [&](Range pixels) { zero_for_good(map, {image, {0, map.channels}, pixels}); });
}

}  // namespace

template <class T>
void Sweep::read() {
  const int64_t channels = levels[0].channels / parts, all_reads = total_reads(footprints);
  const int64_t threads = threads_for(all_reads * channels);
  std::vector<Task> tasks;
  const auto vectors_in_ring = [&](const Image& map, int64_t rows) {
    return kRingBytes / greater<int64_t>(1, rows * map.width * parts * int64_t{sizeof(Vec<T>)});
  };
  const auto add_tasks = [&](const Image& map, int64_t image, const MapLoad& load) {
    if (load.footprints.empty()) return;
    const int64_t depth =
        lesser(ring_depth<T>(*this, map, load, pieces_for(threads, 1, load.reads, all_reads)),
               round_up(channels, kLanes<T>));
    const int64_t moved = lesser(load.rows.size() * load.columns.size(), load.area * 4) * parts;
    // Every piece starts by filling a ring, which should stay a small part of its work.
    const int64_t refill = greater<int64_t>(1, load.tallest * load.columns.size() * parts);
    const int64_t refills = pieces_for(threads, ceil_div(channels, depth), load.reads, all_reads) - 1;
    const bool worth_a_ring = vectors_in_ring(map, load.tallest) > 0 &&
                              ring_pays<T>(*this, map, load, moved + refills * lesser(refill, moved));
    const int64_t block = map.channels_last ? channels
                          : worth_a_ring    ? depth
                          : planar          ? kPlanarChannels
                                            : kPlanesInPlace;
    const bool dense = planar && load.rows.size() * load.columns.size() <= 4 * load.area;
    const int64_t blocks = ceil_div(channels, block), count = std::ssize(load.footprints);
    const auto among = [&](int64_t tasks) { return pieces_for(tasks, blocks, load.reads, all_reads); };
    const int64_t pieces = worth_a_ring ? clamped((moved + load.reads / 4) / (4 * refill), among(threads),
                                                  among(tasks_for(threads)))
                                        : greater(count / kRegionsAtOnce, among(tasks_for(threads)));
    const int64_t run = ceil_div(count, pieces);
    for (int64_t first = 0; first < count; first += run) {
      for (int64_t b = 0; b < blocks; ++b) {
        tasks.push_back({&map,
                         image,
                         load.footprints.subspan(first, lesser(run, count - first)),
                         block_of(channels, block, b),
                         {0, map.height},
                         depth,
                         !worth_a_ring,
                         (worth_a_ring || dense) && Lookahead::pays_for(map)});
      }
    }
  };
  // A region that no ring holds must not keep the others from one.
  const auto too_tall = std::ranges::partition(footprints, [&](const Footprint& footprint) {
    return vectors_in_ring(levels[footprint.level], footprint.rows.size()) > 0;
  });
  for_each_map(levels, {footprints.begin(), too_tall.begin()}, add_tasks);
  if (!too_tall.empty()) for_each_map(levels, too_tall, add_tasks);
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
    const int64_t work = load.reads + map.pixels() * parts;
    const auto strip_for = [&](int64_t blocks) {
      const auto among = [&](int64_t tasks) {
        return ceil_div(map.height, pieces_for(tasks, blocks, work, all_work));
      };
      // Every strip that a region meets repeats much of its work, which is worth it only to busy a thread.
      const int64_t usual_height = load.heights / greater<int64_t>(std::ssize(load.footprints), 1);
      return clamped(4 * usual_height, among(tasks_for(threads)), among(threads));
    };
    const auto [depth, strip, in_place] =
        cut_for_sums<T>(*this, map, load, pieces_for(threads, 1, work, all_work), strip_for);
    const int64_t blocks = ceil_div(channels, depth);
    const bool sparse = load.area < map.pixels();
    const bool fetches = Lookahead::pays_for(map) && !map.channels_last && !sparse;
    // Zeroing a part of each pixel is slow.
    const bool zeroed = map.channels_last && !in_place && blocks * parts > 1 && sparse;
    if (zeroed) zero_image(map, image);
    for (int64_t b = 0; b < blocks; ++b) {
      for (int64_t s = 0; s * strip < map.height; ++s) {
        const Range rows = block_of(map.height, strip, s);
        const auto starts_at = [&](int64_t y) {
          return std::ranges::partition_point(
              load.footprints, [&](const Footprint& footprint) { return footprint.rows.begin < y; });
        };
        const Footprints near{starts_at(rows.begin - load.tallest), starts_at(rows.end)};
        tasks.push_back({&map, image, near, block_of(channels, depth, b), rows, depth, in_place, fetches,
                         zeroed, sparse});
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
