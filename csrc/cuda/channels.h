// A thread takes a few consecutive channels of one pixel, so that they share its geometry and its loads
// overlap.
#pragma once

#include <cmath>

#include "core/view.h"
#include "cuda/launch.h"

namespace regionops::cuda {

// Channels of one pixel, `stride` apart. Only the first `count` exist.
template <int Width>
struct Channels {
  int64_t stride;
  int count;

  // Calls `use(r, value)` for each channel, with 0 for those that do not exist.
  template <class E, class Use>
  DEVICE void read(const E* from, Use&& use) const {
    if (is_packed(from)) {
#pragma unroll
      for (int first = 0; first < Width; first += kPacked<E>) {
        const Packed<E> packed = *reinterpret_cast<const Packed<E>*>(from + first);
#pragma unroll
        for (int r = 0; r < kPacked<E>; ++r) use(first + r, packed.values[r]);
      }
      return;
    }
#pragma unroll
    for (int r = 0; r < Width; ++r) use(r, r < count ? from[r * stride] : E(0));
  }

  template <class E, class V>
  DEVICE void write(E* to, const V (&values)[Width]) const {
    if (is_packed(to)) {
#pragma unroll
      for (int first = 0; first < Width; first += kPacked<E>) {
        Packed<E> packed;
#pragma unroll
        for (int r = 0; r < kPacked<E>; ++r) packed.values[r] = static_cast<E>(values[first + r]);
        *reinterpret_cast<Packed<E>*>(to + first) = packed;
      }
      return;
    }
#pragma unroll
    for (int r = 0; r < Width; ++r) {
      if (r < count) to[r * stride] = static_cast<E>(values[r]);
    }
  }

  template <class S, class T>
  DEVICE void add(T (&sums)[Width], T weight, const S* from) const {
    read(from, [&](int r, S value) { sums[r] = std::fma(weight, static_cast<T>(value), sums[r]); });
  }

  // Indices, whatever their integer type. -1 is "none".
  template <class V>
  DEVICE void read_indices(Buffer from, V (&values)[Width]) const {
    with_integers(from, [&](const auto* typed) {
      read(typed, [&](int r, auto stored) { values[r] = static_cast<V>(argmax_value(stored)); });
    });
  }

  DEVICE void write_indices(Buffer to, const int (&values)[Width]) const {
    with_integers(to, [&](auto* typed) { write(typed, values); });
  }

 private:
  // Adjacent channels move in accesses of up to 16 bytes.
  template <class E>
  static constexpr int kPacked = lesser<int>(Width, 16 / sizeof(E));

  template <class E>
  struct alignas(kPacked<E> * sizeof(E)) Packed {
    E values[kPacked<E>];
  };

  template <class E>
  DEVICE bool is_packed(const E* at) const {
    return stride == 1 && count == Width && reinterpret_cast<uintptr_t>(at) % sizeof(Packed<E>) == 0;
  }

  template <class Body>
  DEVICE static void with_integers(Buffer buffer, Body&& body) {
    if (buffer.dtype == DType::uint8) return body(buffer.as<uint8_t>());
    if (buffer.dtype == DType::int64) return body(buffer.as<int64_t>());
    buffer.dtype == DType::int32 ? body(buffer.as<int32_t>()) : body(buffer.as<int16_t>());
  }
};

template <int Width>
DEVICE Channels<Width> channels_of(const Image& image, int64_t first, int64_t end) {
  return {image.channel_stride(), int(lesser<int64_t>(Width, end - first))};
}

template <class T, int Width>
DEVICE void fill(T (&values)[Width], T value) {
#pragma unroll
  for (int r = 0; r < Width; ++r) values[r] = value;
}

struct Place {
  int64_t n, channel, pixel, y, x;
};

// Neighbouring threads are neighbours in the memory of the image.
template <class Kernel>
struct EachPixel {
  Kernel kernel;
  Divisor groups, pixels, width;
  bool channels_last;

  DEVICE void operator()(int64_t i) const {
    const auto [outer, inner] = (channels_last ? groups : pixels).divide(i);
    const auto [n, middle] = (channels_last ? pixels : groups).divide(outer);
    const int64_t pixel = channels_last ? middle : inner, group = channels_last ? inner : middle;
    const auto [y, x] = width.divide(pixel);
    kernel(Place{n, group * Kernel::kWidth, pixel, y, x});
  }
};

// Calls `kernel(Place)` for every Kernel::kWidth channels of every pixel.
template <class Kernel>
void for_each_pixel(const Image& image, const Kernel& kernel) {
  const int64_t groups = ceil_div(image.channels, Kernel::kWidth);
  for_each_index(image.batch * groups * image.pixels(),
                 EachPixel<Kernel>{kernel, Divisor(groups), Divisor(image.pixels()), Divisor(image.width),
                                   image.channels_last});
}

// E is any type of the right size.
template <class E>
struct CopyImage {
  static constexpr int kWidth = 32 / sizeof(E);  // A whole sector of memory.
  Image from, to;

  DEVICE void operator()(Place at) const {
    E values[kWidth];
    channels_of<kWidth>(from, at.channel, from.channels)
        .read(from.as<const E>() + from.offset(at.n, at.channel, at.pixel),
              [&](int r, E value) { values[r] = value; });
    channels_of<kWidth>(to, at.channel, to.channels)
        .write(to.as<E>() + to.offset(at.n, at.channel, at.pixel), values);
  }
};

// The image itself if its channels are adjacent already, otherwise a copy in which they are.
class ChannelsLast {
 public:
  explicit ChannelsLast(const Image& image)
      : needed_(image.present() && !image.channels_last && image.channels > 1),
        memory_(needed_ ? image.numel() * size_of(image.dtype) : 0),
        image_(image) {
    if (!needed_) return;
    image_.data = memory_.get();
    image_.channels_last = true;
    constexpr DType kBySize[] = {DType::uint8, DType::int16, DType::int32, DType::int64};
    dispatch_integer(kBySize[std::countr_zero(uint64_t(size_of(image.dtype)))],
                     [&]<class E>() { for_each_pixel(image, CopyImage<E>{image, image_}); });
  }

  const Image& operator*() const { return image_; }

 private:
  bool needed_;
  Workspace<char> memory_;
  Image image_;
};

}  // namespace regionops::cuda
