// An Image with its strides worked out. Kernels spend more on addresses than on arithmetic unless a step is
// one instruction, so steps within a row or a plane are 32-bit.
#pragma once

#include "core/error.h"
#include "core/view.h"
#include "cuda/launch.h"

namespace regionops::cuda {

struct DeviceImage : Buffer {
  int64_t batch = 0, channels = 0, image_stride = 0;
  uint32_t channel_stride = 0, row_stride = 0, pixel_stride = 0;
  int height = 0, width = 0;
  bool channels_last = false;

  DeviceImage() = default;
  DeviceImage(const Image& image)
      : Buffer(image),
        batch(image.batch),
        channels(image.channels),
        image_stride(image.channels * image.pixels()),
        channel_stride(uint32_t(image.channel_stride())),
        row_stride(uint32_t(image.width * image.pixel_stride())),
        pixel_stride(uint32_t(image.pixel_stride())),
        height(int(image.height)),
        width(int(image.width)),
        channels_last(image.channels_last) {
    require(image.numel() == 0 || image.width * image.pixel_stride() <= UINT32_MAX,
            "on CUDA a channels-last row must hold fewer than 2^32 numbers, but got ", image.width, " x ",
            image.channels);
  }

  // `x` may run on into later rows.
  DEVICE int64_t offset(int64_t n, int64_t channel, uint32_t y, uint32_t x) const {
    return int64_t(n * image_stride + channel * channel_stride + uint64_t{y} * row_stride +
                   uint64_t{x} * pixel_stride);
  }

  template <class E>
  DEVICE E* at(int64_t n, int64_t channel, uint32_t y, uint32_t x) const {
    return as<E>() + offset(n, channel, y, x);
  }
};

}  // namespace regionops::cuda
