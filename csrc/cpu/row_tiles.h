// Cuts a separable operator on whole images into tiles of rows. Rows are numbered through all the planes,
// which lets a tile span several small planes and many threads share one large one.
#pragma once

#include "cpu/lookahead.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"

namespace regionops::inline CPU_CAPABILITY {

template <class T>
struct TileWorkspace {
  Scratch<T> tile, turned;
  Lookaheads ahead;
};

// While `planes` are computed in that many steps, fetches their results and as many planes after them.
inline void expect_planes(Lookaheads& ahead, const Image& from, const Image& to, Range planes,
                          int64_t steps) {
  constexpr int64_t kMostPixels = 1024;  // The hardware follows larger planes by itself.
  if (!Lookahead::pays_for(from, to) || greater(from.pixels(), to.pixels()) > kMostPixels) return;
  const auto expect = [steps](Lookahead& lookahead, const Image& image, Range some) {
    lookahead.restart(steps);
    lookahead.push(image.unbatched(), {0, some, {0, image.pixels()}});
  };
  expect(ahead.input, from, {planes.end, lesser(planes.end + planes.size(), from.planes())});
  expect(ahead.output, to, planes);
}

struct RowTiles {
  Image from, to;
  int64_t tile_width;                                 // In columns of the result.
  int64_t tile_rows = 1;                              // Between the two passes.
  bool fetches_source = true, fetches_result = true;  // Unless the passes see to that.
  int64_t more_steps = 0;  // Of the Lookaheads in a tile, beside one for each row of the result.

  // Neighbouring tiles both pass over `overlap` columns of the source.
  template <class T>
  static RowTiles between(const Image& from, const Image& to, int64_t overlap) {
    constexpr int64_t kNumbers = 512;  // In a row of the wider side.
    const int64_t least_pixels = 4 * greater<int64_t>(overlap, 4);
    const int64_t count =
        ceil_div(greater(from.width, to.width), greater(least_pixels, kNumbers / to.depth()));
    return {from, to, round_up(ceil_div(to.width, count), to.depth() < kLanes<T> ? kLanes<T> : 1)};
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
      const double ratio = double(from.height) / double(to.height);
      look_ahead(workspace.ahead, rows,
                 {int64_t(double(rows.begin) * ratio), int64_t(double(rows.end) * ratio)});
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
      while (y == 0 && end + to.height <= rows.end && sources.size() + from.height <= tile_rows) {
        sources = sources.hull({top, top + from.height});
        end += to.height, top += from.height;
      }
      for (const bool whole_planes = end > rows.begin; end < rows.end && !whole_planes; ++end) {
        const Range own = reach(y),
                    grown = own.empty() ? sources : sources.hull({top + own.begin, top + own.end});
        if (grown.size() > tile_rows && !sources.empty()) break;
        sources = grown;
        if (++y == to.height) y = 0, top += from.height;
      }
      look_ahead(workspace.ahead, {rows.begin, end}, sources);
      body(Range{rows.begin, end}, sources.empty() ? Range{} : sources, workspace);
      return end;
    });
  }

 private:
  // Asks for the rows that follow these, to come in a step for each row of the result.
  void look_ahead(Lookaheads& ahead, Range rows, Range sources) const {
    if (!Lookahead::pays_for(from, to)) return;
    const auto follow = [&](Lookahead& lookahead, const Image& image, Range current) {
      constexpr int64_t kLeadBytes = 4 << 10, kMostBytes = 256 << 10;
      const int64_t row = image.width * image.depth(), row_bytes = row * size_of(image.dtype);
      if (current.size() * row_bytes > kMostBytes) return;
      const int64_t first = current.end + kLeadBytes / row_bytes;
      lookahead.restart(rows.size() * ceil_div(to.width, tile_width) + more_steps);
      lookahead.push(at(image, first, 0), lesser(current.size(), image.planes() * image.height - first), row);
    };
    // In a much smaller result, most rows may go unread.
    if (fetches_source && from.height <= 4 * to.height) follow(ahead.input, from, sources);
    if (fetches_result) follow(ahead.output, to, rows);
  }

  // `step(rows, workspace)` computes the first few of `rows` and returns where it stopped.
  template <class Workspace, class Step>
  void in_parallel(Step&& step) const {
    constexpr int64_t kLeastRows = 8;
    const int64_t rows = to.planes() * to.height, threads = threads_for(from.numel() + to.numel());
    int64_t strip = ceil_div(rows, tasks_for(threads));
    const int64_t least = clamped<int64_t>(rows / threads, 1, lesser(tile_rows, kLeastRows));
    strip = round_up(strip, strip > to.height ? to.height : least);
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
