#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/runtime.h"
#include "cuda/stream.h"

namespace regionops::cuda {
namespace {

// CUB is asked once how much room it needs, then run.
template <class Call>
void with_room(Call&& call) {
  size_t bytes = 0;
  check(call(nullptr, bytes));
  const Workspace<char> room(static_cast<int64_t>(bytes) + 1);
  check(call(room.get(), bytes));
}

}  // namespace

void fill_bytes(void* data, int byte, int64_t count) {
  if (count > 0) check(cudaMemsetAsync(data, byte, count, stream()));
}

void read_back(void* to, const void* from, int64_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream()));
  check(cudaStreamSynchronize(stream()));
}

void sort_pairs(Pairs from, Pairs to, int64_t count, int bits) {
  if (count == 0) return;
  with_room([&](void* room, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(room, bytes, from.keys, to.keys, from.values, to.values, count, 0,
                                           bits > 0 ? bits : 1, stream());
  });
}

void exclusive_sum(Counter* values, int64_t count) {
  if (count == 0) return;
  with_room([&](void* room, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(room, bytes, values, values, count, stream());
  });
}

}  // namespace regionops::cuda
