// Cuts a separable operator on whole images into tiles of rows. Rows are numbered through all the planes, which
// lets a tile span several small planes and many threads share one large one.
#pragma once

#include "cpu/parallel.h"
#include "cpu/tiles.h"

namespace regionops::inline CPU_CAPABILITY {

struct RowTiles {
  Image from, to;
  int64_t tile_rows = 1;  // Between the two passes.

  // How many columns of the result a tile has.
  template <class T>
  int64_t tile_width() const {
    constexpr int64_t kNumbers = 512;    // In a row of the wider side.
    constexpr int64_t kLeastPixels = 16;  // Narrower tiles would mostly be overlap.
    const int64_t count = ceil_div(greater(from.width, to.width), greater(kLeastPixels, kNumbers / to.depth()));
    return round_up(ceil_div(to.width, count), to.depth() < kLanes<T> ? kLanes<T> : 1);
  }

  static Matrix at(const Image& image, int64_t row, int64_t column) {
    return {image + (row * image.width + column) * image.depth(), image.width * image.depth()};
  }

  // Calls `body(plane, rows within it)`.
  template <class Body>
  void for_each_plane(Range rows, Body&& body) const {
    for (int64_t plane = rows.begin / to.height; plane * to.height < rows.end; ++plane) {
      const int64_t top = plane * to.height;
      body(plane, Range{greater(rows.begin, top) - top, lesser(rows.end - top, to.height)});
    }
  }

  // Calls `body(rows of the result, Workspace&)`, for a vertical pass that comes first.
  template <class Workspace, class Body>
  void for_each_tile(Body&& body) const {
    in_parallel<Workspace>([&](Range rows, Workspace& workspace) {
      rows.end = lesser(rows.end, rows.begin + tile_rows);
      body(rows, workspace);
      return rows.end;
    });
  }

  // Calls `body(rows of the result, rows of the source, Workspace&)`, for a vertical pass that comes second.
  // `reach(y)` is the rows of a plane that row y of the result reads.
  template <class Workspace, class Reach, class Body>
  void for_each_tile(Reach&& reach, Body&& body) const {
    in_parallel<Workspace>([&](Range rows, Workspace& workspace) {
      Range sources;
      int64_t end = rows.begin, top = end / to.height * from.height, y = end % to.height;
      for (; end < rows.end; ++end) {
        const Range own = reach(y), grown = sources.hull({top + own.begin, top + own.end});
        if (grown.size() > tile_rows && !sources.empty()) break;
        sources = grown;
        if (++y == to.height) y = 0, top += from.height;
      }
      body(Range{rows.begin, end}, sources.empty() ? Range{} : sources, workspace);
      return end;
    });
  }

 private:
  // `step(rows, workspace)` computes the first few of `rows` and returns where it stopped.
  template <class Workspace, class Step>
  void in_parallel(Step&& step) const {
    constexpr int64_t kLeastRows = 8;
    const int64_t rows = to.planes() * to.height, threads = threads_for(from.numel() + to.numel());
    int64_t strip = ceil_div(rows, tasks_for(threads));
    strip = round_up(strip, strip > to.height ? to.height : lesser(tile_rows, kLeastRows));
    parallel_workers(ceil_div(rows, strip), threads, [&](TaskQueue& queue) {
      Workspace workspace;
      for (int64_t task = 0; queue.pop(task);) {
        const Range share = block_of(rows, strip, task);
        for (int64_t row = share.begin; row < share.end;) row = step(Range{row, share.end}, workspace);
      }
    });
  }
};

}  // namespace regionops::inline CPU_CAPABILITY
