// Stands in for csrc/cuda/runtime.h, so that the CUDA sources run on the host.
//
// It shows what the kernels compute and, under the sanitizers, stray accesses and races within a block. It
// shows nothing of races between blocks, launch limits, streams or speed.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <functional>

#include "cuda/session.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's own names.
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads, blocks)
#define __shared__ static

struct Coordinate {
  unsigned x;
};

#define threadIdx (Coordinate{current_thread()})
#define blockIdx (Coordinate{current_block()})
unsigned current_thread();
unsigned current_block();

void __syncthreads();
void __syncwarp();
unsigned __ballot_sync(unsigned mask, bool vote);
double shuffle(double value, int distance);

template <class T>
T __shfl_xor_sync(unsigned /*mask*/, T value, int distance) {
  return static_cast<T>(shuffle(value, distance));
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(int bits) { return std::countl_zero(unsigned(bits)); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned>(uint64_t{a} * b >> 32); }

// Integers only: a floating-point atomic does not compile.
template <std::integral T>
T atomicAdd(T* at, T value) {
  return std::atomic_ref(*at).fetch_add(value, std::memory_order_relaxed);
}

template <std::integral T>
void atomicMin(T* at, T value) {
  const std::atomic_ref shared(*at);
  if (value < shared.load(std::memory_order_relaxed)) shared.store(value, std::memory_order_relaxed);
}

template <std::integral T>
void atomicMax(T* at, T value) {
  const std::atomic_ref shared(*at);
  if (value > shared.load(std::memory_order_relaxed)) shared.store(value, std::memory_order_relaxed);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace regionops::cuda {

inline constexpr int64_t kMostBlocks = 37;  // Few, so that work needs several grids.

template <class E>
E* advanced(E* at, uint32_t count) {
  return at + count;
}

template <class Value>
void store_whole(Value* to, const Value& value) {
  *to = value;
}

inline void prefetch(const void* /*at*/) {}

// Blocks, and the threads of each, run in a new order on every launch.
void run_grid(int64_t blocks, int threads, bool has_barriers, const std::function<void()>& thread);

template <class... Args>
void start(void (*kernel)(Args...), int64_t blocks, int threads, bool has_barriers, const Args&... args) {
  static_assert((sizeof(Args) + ...) <= 4096, "the limit on a kernel's parameters");
  run_grid(blocks, threads, has_barriers, [&] { kernel(args...); });
}

}  // namespace regionops::cuda
