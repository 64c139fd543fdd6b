// What kernels see of a tensor: dense memory that someone else owns.
#pragma once

#include "core/dtype.h"

namespace regionops {

struct Buffer {
  void* data = nullptr;
  DType dtype = DType::other;

  template <class T>
  HOST_DEVICE T* as() const {
    return static_cast<T*>(data);
  }
  HOST_DEVICE Buffer operator+(int64_t elements) const {
    return {as<char>() + elements * size_of(dtype), dtype};
  }
  HOST_DEVICE bool present() const { return dtype != DType::other; }
};

// [batch, channels, height, width], stored in that order or with the channels last.
struct Image : Buffer {
  int64_t batch = 0, channels = 0, height = 0, width = 0;
  bool channels_last = false;  // False where the two orders coincide because there is one channel.

  HOST_DEVICE int64_t pixels() const { return height * width; }
  HOST_DEVICE int64_t numel() const { return batch * channels * pixels(); }
  HOST_DEVICE int64_t channel_stride() const { return channels_last ? 1 : pixels(); }
  HOST_DEVICE int64_t pixel_stride() const { return channels_last ? channels : 1; }
  HOST_DEVICE int64_t offset(int64_t n, int64_t channel, int64_t pixel) const {
    return n * channels * pixels() + channel * channel_stride() + pixel * pixel_stride();
  }

  // The same memory, with the planes of NCHW as the channels of one image.
  Image unbatched() const {
    return channels_last ? *this : Image{*this, 1, batch * channels, height, width, false};
  }

  // Both orders are [planes, height, width, depth] in memory.
  HOST_DEVICE int64_t planes() const { return channels_last ? batch : batch * channels; }
  HOST_DEVICE int64_t depth() const { return pixel_stride(); }
};

// Coordinates within a plane fit an int; offsets between planes are 64-bit.
inline constexpr int64_t kMaxSide = int64_t{1} << 30;
inline constexpr int64_t kMaxPixels = INT32_MAX;

}  // namespace regionops
