#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace regionops {

// Uninitialised memory on a cache line, which grows on demand and then forgets its contents.
template <class T>
class Scratch {
 public:
  T* get(int64_t count) {
    if (count > capacity_) {
      data_.reset();
      capacity_ = count + capacity_ / 2;
      data_.reset(static_cast<T*>(::operator new(capacity_ * sizeof(T), kAlignment)));
    }
    return data_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Release {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<T, Release> data_;
  int64_t capacity_ = 0;
};

}  // namespace regionops
