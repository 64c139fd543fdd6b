// Kernels are structs with a device operator(). Work that is too much for one grid takes several.
#pragma once

#include "core/portable.h"
#include "cuda/runtime.h"
#include "cuda/stream.h"

#define DEVICE __device__ __forceinline__

namespace regionops::cuda {

inline constexpr int kWarp = 32, kThreads = 256;
inline constexpr int64_t kBusyBlocks = 512;  // About as many as a large GPU runs at once.

// How many blocks a multiprocessor must hold, which caps the registers. Without a number the assembler spills
// to fit more.
template <class Kernel>
inline constexpr int kLeastBlocksOf = 2;
template <class Kernel>
  requires requires { Kernel::kLeastBlocks; }
inline constexpr int kLeastBlocksOf<Kernel> = Kernel::kLeastBlocks;

template <class Kernel>
__global__ void __launch_bounds__(kThreads, kLeastBlocksOf<Kernel>)
    each_index(int64_t first_block, const __grid_constant__ Kernel kernel, int64_t count) {
  const int64_t i = (first_block + blockIdx.x) * kThreads + threadIdx.x;
  if (i < count) kernel(i);
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, kLeastBlocksOf<Kernel>)
    each_block(int64_t first_block, const __grid_constant__ Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  kernel(first_block + blockIdx.x, int(threadIdx.x), shared);
}

// Calls `kernel(i)` in one thread for each i in [0, count).
template <class Kernel>
void for_each_index(int64_t count, const Kernel& kernel) {
  const int64_t blocks = ceil_div(count, kThreads);
  for (int64_t first = 0; first < blocks; first += kMostBlocks)
    start(each_index<Kernel>, lesser(blocks - first, kMostBlocks), kThreads, false, first, kernel, count);
}

// Calls `kernel(block, thread, shared)` in Kernel::kThreads threads for each block in [0, count).
template <class Kernel>
void for_each_block(int64_t count, const Kernel& kernel) {
  for (int64_t first = 0; first < count; first += kMostBlocks)
    start(each_block<Kernel>, lesser(count - first, kMostBlocks), Kernel::kThreads, true, first, kernel);
}

}  // namespace regionops::cuda
