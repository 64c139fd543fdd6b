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

template <class... Args>
void start(void (*kernel)(Args...), int64_t blocks, int threads, bool /*has_barriers*/, const Args&... args) {
  kernel<<<static_cast<unsigned>(blocks), threads, 0, stream()>>>(args...);
  check(cudaGetLastError());
}

}  // namespace regionops::cuda
