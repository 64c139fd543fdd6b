// Where a result goes: a new tensor, or the caller's `out`.
#pragma once

#include "core/tensor.h"

namespace regionops {

class Destination {
 public:
  struct Form {
    Sizes sizes;
    DType dtype;
    bool channels_last;  // For a new or resized tensor.
  };

  // Checks `out`, if there is one, and changes nothing yet. It must not overlap any of `others`,
  // the first of which gives the device.
  Destination(const char* name, const Tensor* out, Form form, std::initializer_list<const Tensor*> others);

  // The dense tensor for a kernel to write. Resizes `out` where its shape is another.
  const Tensor& open();

  // The result, after copying it into an `out` that could not be written directly.
  Tensor close();

 private:
  void check_overlap() const;

  const char* name_;
  const Tensor* out_;
  Form form_;
  std::array<const Tensor*, 3> others_{};
  std::optional<Tensor> written_;
};

}  // namespace regionops
