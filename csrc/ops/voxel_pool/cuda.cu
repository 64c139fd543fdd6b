// Voxels and points that the lists name wrongly are skipped.
#include <limits>

#include "cuda/channels.h"
#include "cuda/pairs.h"
#include "ops/voxel_pool/kernels.h"

namespace regionops {
namespace {

using namespace cuda;

constexpr int kWidth = 4;

template <bool Packed>
DEVICE Channels<kWidth, Packed> channels_from(const VoxelPooling& job, int64_t channel) {
  return {1, int(lesser<int64_t>(kWidth, job.channels - channel))};
}

// Calls `body.template operator()<S, Packed>()`.
template <class Body>
void dispatch(const VoxelPooling& job, Body&& body) {
  const auto address = [](const void* data) { return reinterpret_cast<uintptr_t>(data); };
  const bool aligned =
      (address(job.features.data) | address(job.pooled.data) | address(job.winners)) % 16 == 0;
  dispatch_floating(job.features.dtype, [&]<class S>() {
    dispatch_packing<S>(aligned && job.channels % kWidth == 0,
                        [&]<bool Packed>() { body.template operator()<S, Packed>(); });
  });
}

// A thread pools a few channels of one voxel.
template <class S, bool Packed>
struct PoolVoxels {
  using T = Acc<S>;
  VoxelPooling job;
  Divisor groups;

  DEVICE void operator()(int64_t i) const {
    const auto [m, group] = groups.divide(i);
    const int64_t channel = group * kWidth;
    const auto channels = channels_from<Packed>(job, channel);
    const bool sound = job.is_sound(m), maximum = job.reduction == Reduction::max;
    if (!sound && job.dense) return;
    const Range hits = sound ? job.hits_of(m) : Range{};
    T result[kWidth];
    int64_t winner[kWidth];
    fill(result, maximum ? -std::numeric_limits<T>::infinity() : T(0));
    fill(winner, int64_t{-1});
    for (int64_t hit = hits.begin; hit < hits.end; ++hit) {
      const int64_t point = job.points[hit];
      if (!Range{0, job.point_count}.holds(point)) continue;
      bool counts[kWidth];
      fill(counts, true);
      if (job.reduction == Reduction::select) {
        channels.read(job.winners + hit * job.channels + channel,
                      [&](int r, uint8_t won) { counts[r] = won != 0; });
      }
      channels.read(job.features.as<const S>() + point * job.channels + channel, [&](int r, S stored) {
        const T value = static_cast<T>(stored);
        if (!maximum && counts[r]) result[r] += value;
        if (maximum && value > result[r]) result[r] = value, winner[r] = hit;
      });
    }
#pragma unroll
    for (int r = 0; r < kWidth; ++r) {
      if (maximum && winner[r] < 0) result[r] = 0;
      if (job.reduction == Reduction::mean && hits.size() > 1) result[r] /= T(hits.size());
    }
    channels.write(job.pooled.as<S>() + job.row_of(m) * job.channels + channel, result);
    for (int64_t hit = hits.begin; hit < hits.end && maximum && job.winners != nullptr; ++hit) {
      uint8_t won[kWidth];
#pragma unroll
      for (int r = 0; r < kWidth; ++r) won[r] = winner[r] == hit ? 1 : 0;
      channels.write(job.winners + hit * job.channels + channel, won);
    }
  }
};

// Where a hit's gradient comes from, and among how many it is divided.
struct alignas(16) Source {
  int64_t row, sharers;
};

// Pairs each hit with its point, for sorting.
struct ListHits {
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

// A thread owns a few channels of one point, and adds its hits in their order.
template <class S, bool Packed>
struct GatherHits {
  using T = Acc<S>;
  static constexpr int kAhead = 4;  // Hits that are loaded together.
  VoxelPooling job;
  Divisor groups;
  const uint64_t* by_point;
  const int64_t* starts;
  const Source* sources;

  DEVICE void operator()(int64_t i) const {
    const auto [point, group] = groups.divide(i);
    const int64_t channel = group * kWidth, end = starts[point + 1];
    const auto channels = channels_from<Packed>(job, channel);
    T sums[kWidth] = {};
    for (int64_t first = starts[point]; first < end; first += kAhead) {
      S grads[kAhead][kWidth];
      uint8_t won[kAhead][kWidth];
      int64_t sharers[kAhead];
#pragma unroll
      for (int at = 0; at < kAhead; ++at) {
        const auto hit = int64_t(by_point[lesser(first + at, end - 1)]);
        const Source source = sources[hit];
        sharers[at] = source.sharers;
        channels.load(grads[at], job.pooled.as<const S>() + source.row * job.channels + channel);
        fill(won[at], uint8_t{1});
        if (job.reduction == Reduction::select)
          channels.load(won[at], job.winners + hit * job.channels + channel);
      }
#pragma unroll
      for (int at = 0; at < kAhead; ++at) {
#pragma unroll
        for (int r = 0; r < kWidth; ++r) {
          const T grad = static_cast<T>(grads[at][r]);
          if (first + at < end && won[at][r] != 0) sums[r] += sharers[at] == 1 ? grad : grad / T(sharers[at]);
        }
      }
    }
    channels.write(job.features.as<S>() + point * job.channels + channel, sums);
  }
};

}  // namespace

template <>
void VoxelPoolForward::run<Backend::cuda>() const {
  if (dense) fill_bytes(pooled.data, 0, rows * channels * size_of(pooled.dtype));
  const Divisor groups(ceil_div(channels, kWidth));
  dispatch(*this, [&]<class S, bool Packed>() {
    for_each_index(voxels * groups.value(), PoolVoxels<S, Packed>{*this, groups});
  });
}

template <>
void VoxelPoolBackward::run<Backend::cuda>() const {
  const PairBuffer pairs(hits);
  const Workspace<Source> sources(hits);
  for_each_index(hits, ListHits{*this, pairs.get(), sources.get()});
  const PairBuffer by_point = pairs.sorted(point_count);
  const Workspace<int64_t> starts(point_count + 1);
  for_each_index(point_count + 1, FindStarts{by_point.get().keys, hits, starts.get()});
  const Divisor groups(ceil_div(channels, kWidth));
  dispatch(*this, [&]<class S, bool Packed>() {
    for_each_index(point_count * groups.value(),
                   GatherHits<S, Packed>{*this, groups, by_point.get().values, starts.get(), sources.get()});
  });
}

}  // namespace regionops
