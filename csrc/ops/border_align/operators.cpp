#include "core/checks.h"
#include "core/library.h"
#include "ops/border_align/kernels.h"

namespace regionops {
namespace {

// Returns the shape of the pooled tensor.
ImageSizes check_arguments(const char* name, const ImageSizes& map, const Tensor& boxes, int64_t pool_size,
                           const Tensor& peer) {
  require(map[1] % kSides == 0, name, " must have a multiple of 4 channels, a group for each side, but got ",
          map[1]);
  check_floating("boxes", boxes);
  check_shape("boxes", boxes, {map[0], kAnySize, 4}, "[N, K, 4] (x1, y1, x2, y2), with N as in the input");
  check_device("boxes", boxes, peer);
  require(pool_size >= 1 && pool_size <= kMaxSamples, "pool_size must be from 1 to ", kMaxSamples,
          ", but got ", pool_size);
  return {map[0], map[1] / kSides, boxes.size(1), kSides};
}

Tensor checked_argmax(const Tensor& argmax, const ImageSizes& pooled, int64_t pool_size, const Tensor& peer) {
  check_dtype("argmax", argmax, argmax_dtype(pool_size + 1));
  check_shape("argmax", argmax, pooled);
  check_device("argmax", argmax, peer);
  return dense_image(argmax);
}

template <class Kernel>
void run(const Image& map, const Tensor& boxes, int64_t pool_size, Reduction reduction, const Image& pooled,
         const Image& argmax) {
  if (map.numel() == 0) return;
  const Tensor corners = dense(boxes, geometry_dtype(dtype_of(boxes), map.dtype));
  launch(boxes, Kernel{{map, buffer_of(corners), int(pool_size), reduction, pooled, argmax}});
}

ImageSizes check_forward(const Tensor& input, const Tensor& boxes, int64_t pool_size) {
  return check_arguments("input", check_image("input", input), boxes, pool_size, input);
}

Tensor forward(const Tensor& input, const Tensor& boxes, int64_t pool_size, const ImageSizes& sizes,
               bool channels_last, Reduction reduction, const Image& argmax) {
  Tensor output = allocate(input, sizes, dtype_of(input), channels_last);
  const Tensor map = dense_image(input);
  run<BorderAlignForward>(image_of(map), boxes, pool_size, reduction, writable_image_of(output), argmax);
  return output;
}

Tensor border_align(const Tensor& input, const Tensor& boxes, int64_t pool_size, bool channels_last) {
  return forward(input, boxes, pool_size, check_forward(input, boxes, pool_size), channels_last,
                 Reduction::max, {});
}

std::tuple<Tensor, Tensor> border_align_with_argmax(const Tensor& input, const Tensor& boxes,
                                                    int64_t pool_size, bool channels_last) {
  const ImageSizes sizes = check_forward(input, boxes, pool_size);
  const Tensor argmax = allocate(input, sizes, argmax_dtype(pool_size + 1), channels_last);
  return {forward(input, boxes, pool_size, sizes, channels_last, Reduction::max, writable_image_of(argmax)),
          argmax};
}

Tensor border_align_select(const Tensor& input, const Tensor& boxes, int64_t pool_size, bool channels_last,
                           const Tensor& argmax) {
  const ImageSizes sizes = check_forward(input, boxes, pool_size);
  const Tensor winners = checked_argmax(argmax, sizes, pool_size, input);
  return forward(input, boxes, pool_size, sizes, channels_last, Reduction::select, image_of(winners));
}

Tensor border_align_backward(const Tensor& grad_output, const Tensor& boxes, const IntList& input_size,
                             int64_t pool_size, bool channels_last, const Tensor& argmax) {
  const ImageSizes map = check_image_sizes("input_size", input_size);
  const ImageSizes sizes = check_arguments("input_size", map, boxes, pool_size, grad_output);
  const DType dtype = check_floating("grad_output", grad_output);
  check_shape("grad_output", grad_output, sizes);
  const Tensor winners = checked_argmax(argmax, sizes, pool_size, grad_output),
               grad = dense_image(grad_output);
  Tensor grad_input = allocate(grad_output, map, dtype, channels_last);
  run<BorderAlignBackward>(writable_image_of(grad_input), boxes, pool_size, Reduction::select, image_of(grad),
                           image_of(winners));
  return grad_input;
}

const Library kBorderAlignOperators =
    Library()
        .add<border_align>(
            "border_align(Tensor input, Tensor boxes, int pool_size, bool channels_last=False) -> Tensor")
        .add<border_align_with_argmax>(
            "border_align_with_argmax(Tensor input, Tensor boxes, int pool_size, bool channels_last=False) "
            "-> (Tensor, Tensor)")
        .add<border_align_select>(
            "border_align_select(Tensor input, Tensor boxes, int pool_size, bool channels_last, Tensor "
            "argmax) "
            "-> Tensor")
        .add<border_align_backward>(
            "border_align_backward(Tensor grad_output, Tensor boxes, SymInt[] input_size, int pool_size, "
            "bool channels_last, Tensor argmax) -> Tensor");

}  // namespace
}  // namespace regionops
