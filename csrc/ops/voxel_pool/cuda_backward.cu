// The hits are sorted by point, and a thread adds those of a few channels of one point. So that no thread has
// many, a point's whole runs of kFan hits, and spans of kFan runs, are added up beforehand.
#include "cuda/pairs.h"
#include "ops/voxel_pool/cuda_rows.h"

namespace regionops {
namespace {

using namespace cuda;

constexpr int kFan = 32;

// Where a hit's gradient comes from, and among how many it is divided.
struct alignas(16) Source {
  int64_t row, sharers;
};

// Pairs each hit with its point, for sorting. One that the lists name wrongly goes last.
struct KeyHits {
  VoxelPooling job;
  Pairs pairs;
  Source* sources;

  DEVICE void operator()(int64_t hit) const {
    const int64_t point = job.points[hit];
    const int64_t m = job.offsets == nullptr ? hit : partition_point({0, job.voxels}, [&](int64_t at) {
      return job.offsets[at + 1] <= hit;
    });
    const bool sound = m < job.voxels && job.is_sound(m) && job.hits_of(m).holds(hit) &&
                       Range{0, job.point_count}.holds(point);
    pairs.keys[hit] = sound ? point : job.point_count;
    pairs.values[hit] = hit;
    if (sound) sources[hit] = {job.row_of(m), job.reduction == Reduction::mean ? job.hits_of(m).size() : 1};
  }
};

// The groups of kFan that lie wholly in `range`.
DEVICE Range whole_groups(Range range) {
  const int64_t first = (range.begin + kFan - 1) / kFan;
  return {first, greater(first, range.end / kFan)};
}

// What is left of `range` around `groups`.
struct Rest {
  Range range, groups;

  DEVICE int64_t size() const { return range.size() - groups.size() * kFan; }
  DEVICE int64_t operator[](int64_t i) const {
    const int64_t at = range.begin + lesser(i, size() - 1);
    return at < groups.begin * kFan ? at : at + groups.size() * kFan;
  }
};

template <class S, bool Packed>
struct SortedHits {
  using T = Acc<S>;
  static constexpr int kAhead = 4;  // Rows that are loaded together.

  VoxelPooling job;
  Pairs by_point;
  const Source* sources;
  T *runs, *spans;

  DEVICE void add_hits(Rest places, const RowPart<Packed>& part, T (&sums)[kRowWidth]) const {
    DEVICE_KEEP_LOOP
    for (int64_t first = 0; first < places.size(); first += kAhead) {
      S grads[kAhead][kRowWidth];
      uint8_t won[kAhead][kRowWidth];
      int64_t sharers[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const auto hit = int64_t(by_point.values[places[first + i]]);
        const Source source = sources[hit];
        sharers[i] = source.sharers;
        part.load(grads[i], job.pooled.as<const S>() + source.row * job.channels + part.first);
        fill(won[i], uint8_t{1});
        if (job.reduction == Reduction::select)
          part.load(won[i], job.winners + hit * job.channels + part.first);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
#pragma unroll
        for (int r = 0; r < kRowWidth; ++r) {
          const T grad = static_cast<T>(grads[i][r]);
          if (first + i < places.size() && won[i][r] != 0)
            sums[r] += sharers[i] == 1 ? grad : grad / T(sharers[i]);
        }
      }
    }
  }

  DEVICE void add_rows(const T* rows, Rest which, const RowPart<Packed>& part, T (&sums)[kRowWidth]) const {
#pragma unroll 4
    for (int64_t i = 0; i < which.size(); ++i)
      part.add(sums, T(1), rows + which[i] * job.channels + part.first);
  }

  DEVICE bool have_one_point(int64_t first, int64_t count) const {
    return first + count <= job.hits && by_point.keys[first] == by_point.keys[first + count - 1] &&
           by_point.keys[first] < uint64_t(job.point_count);
  }
};

// A block takes some channels of a span, and a thread those of a run.
template <class S, bool Packed>
struct AddRuns {
  using T = Acc<S>;
  static constexpr int kParts = 8, kThreads = kFan * kParts;
  struct Shared {};

  SortedHits<S, Packed> hits;
  int64_t parts;
  Divisor blocks_across;

  DEVICE void operator()(int64_t block, int thread, Shared& /*shared*/) const {
    const auto [span, across] = blocks_across.divide(block);
    const int64_t group = across * kParts + thread % kParts, run = span * kFan + thread / kParts;
    const int64_t channels = hits.job.channels;
    const RowPart<Packed> part(channels, group);
    if (group < parts && hits.have_one_point(run * kFan, kFan)) {
      T sums[kRowWidth] = {};
      hits.add_hits({{run * kFan, (run + 1) * kFan}, {}}, part, sums);
      part.write(hits.runs + run * channels + part.first, sums);
    }
    if (!hits.have_one_point(span * kFan * kFan, kFan * kFan)) return;
    __syncthreads();
    if (group >= parts || thread >= kParts) return;
    T sums[kRowWidth] = {};
    hits.add_rows(hits.runs, {{run, run + kFan}, {}}, part, sums);
    part.write(hits.spans + span * channels + part.first, sums);
  }
};

template <class S, bool Packed>
struct GatherHits {
  SortedHits<S, Packed> hits;
  Divisor parts;
  const int64_t* starts;

  DEVICE void operator()(int64_t i) const {
    const auto [point, group] = parts.divide(i);
    const RowPart<Packed> part(hits.job.channels, group);
    const Range places{starts[point], starts[point + 1]}, runs = whole_groups(places),
                                                          spans = whole_groups(runs);
    Acc<S> sums[kRowWidth] = {};
    hits.add_hits({places, runs}, part, sums);
    if (!runs.empty()) {
      hits.add_rows(hits.runs, {runs, spans}, part, sums);
      hits.add_rows(hits.spans, {spans, {}}, part, sums);
    }
    part.write(hits.job.features.template as<S>() + point * hits.job.channels + part.first, sums);
  }
};

}  // namespace

template <>
void VoxelPoolBackward::run<Backend::cuda>() const {
  const PairBuffer pairs(hits);
  const Workspace<Source> sources(hits);
  for_each_index(hits, KeyHits{*this, pairs.get(), sources.get()});
  const PairBuffer by_point = pairs.sorted(point_count);
  const Workspace<int64_t> starts(point_count + 1);
  for_each_index(point_count + 1, FindStarts{by_point.get().keys, hits, starts.get()});
  const Divisor parts = row_parts(*this);
  dispatch_rows(*this, [&]<class S, bool Packed> {
    const int64_t runs = hits / kFan, across = ceil_div(parts.value(), AddRuns<S, Packed>::kParts);
    const Workspace<Acc<S>> sums((runs + runs / kFan) * channels);
    const SortedHits<S, Packed> sorted{*this, by_point.get(), sources.get(), sums.get(),
                                       sums.get() + runs * channels};
    for_each_block(ceil_div(runs, kFan) * across, AddRuns<S, Packed>{sorted, parts.value(), Divisor(across)});
    for_each_index(point_count * parts.value(), GatherHits<S, Packed>{sorted, parts, starts.get()});
  });
}

}  // namespace regionops
