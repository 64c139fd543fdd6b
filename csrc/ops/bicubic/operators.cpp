#include <cmath>

#include "core/checks.h"
#include "core/destination.h"
#include "core/library.h"
#include "ops/bicubic/kernels.h"

namespace regionops {
namespace {

using Scale = std::optional<double>;

struct Filter {
  bool align_corners;
  Scale scales_h, scales_w;
  bool antialias;

  CubicAxis axis(const char* name, int64_t inputs, int64_t outputs, Scale scale) const {
    constexpr double kSmallest = 0x1p-60;
    const double value = scale.value_or(0);
    require(std::isfinite(value) && (value <= 0 || value >= kSmallest), name,
            " must be finite, and at least 2^-60 if positive, but got ", value);
    return {inputs, outputs, align_corners, value, antialias};
  }
};

ImageSizes resized(const ImageSizes& input, const IntList& output_size) {
  const auto [height, width] = per_axis<2>("output_size", output_size, 1);
  check_plane("output_size", height, width, 1);
  return {input[0], input[1], height, width};
}

Tensor resize(const Tensor& source, const ImageSizes& input, const ImageSizes& output, const Filter& filter,
              bool transposed, bool channels_last, const Tensor* out) {
  const CubicAxis y = filter.axis("scales_h", input[2], output[2], filter.scales_h);
  const CubicAxis x = filter.axis("scales_w", input[3], output[3], filter.scales_w);
  Destination result("out", out, {transposed ? input : output, dtype_of(source), channels_last}, {&source});
  const Tensor& target = result.open();
  const Tensor from = dense(source, dtype_of(source), channels_last);
  if (y.changes_nothing() && x.changes_nothing()) {
    copy(from, target);
  } else if (target.numel() > 0) {
    launch(source,
           BicubicResize{image_in(buffer_of(from), from, channels_last),
                         image_in(writable_buffer_of(target), target, channels_last), y, x, transposed});
  }
  return result.close();
}

Tensor forward(const Tensor& input, const IntList& output_size, const Filter& filter, bool channels_last,
               const Tensor* out) {
  const ImageSizes sizes = check_image("input", input);
  return resize(input, sizes, resized(sizes, output_size), filter, false, channels_last, out);
}

Tensor backward(const Tensor& grad_output, const IntList& output_size, const IntList& input_size,
                const Filter& filter, bool channels_last, const Tensor* out) {
  const ImageSizes input = check_image_sizes("input_size", input_size), output = resized(input, output_size);
  check_floating("grad_output", grad_output);
  check_shape("grad_output", grad_output, output);
  return resize(grad_output, input, output, filter, true, channels_last, out);
}

Tensor upsample(const Tensor& input, const IntList& output_size, bool align_corners, Scale h, Scale w,
                bool antialias, bool channels_last) {
  return forward(input, output_size, {align_corners, h, w, antialias}, channels_last, nullptr);
}

void upsample_into(const Tensor& input, const IntList& output_size, bool align_corners, Scale h, Scale w,
                   bool antialias, bool channels_last, const Tensor& out) {
  forward(input, output_size, {align_corners, h, w, antialias}, channels_last, &out);
}

Tensor upsample_backward(const Tensor& grad_output, const IntList& output_size, const IntList& input_size,
                         bool align_corners, Scale h, Scale w, bool antialias, bool channels_last) {
  return backward(grad_output, output_size, input_size, {align_corners, h, w, antialias}, channels_last,
                  nullptr);
}

void upsample_backward_into(const Tensor& grad_output, const IntList& output_size, const IntList& input_size,
                            bool align_corners, Scale h, Scale w, bool antialias, bool channels_last,
                            const Tensor& out) {
  backward(grad_output, output_size, input_size, {align_corners, h, w, antialias}, channels_last, &out);
}

const Library kBicubicOperators =
    Library()
        .add<upsample>(
            "upsample_bicubic2d(Tensor input, SymInt[] output_size, bool align_corners, float? "
            "scales_h=None, "
            "float? scales_w=None, bool antialias=False, bool channels_last=False) -> Tensor")
        .add<upsample_into>(
            "upsample_bicubic2d_into(Tensor input, SymInt[] output_size, bool align_corners, float? "
            "scales_h, "
            "float? scales_w, bool antialias, bool channels_last, Tensor(a!) out) -> ()")
        .add<upsample_backward>(
            "upsample_bicubic2d_backward(Tensor grad_output, SymInt[] output_size, SymInt[] input_size, "
            "bool align_corners, float? scales_h=None, float? scales_w=None, bool antialias=False, "
            "bool channels_last=False) -> Tensor")
        .add<upsample_backward_into>(
            "upsample_bicubic2d_backward_into(Tensor grad_output, SymInt[] output_size, SymInt[] input_size, "
            "bool align_corners, float? scales_h, float? scales_w, bool antialias, bool channels_last, "
            "Tensor(a!) out) -> ()");

}  // namespace
}  // namespace regionops
