// Voxels and points that the lists name wrongly are skipped.
#include <limits>

#include "cuda/channels.h"
#include "ops/voxel_pool/kernels.h"

namespace regionops {
namespace {

using namespace cuda;

constexpr int kWidth = 4;

DEVICE Channels<kWidth> channels_from(const VoxelPooling& job, int64_t channel) {
  return {1, int(lesser<int64_t>(kWidth, job.channels - channel))};
}

// A thread pools a few channels of one voxel.
template <class S>
struct PoolVoxels {
  using T = Acc<S>;
  VoxelPooling job;
  Divisor groups;

  DEVICE void operator()(int64_t i) const {
    const auto [m, group] = groups.divide(i);
    const int64_t channel = group * kWidth;
    const auto channels = channels_from(job, channel);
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

// Pairs each hit with its point, for sorting, and notes its voxel.
struct ListHits {
  VoxelPooling job;
  Pairs pairs;
  int64_t* voxels;

  DEVICE void operator()(int64_t hit) const {
    const int64_t point = job.points[hit];
    const int64_t m = job.offsets == nullptr ? hit : partition_point({0, job.voxels}, [&](int64_t at) {
      return job.offsets[at + 1] <= hit;
    });
    const bool sound = m < job.voxels && job.is_sound(m) && job.hits_of(m).holds(hit) &&
                       Range{0, job.point_count}.holds(point);
    pairs.keys[hit] = sound ? point : job.point_count;
    pairs.values[hit] = hit;
    voxels[hit] = m;
  }
};

// A thread owns a few channels of one point, and adds its hits in their order.
template <class S>
struct GatherHits {
  using T = Acc<S>;
  VoxelPooling job;
  Divisor groups;
  Pairs by_point;
  const int64_t* voxels;

  DEVICE void operator()(int64_t i) const {
    const auto [point, group] = groups.divide(i);
    const auto key = uint64_t(point);
    const int64_t channel = group * kWidth;
    const auto channels = channels_from(job, channel);
    T sums[kWidth] = {};
    int64_t at = partition_point({0, job.hits}, [&](int64_t place) { return by_point.keys[place] < key; });
    for (; at < job.hits && by_point.keys[at] == key; ++at) {
      const auto hit = int64_t(by_point.values[at]);
      const int64_t m = voxels[hit];
      const T count = job.reduction == Reduction::mean ? T(job.hits_of(m).size()) : T(1);
      bool counts[kWidth];
      fill(counts, true);
      if (job.reduction == Reduction::select) {
        channels.read(job.winners + hit * job.channels + channel,
                      [&](int r, uint8_t won) { counts[r] = won != 0; });
      }
      channels.read(job.pooled.as<const S>() + job.row_of(m) * job.channels + channel, [&](int r, S grad) {
        if (counts[r]) sums[r] += static_cast<T>(grad) / count;
      });
    }
    channels.write(job.features.as<S>() + point * job.channels + channel, sums);
  }
};

}  // namespace

template <>
void VoxelPoolForward::run<Backend::cuda>() const {
  if (dense) fill_bytes(pooled.data, 0, rows * channels * size_of(pooled.dtype));
  const Divisor groups(ceil_div(channels, kWidth));
  dispatch_floating(features.dtype, [&]<class S>() {
    for_each_index(voxels * groups.value(), PoolVoxels<S>{*this, groups});
  });
}

template <>
void VoxelPoolBackward::run<Backend::cuda>() const {
  const PairBuffer pairs(hits);
  const Workspace<int64_t> voxel_of_hit(hits);
  for_each_index(hits, ListHits{*this, pairs.get(), voxel_of_hit.get()});
  const PairBuffer by_point = pairs.sorted(point_count);
  const Divisor groups(ceil_div(channels, kWidth));
  dispatch_floating(features.dtype, [&]<class S>() {
    for_each_index(point_count * groups.value(),
                   GatherHits<S>{*this, groups, by_point.get(), voxel_of_hit.get()});
  });
}

}  // namespace regionops
