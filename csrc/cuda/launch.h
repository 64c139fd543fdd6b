// Kernels are structs with a device operator(). A grid takes as many turns as it needs, so nothing limits a
// launch.
#pragma once

#include <bit>

#include "core/portable.h"
#include "cuda/runtime.h"
#include "cuda/stream.h"

#define DEVICE __device__ __forceinline__

namespace regionops::cuda {

inline constexpr int kWarp = 32, kThreads = 256;
inline constexpr int kLeastBlocks =
    2;  // On a multiprocessor. Without a number the assembler spills to fit more.

template <class Kernel>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    each_index(const __grid_constant__ Kernel kernel, int64_t count) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += step) kernel(i);
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, kLeastBlocks)
    each_block(const __grid_constant__ Kernel kernel, int64_t count) {
  __shared__ typename Kernel::Shared shared;
  for (int64_t block = blockIdx.x; block < count; block += gridDim.x) {
    kernel(block, int(threadIdx.x), shared);
    __syncthreads();
  }
}

// Calls `kernel(i)` in one thread for each i in [0, count).
template <class Kernel>
void for_each_index(int64_t count, const Kernel& kernel) {
  if (count > 0)
    start(each_index<Kernel>, lesser(ceil_div(count, kThreads), kMostBlocks), kThreads, false, kernel, count);
}

// Calls `kernel(block, thread, shared)` in Kernel::kThreads threads for each block in [0, count).
template <class Kernel>
void for_each_block(int64_t count, const Kernel& kernel) {
  if (count > 0) start(each_block<Kernel>, lesser(count, kMostBlocks), Kernel::kThreads, true, kernel, count);
}

// Divides by a multiplication wherever the numbers fit 31 bits.
class Divisor {
 public:
  struct Result {
    int64_t quotient, remainder;
  };

  Divisor() = default;
  explicit Divisor(int64_t value) : value_(greater<int64_t>(value, 1)) {
    if (value_ > INT32_MAX) return;
    shift_ = static_cast<uint32_t>(std::bit_width(static_cast<uint32_t>(value_ - 1)));
    magic_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value_) << 32) / value_ + 1);
  }

  HOST_DEVICE int64_t value() const { return value_; }

  // Needs n >= 0.
  DEVICE Result divide(int64_t n) const {
    if ((n | value_) > INT32_MAX) return {n / value_, n % value_};
    const auto small = static_cast<uint32_t>(n), quotient = (__umulhi(small, magic_) + small) >> shift_;
    return {quotient, small - quotient * static_cast<uint32_t>(value_)};
  }

 private:
  int64_t value_ = 1;
  uint32_t magic_ = 1, shift_ = 0;
};

// Lists, in the order of the threads, the values of those that want it. Every thread of the block must call
// `fill`.
template <class Value, int Threads>
struct SharedList {
  int warp_counts[Threads / kWarp];
  Value values[Threads];

  DEVICE int fill(int thread, bool wanted, Value value) {
    const unsigned votes = __ballot_sync(~0U, wanted);
    if (thread % kWarp == 0) warp_counts[thread / kWarp] = __popc(votes);
    __syncthreads();  // Also, everyone is done with the previous list.
    int place = __popc(votes & ((1U << thread % kWarp) - 1)), count = 0;
    for (int warp = 0; warp < Threads / kWarp; ++warp) {
      if (warp < thread / kWarp) place += warp_counts[warp];
      count += warp_counts[warp];
    }
    if (wanted) values[place] = value;
    __syncthreads();
    return count;
  }
};

// Keys and values in workspace.
class PairBuffer {
 public:
  explicit PairBuffer(int64_t count) : count_(count), memory_(2 * count) {}

  Pairs get() const { return {memory_.get(), memory_.get() + count_}; }

  // Stable. No key is above `largest`.
  PairBuffer sorted(uint64_t largest) const {
    PairBuffer result(count_);
    sort_pairs(get(), result.get(), count_, int(std::bit_width(largest)));
    return result;
  }

 private:
  int64_t count_;
  Workspace<uint64_t> memory_;
};

}  // namespace regionops::cuda
