// What the threads of a warp, and the warps of a block, work out together.
#pragma once

#include "cuda/launch.h"

namespace regionops::cuda {

// The largest of a warp's values. Every lane must call it.
DEVICE int warp_max(int value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = greater(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

// Likewise their sum, in a fixed order.
template <class T>
DEVICE T warp_sum(T value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

// How many of a warp's `votes` come from lanes before this thread.
DEVICE int votes_before(unsigned votes, int thread) { return __popc(votes & ((1U << thread % kWarp) - 1)); }

// Adds up a count from each warp of a block. Every thread must call `sum`, which begins with a barrier.
template <int Threads>
class WarpCounts {
 public:
  struct Sums {
    int before, total;
  };

  DEVICE Sums sum(int thread, int count) {
    __syncthreads();
    if (thread % kWarp == 0) counts_[thread / kWarp] = count;
    __syncthreads();
    Sums sums{};
#pragma unroll
    for (int warp = 0; warp < Threads / kWarp; ++warp) {
      if (warp < thread / kWarp) sums.before += counts_[warp];
      sums.total += counts_[warp];
    }
    return sums;
  }

 private:
  int counts_[Threads / kWarp];
};

}  // namespace regionops::cuda
