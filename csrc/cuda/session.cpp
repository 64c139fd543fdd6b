#include "cuda/session.h"

#include <torch/csrc/stable/tensor.h>

#include "core/error.h"

namespace regionops::cuda {
namespace {

thread_local const Session* running = nullptr;

}  // namespace

Session::Session(int32_t device_type, int32_t device)
    : device_type_(device_type), device_(device), stream_(enter_device(device, guard_)) {
  running = this;
}

Session::~Session() { running = nullptr; }

const Session& Session::current() { return *running; }

std::shared_ptr<void> Session::allocate(int64_t bytes) const {
  const int64_t stride = 1;
  AtenTensorHandle handle = nullptr;
  require(aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), device_type_, device_,
                                   &handle) == AOTI_TORCH_SUCCESS,
          "CUDA out of memory. Tried to allocate a workspace of ", bytes, " bytes");
  const auto tensor = std::make_shared<torch::stable::Tensor>(handle);
  return {tensor, tensor->mutable_data_ptr()};
}

}  // namespace regionops::cuda
