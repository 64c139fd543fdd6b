#include "core/checks.h"
#include "core/destination.h"
#include "core/library.h"
#include "ops/max_pool/kernels.h"

namespace regionops {
namespace {

// The checked geometry of a call.
class Windows {
 public:
  Windows(const char* name, Sizes input, const IntList& kernel_size, const IntList& stride,
          const IntList& padding, const IntList& dilation, bool ceil_mode)
      : dims_(input.size()) {
    require(dims_ == 3 || dims_ == 4, name, " must have shape [C, H, W] or [N, C, H, W], but got ",
            ListOf{input});
    const ImageSizes sizes = check_image_sizes(name, image_sizes(input));
    const auto k = per_axis<2>("kernel_size", kernel_size, 1);
    const auto s = stride.empty() ? k : per_axis<2>("stride", stride, 1);
    const auto p = per_axis<2>("padding", padding, 0), d = per_axis<2>("dilation", dilation, 1);
    const auto axis = [&](size_t a) {
      require(p[a] <= k[a] / 2, "padding must be at most half of kernel_size, but got ", ListOf{padding},
              " and ", ListOf{kernel_size});
      PoolAxis windows{sizes[2 + a], k[a], s[a], p[a], d[a], 0};
      windows.outputs = windows.count_outputs(ceil_mode);
      require(windows.outputs >= 1, "the output would be empty: no window of kernel_size ", ListOf{k},
              ", dilation ", ListOf{d}, " and padding ", ListOf{p}, " fits ", sizes[2], " x ", sizes[3]);
      return windows;
    };
    y = axis(0);
    x = axis(1);
    pooled_ = {sizes[0], sizes[1], y.outputs, x.outputs};
  }

  Sizes pooled() const { return Sizes(pooled_).last(dims_); }

  DType compact_dtype() const {
    require(y.kernel * x.kernel <= INT32_MAX,
            "compact indices need a kernel of fewer than 2^31 taps, but got ", y.kernel, " x ", x.kernel);
    return argmax_dtype(y.kernel * x.kernel);
  }

  void check_indices(const Tensor& indices, const Tensor& peer) const {
    const DType dtype = dtype_of(indices);
    if (dtype != DType::int64) {
      require(dtype == compact_dtype(), "indices must be int64, or ", compact_dtype(),
              " if compact, but got ", DTypeOf{indices});
    }
    check_shape("indices", indices, pooled());
    check_device("indices", indices, peer);
  }

  PoolAxis y{}, x{};

 private:
  size_t dims_;
  ImageSizes pooled_{};
};

// Tensors in the one layout of a call.
struct Layout {
  bool channels_last;

  Tensor conform(const Tensor& tensor) const { return dense(tensor, dtype_of(tensor), channels_last); }
  Image read(const Tensor& tensor) const { return image_in(buffer_of(tensor), tensor, channels_last); }
  Image write(const Tensor& tensor) const {
    return image_in(writable_buffer_of(tensor), tensor, channels_last);
  }
};

Tensor max_pool2d(const Tensor& input, const IntList& kernel_size, const IntList& stride,
                  const IntList& padding, const IntList& dilation, bool ceil_mode, bool channels_last) {
  const Windows windows("input", sizes_of(input), kernel_size, stride, padding, dilation, ceil_mode);
  const Layout layout{channels_last};
  Tensor output = allocate(input, windows.pooled(), check_floating("input", input), channels_last);
  const Tensor source = layout.conform(input);
  if (output.numel() > 0) {
    launch(input, MaxPoolForward{{layout.read(source), layout.write(output), {}, windows.y, windows.x}});
  }
  return output;
}

std::tuple<Tensor, Tensor> with_indices(const Tensor& input, const Windows& windows, bool compact,
                                        Layout layout, const Tensor* out, const Tensor* out_indices) {
  const DType dtype = check_floating("input", input);
  const DType index_dtype = compact ? windows.compact_dtype() : DType::int64;
  Destination values("out", out, {windows.pooled(), dtype, layout.channels_last}, {&input, out_indices});
  Destination indices("indices", out_indices, {windows.pooled(), index_dtype, layout.channels_last},
                      {&input, out});
  const Tensor &pooled = values.open(), &winners = indices.open();
  const Tensor source = layout.conform(input);
  if (pooled.numel() > 0) {
    launch(input, MaxPoolForward{{layout.read(source), layout.write(pooled), layout.write(winners), windows.y,
                                  windows.x}});
  }
  return {values.close(), indices.close()};
}

std::tuple<Tensor, Tensor> max_pool2d_with_indices(const Tensor& input, const IntList& kernel_size,
                                                   const IntList& stride, const IntList& padding,
                                                   const IntList& dilation, bool ceil_mode,
                                                   bool channels_last, bool compact) {
  const Windows windows("input", sizes_of(input), kernel_size, stride, padding, dilation, ceil_mode);
  return with_indices(input, windows, compact, {channels_last}, nullptr, nullptr);
}

void max_pool2d_with_indices_into(const Tensor& input, const IntList& kernel_size, const IntList& stride,
                                  const IntList& padding, const IntList& dilation, bool ceil_mode,
                                  bool channels_last, bool compact, const Tensor& out,
                                  const Tensor& indices) {
  const Windows windows("input", sizes_of(input), kernel_size, stride, padding, dilation, ceil_mode);
  with_indices(input, windows, compact, {channels_last}, &out, &indices);
}

Tensor max_pool2d_select(const Tensor& input, const IntList& kernel_size, const IntList& stride,
                         const IntList& padding, const IntList& dilation, bool ceil_mode, bool channels_last,
                         const Tensor& indices) {
  const Windows windows("input", sizes_of(input), kernel_size, stride, padding, dilation, ceil_mode);
  windows.check_indices(indices, input);
  const Layout layout{channels_last};
  Tensor output = allocate(input, windows.pooled(), check_floating("input", input), channels_last);
  const Tensor source = layout.conform(input), winners = layout.conform(indices);
  if (output.numel() > 0) {
    launch(input, MaxPoolSelect{{layout.read(source), layout.write(output), layout.read(winners), windows.y,
                                 windows.x}});
  }
  return output;
}

Tensor max_pool2d_expand_indices(const Tensor& indices, const IntList& input_size, const IntList& kernel_size,
                                 const IntList& stride, const IntList& padding, const IntList& dilation,
                                 bool ceil_mode, bool channels_last) {
  const Windows windows("input_size", input_size, kernel_size, stride, padding, dilation, ceil_mode);
  windows.check_indices(indices, indices);
  const Layout layout{channels_last};
  Tensor expanded = allocate(indices, windows.pooled(), DType::int64, channels_last);
  const Tensor taps = layout.conform(indices);
  const Image target = layout.write(expanded);
  const Image input{
      {}, target.batch, target.channels, windows.y.inputs, windows.x.inputs, target.channels_last};
  if (target.numel() > 0)
    launch(taps, MaxPoolExpandIndices{{input, target, layout.read(taps), windows.y, windows.x}});
  return expanded;
}

Tensor backward(const Tensor& grad_output, Sizes input_size, const Windows& windows, Layout layout,
                const Tensor& indices, const Tensor* out) {
  const DType dtype = check_floating("grad_output", grad_output);
  check_shape("grad_output", grad_output, windows.pooled());
  windows.check_indices(indices, grad_output);
  Destination result("out", out, {input_size, dtype, layout.channels_last}, {&grad_output, &indices});
  const Tensor& grad_input = result.open();
  const Tensor grad = layout.conform(grad_output), winners = layout.conform(indices);
  if (grad_input.numel() > 0) {
    launch(grad, MaxPoolBackward{{layout.write(grad_input), layout.read(grad), layout.read(winners),
                                  windows.y, windows.x},
                                 out != nullptr});
  }
  return result.close();
}

Tensor max_pool2d_backward(const Tensor& grad_output, const IntList& input_size, const IntList& kernel_size,
                           const IntList& stride, const IntList& padding, const IntList& dilation,
                           bool ceil_mode, bool channels_last, const Tensor& indices) {
  const Windows windows("input_size", input_size, kernel_size, stride, padding, dilation, ceil_mode);
  return backward(grad_output, input_size, windows, {channels_last}, indices, nullptr);
}

void max_pool2d_backward_into(const Tensor& grad_output, const IntList& input_size,
                              const IntList& kernel_size, const IntList& stride, const IntList& padding,
                              const IntList& dilation, bool ceil_mode, bool channels_last,
                              const Tensor& indices, const Tensor& out) {
  const Windows windows("input_size", input_size, kernel_size, stride, padding, dilation, ceil_mode);
  backward(grad_output, input_size, windows, {channels_last}, indices, &out);
}

#define WINDOWS "int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode, "

const Library kMaxPoolOperators =
    Library()
        .add<max_pool2d>("max_pool2d(Tensor input, " WINDOWS "bool channels_last=False) -> Tensor")
        .add<max_pool2d_with_indices>("max_pool2d_with_indices(Tensor input, " WINDOWS
                                      "bool channels_last=False, bool compact=False) -> (Tensor, Tensor)")
        .add<max_pool2d_with_indices_into>(
            "max_pool2d_with_indices_into(Tensor input, " WINDOWS
            "bool channels_last, bool compact, Tensor(a!) out, Tensor(b!) indices) -> ()")
        .add<max_pool2d_select>("max_pool2d_select(Tensor input, " WINDOWS
                                "bool channels_last, Tensor indices) -> Tensor")
        .add<max_pool2d_expand_indices>(
            "max_pool2d_expand_indices(Tensor indices, SymInt[] input_size, " WINDOWS
            "bool channels_last=False) -> Tensor")
        .add<max_pool2d_backward>(
            "max_pool2d_with_indices_backward(Tensor grad_output, SymInt[] input_size, " WINDOWS
            "bool channels_last, Tensor indices) -> Tensor")
        .add<max_pool2d_backward_into>(
            "max_pool2d_with_indices_backward_into(Tensor grad_output, SymInt[] input_size, " WINDOWS
            "bool channels_last, Tensor indices, Tensor(a!) out) -> ()");

}  // namespace
}  // namespace regionops
