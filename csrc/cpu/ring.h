// The rows of a map that the regions of a sweep currently overlap.
#pragma once

#include "cpu/sweep.h"

namespace regionops::inline CPU_CAPABILITY {

using Footprints = std::span<const Footprint>;

struct Task {
  const Image* map;
  int64_t image;
  Footprints footprints;
  Range channels, rows;
  int64_t depth;        // Of a pixel of the ring.
  bool in_place;        // The ring holds nothing, and the map's own rows serve.
  bool fetches;         // Its rows are used densely enough to be fetched as they come up.
  bool zeroed = false;  // The map holds zeros already.
  bool sparse = false;  // Much of the map stays zero.
};

inline Window window_in_place(const Task& task, int64_t parts, Lookaheads& ahead) {
  const Image& map = *task.map;
  const Matrix rows{map + map.offset(task.image, task.channels.begin, 0), map.width * map.pixel_stride()};
  const int64_t part_stride = map.channels / parts * map.channel_stride();
  return {{rows}, map.pixel_stride(), map.channel_stride(), part_stride, task.channels, &ahead, task.rows};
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
    if (!task.in_place) lay_out();
    int64_t pixels = 0;
    for (int64_t y = live_.begin; y < live_.end; ++y) pixels += used(y).size();
    const int64_t bytes = pixels * parts * task.channels.size() * size_of(task.map->dtype);
    const int64_t row_bytes = task.map->width * parts * task.channels.size() * size_of(task.map->dtype);
    rows_ahead_ = clamped<int64_t>(kBytesAhead / row_bytes, 1, kMostRowsAhead);
    ahead_.input.restart(std::ssize(task.footprints) * sweep.steps, bytes + bytes / 4);
  }

  Range rows_of(const Footprint& footprint) const {
    if (!footprint.rows.meets(task_.rows) || footprint.columns.empty()) return {};
    return {greater(footprint.rows.begin, task_.rows.begin), lesser(footprint.rows.end, task_.rows.end)};
  }

  Range live() const { return live_; }
  int64_t tallest() const { return tallest_; }

  Window window() {
    if (task_.in_place) return window_in_place(task_, parts_, ahead_);
    return {
        {tile_of<T>(nullptr, 0), table_}, task_.depth, 1, part_size_, task_.channels, &ahead_, task_.rows};
  }

  void load(int64_t y) {
    expect(y + rows_ahead_);
    if (task_.in_place) return;
    if (task_.channels.size() < task_.depth) clear(y);
    for (int64_t part = 0; part < parts_ && !used(y).empty(); ++part) {
      read_patch(*task_.map, patch(part, y, used(y)), at(part, y), task_.depth);
    }
  }

  void clear(int64_t y) {
    if (task_.in_place && task_.sparse) return flush_zeros({y, y + 1});
    if (task_.in_place) return fill_patch(*task_.map, whole_rows({y, y + 1}), 0);
    for (int64_t part = 0; part < parts_ && !used(y).empty(); ++part) {
      std::memset(at(part, y), 0, used(y).size() * task_.depth * sizeof(T));
    }
  }

  // Writes a whole row of the map.
  void flush(int64_t y) {
    if (task_.in_place) return;
    const Range columns = used(y);
    const int64_t width = task_.map->width;
    const bool streams = !task_.zeroed && Streamer::pays_for(*task_.map, task_.channels.size(), width) &&
                         Streamer::fits(task_.channels.size() * width * size_of(task_.map->dtype));
    if (!streams) expect(y + rows_ahead_);
    for (int64_t part = 0; part < parts_; ++part) {
      streamer_.write(
          streams, *task_.map, patch(part, y, {0, width}), [&](const Image& map, const Patch& row) {
            const auto of_row = [&](int64_t begin, int64_t end) {
              return Patch{row.n, row.channels, {row.pixels.begin + begin, row.pixels.begin + end}};
            };
            if (!columns.empty())
              write_patch(map, of_row(columns.begin, columns.end), at(part, y), task_.depth);
            if (task_.zeroed) return;
            zero_for_good(map, of_row(0, columns.begin));
            zero_for_good(map, of_row(columns.end, width));
          });
    }
  }

  // Writes rows that no footprint touches.
  void flush_zeros(Range rows) {
    if (task_.zeroed) return;
    if (task_.channels.size() == part_channels_) return zero_for_good(*task_.map, whole_rows(rows));
    for (int64_t part = 0; part < parts_; ++part)
      zero_for_good(*task_.map, patch(part, rows.begin, {0, rows.size() * task_.map->width}));
  }

 private:
  static constexpr int64_t kBytesAhead = 48 << 10, kMostRowsAhead = 3;

  void lay_out() {
    // An odd number of vectors, or the pixels of a column would compete for one set of the cache.
    part_size_ = (ceil_div(task_.map->width * task_.depth, kLanes<T>) | 1) * kLanes<T>;
    const int64_t row_size = (parts_ * part_size_ / kLanes<T> | 1) * kLanes<T>;
    T* slots = memory_.get(tallest_ * row_size);
    table_ = pointers_.get(task_.map->height);
    for (int64_t y = live_.begin, slot = 0; y < live_.end; ++y, slot = slot + 1 == tallest_ ? 0 : slot + 1) {
      table_[y] = slots + slot * row_size;
    }
  }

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
    if (!task_.fetches || y >= live_.end) return;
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

  Patch whole_rows(Range rows) const {
    return {
        task_.image, {0, task_.map->channels}, {rows.begin * task_.map->width, rows.end * task_.map->width}};
  }

  Patch patch(int64_t part, int64_t y, Range columns) const {
    const int64_t channel = part * part_channels_, pixel = y * task_.map->width;
    return {task_.image,
            {channel + task_.channels.begin, channel + task_.channels.end},
            {pixel + columns.begin, pixel + columns.end}};
  }

  Task task_{};
  int64_t parts_ = 1, part_channels_ = 0, part_size_ = 0, tallest_ = 0, rows_ahead_ = 0;
  Lookaheads ahead_;
  Streamer streamer_;
  Range live_;
  std::vector<Range> used_;
  Scratch<T> memory_;
  Scratch<void*> pointers_;
  void** table_ = nullptr;
};

}  // namespace regionops::inline CPU_CAPABILITY
