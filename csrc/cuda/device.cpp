#include <cuda_runtime_api.h>
#include <torch/csrc/stable/accelerator.h>

#include "core/error.h"
#include "cuda/session.h"

namespace regionops::cuda {

void* enter_device(int32_t device, std::shared_ptr<void>& guard) {
  guard = std::make_shared<torch::stable::accelerator::DeviceGuard>(device);
  // This library has its own copy of the runtime, and a new thread may have no context yet.
  const cudaError_t status = cudaSetDevice(device);
  require(status == cudaSuccess, "CUDA error: ", cudaGetErrorString(status));
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return stream;
}

}  // namespace regionops::cuda
