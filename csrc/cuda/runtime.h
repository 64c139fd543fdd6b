// The only header that needs nvcc. The tests put another in its place to run the kernels on the host.
#pragma once

#include <cuda_runtime.h>

#include "core/error.h"
#include "cuda/session.h"

namespace regionops::cuda {

inline constexpr int64_t kMostBlocks = INT32_MAX;

inline cudaStream_t stream() { return static_cast<cudaStream_t>(Session::current().stream()); }

inline void check(cudaError_t status) {
  require(status == cudaSuccess, "CUDA error: ", cudaGetErrorString(status));
}

// `at + count`, in global memory. It is opaque, or the compiler would work out each address from the start.
template <class E>
__device__ __forceinline__ E* advanced(E* at, uint32_t count) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(at) : "r"(count), "n"(int{sizeof(E)}));
  __builtin_assume(__isGlobal(at));
  return at;
}

// To global memory in one access, which the compiler is otherwise free to split.
template <class Value>
__device__ __forceinline__ void store_whole(Value* to, const Value& value) {
  const auto store = [&]<class Bits>(Bits bits) {
    memcpy(&bits, &value, sizeof bits);
    __stwb(reinterpret_cast<Bits*>(to), bits);
  };
  static_assert(sizeof value <= 16);
  if constexpr (sizeof value == 16) store(uint4{});
  if constexpr (sizeof value == 8) store(uint2{});
  if constexpr (sizeof value == 4) store(unsigned{});
  if constexpr (sizeof value < 4) *to = value;
}

__device__ __forceinline__ void prefetch(const void* at) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(at));
}

template <class... Args>
void start(void (*kernel)(Args...), int64_t blocks, int threads, bool /*has_barriers*/, const Args&... args) {
  kernel<<<static_cast<unsigned>(blocks), threads, 0, stream()>>>(args...);
  check(cudaGetLastError());
}

}  // namespace regionops::cuda
