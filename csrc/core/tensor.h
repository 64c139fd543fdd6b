// Tensors, through LibTorch's stable ABI: their description, allocation and views.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <array>
#include <initializer_list>
#include <iosfwd>
#include <optional>
#include <span>
#include <vector>

#include "core/view.h"

namespace regionops {

using torch::stable::Tensor;
using IntList = std::vector<int64_t>;
using Sizes = std::span<const int64_t>;
using ImageSizes = std::array<int64_t, 4>;

int32_t device_type_of(const Tensor& tensor);
bool is_meta(const Tensor& tensor);
DType dtype_of(const Tensor& tensor);
Sizes sizes_of(const Tensor& tensor);
Sizes strides_of(const Tensor& tensor);

// [N, C, H, W] of a 4-D tensor, or of a 3-D one as a batch of one.
ImageSizes image_sizes(Sizes sizes);

bool is_dense(const Tensor& tensor, bool channels_last);

// Uninitialised, and on the device of `peer`.
Tensor allocate(const Tensor& peer, Sizes sizes, DType dtype, bool channels_last = false);
inline Tensor allocate(const Tensor& peer, std::initializer_list<int64_t> sizes, DType dtype,
                       bool channels_last = false) {
  return allocate(peer, Sizes(sizes.begin(), sizes.size()), dtype, channels_last);
}

void copy(const Tensor& from, const Tensor& to);

// The tensor itself where it already has this form, otherwise a copy that does.
Tensor dense(const Tensor& tensor, DType dtype, bool channels_last = false);
inline Tensor dense(const Tensor& tensor) { return dense(tensor, dtype_of(tensor)); }
// In whichever of the two layouts is nearer to its strides.
Tensor dense_image(const Tensor& tensor);

// Views of dense tensors. Only the `writable` ones may be written: they unshare a lazily cloned tensor.
Buffer buffer_of(const Tensor& tensor);
Buffer writable_buffer_of(const Tensor& tensor);
Image image_in(Buffer buffer, const Tensor& tensor, bool channels_last);
inline Image image_of(const Tensor& tensor) {
  return image_in(buffer_of(tensor), tensor, !tensor.is_contiguous());
}
inline Image writable_image_of(const Tensor& tensor) {
  return image_in(writable_buffer_of(tensor), tensor, !tensor.is_contiguous());
}
inline Buffer buffer_of(const std::optional<Tensor>& tensor) {
  return tensor ? buffer_of(*tensor) : Buffer{};
}

// For messages. They do no work until printed.
struct ListOf {
  Sizes values;
};
struct DTypeOf {
  const Tensor& tensor;
};
struct DeviceOf {
  const Tensor& tensor;
};
inline ListOf shape_of(const Tensor& tensor) { return {sizes_of(tensor)}; }
std::ostream& operator<<(std::ostream& out, ListOf list);
std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, DTypeOf of);
std::ostream& operator<<(std::ostream& out, DeviceOf of);

}  // namespace regionops
