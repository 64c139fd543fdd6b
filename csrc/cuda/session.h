// The device, stream and allocator of the operator call that is running on this thread.
#pragma once

#include <cstdint>
#include <memory>

namespace regionops::cuda {

class Session {
 public:
  Session(int32_t device_type, int32_t device);
  ~Session();
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  static const Session& current();

  void* stream() const { return stream_; }

  // From PyTorch's allocator, so it may be released as soon as its last kernel is on the stream.
  std::shared_ptr<void> allocate(int64_t bytes) const;

 private:
  int32_t device_type_, device_;
  std::shared_ptr<void> guard_;
  void* stream_ = nullptr;
};

template <class T>
class Workspace {
 public:
  explicit Workspace(int64_t count) : memory_(Session::current().allocate(count * int64_t{sizeof(T)})) {}
  T* get() const { return static_cast<T*>(memory_.get()); }

 private:
  std::shared_ptr<void> memory_;
};

// Makes `device` current until `guard` is released, and returns PyTorch's current stream on it.
void* enter_device(int32_t device, std::shared_ptr<void>& guard);

}  // namespace regionops::cuda
