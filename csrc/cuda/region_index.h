// Finds the regions that touch a tile of a map, always in the same order.
#pragma once

#include <optional>
#include <utility>

#include "cuda/pairs.h"
#include "cuda/warps.h"
#include "geometry/linear.h"

namespace regionops::cuda {

struct Footprint {
  int64_t map;  // Which image of which level, or part of one.
  Reach reach;
};

// A few regions are all looked at. Many are sorted by map, then by top row, then by number.
struct RegionIndex {
  static constexpr int kThreads = 128, kTurns = 8, kCandidates = kThreads * kTurns;

  struct alignas(16) Extent {
    int top, bottom, left, right;
  };

  struct Shared {
    WarpCounts<kThreads> counts;
    uint16_t found[kCandidates];
  };

  // Every `step`th of the regions that were found.
  struct List {
    const uint64_t* order;
    const uint16_t* found;
    int64_t first;
    int step, count;

    DEVICE int64_t operator[](int i) const {
      const int64_t place = first + found[i * step];
      return order != nullptr ? int64_t(order[place]) : place;
    }
  };

  int64_t count, rows;  // No map has more rows.
  Extent* extents;
  // If sorted: the regions' numbers, where each row of each map starts, and the tallest region's height.
  const uint64_t* order;
  int64_t* starts;
  int* tallest;

  // Unsorted, the maps are told apart by stacking their rows.
  DEVICE Extent extent_of(const Footprint& footprint) const {
    const auto [down, along] = footprint.reach;
    const int64_t above = tallest != nullptr ? 0 : footprint.map * rows;
    if (footprint.reach.empty()) return {};
    return {int(above + down.begin), int(above + down.end), int(along.begin), int(along.end)};
  }

  // Calls `visit(List)` in all threads, until it has had its share of the regions that touch `tile`.
  // Returns whether there were any.
  template <class Visit>
  DEVICE bool for_each_list(const Footprint& tile, int share, int shares, int thread, Shared& shared,
                            Visit&& visit) const {
    const Extent own = extent_of(tile);
    Range candidates{0, count};
    if (order != nullptr) {
      const int64_t* of_map = starts + tile.map * rows;
      candidates = {of_map[greater(0, own.top - *tallest + 1)], of_map[own.bottom]};
    }
    bool any = false;
    for (int64_t first = candidates.begin; first < candidates.end; first += kCandidates) {
      const int size = int(lesser<int64_t>(kCandidates, candidates.end - first));
      const int mine = thread / kWarp * kWarp * kTurns + thread % kWarp;
      const Extent* others = extents + first;
      unsigned touches = 0;
      const int turns = lesser(kTurns, (size - (mine - thread % kWarp) + kWarp - 1) / kWarp);
#pragma unroll 4
      for (int turn = 0; turn < turns; ++turn) {
        const int i = mine + turn * kWarp;
        const Extent other = others[lesser(i, size - 1)];
        touches |= unsigned((i < size) & (other.top < own.bottom) & (other.bottom > own.top) &
                            (other.left < own.right) & (other.right > own.left))
                   << turn;
      }
      int in_warp = 0;
      for (int turn = 0; turn < turns; ++turn)
        in_warp += __popc(__ballot_sync(~0U, (touches >> turn & 1) != 0));
      auto [place, total] = shared.counts.sum(thread, in_warp);
      if (total <= share) continue;
      DEVICE_KEEP_LOOP
      for (int turn = 0, end = place + in_warp; place < end; ++turn) {
        const bool found = (touches >> turn & 1) != 0;
        const unsigned votes = __ballot_sync(~0U, found);
        if (found) shared.found[place + votes_before(votes, thread)] = uint16_t(mine + turn * kWarp);
        place += __popc(votes);
      }
      __syncthreads();
      visit(List{order, shared.found + share, first, shares, (total - share + shares - 1) / shares});
      any = true;
    }
    return any;
  }
};

template <class Regions>
struct LocateRegions {
  Regions regions;
  RegionIndex index;
  Pairs pairs;
  int64_t maps;

  DEVICE void operator()(int64_t region) const {
    const Footprint footprint = regions.footprint(region);
    const auto [map, reach] = footprint;
    index.extents[region] = index.extent_of(footprint);
    if (index.tallest == nullptr) return;
    pairs.keys[region] = reach.empty() ? maps * index.rows : map * index.rows + reach.rows.begin;
    pairs.values[region] = region;
    if (!reach.empty()) atomicMax(index.tallest, int(reach.rows.size()));
  }
};

struct ArrangeRegions {
  RegionIndex index;
  const RegionIndex::Extent* unsorted;
  FindStarts find_start;

  DEVICE void operator()(int64_t i) const {
    if (i < index.count) {
      index.extents[i] = unsorted[index.order[i]];
    } else {
      find_start(i - index.count);
    }
  }
};

// `regions.footprint(i)` says what region i can touch.
class IndexedRegions {
 public:
  template <class Regions>
  IndexedRegions(const Regions& regions, int64_t count, int64_t maps, int64_t rows)
      : extents_(count), index_{count, rows, extents_.get(), nullptr, nullptr, nullptr} {
    if (count <= kMostUnsorted && maps * rows <= INT32_MAX) {
      for_each_index(count, LocateRegions<Regions>{regions, index_, {}, maps});
      return;
    }
    const int64_t start_count = maps * rows + 1;
    index_.starts = tables_.emplace(start_count + 1).get();
    index_.tallest = reinterpret_cast<int*>(index_.starts + start_count);
    fill_bytes(index_.tallest, 0, sizeof(int));
    const PairBuffer pairs(count);
    for_each_index(count, LocateRegions<Regions>{regions, index_, pairs.get(), maps});
    const Pairs sorted = sorted_.emplace(pairs.sorted(maps * rows)).get();
    const Workspace<RegionIndex::Extent> unsorted =
        std::exchange(extents_, Workspace<RegionIndex::Extent>(count));
    index_.extents = extents_.get();
    index_.order = sorted.values;
    for_each_index(count + start_count,
                   ArrangeRegions{index_, unsorted.get(), {sorted.keys, count, index_.starts}});
  }

  const RegionIndex& operator*() const { return index_; }

 private:
  static constexpr int64_t kMostUnsorted = 4 * RegionIndex::kCandidates;

  Workspace<RegionIndex::Extent> extents_;
  std::optional<Workspace<int64_t>> tables_;
  std::optional<PairBuffer> sorted_;
  RegionIndex index_;
};

}  // namespace regionops::cuda
