#include <cmath>

#include "core/checks.h"
#include "core/library.h"
#include "ops/roi_align/kernels.h"

namespace regionops {
namespace {

using Tensors = std::vector<Tensor>;
using Scales = std::span<const double>;

// The arguments that forward and backward share.
struct Boxes {
  const Tensor& rois;
  const Tensor* levels;
  Scales scales;
  RoiForm form;
  int64_t sampling_ratio;
  bool aligned;
};

void check_rois(const Tensor& rois, RoiForm form) {
  check_floating("rois", rois);
  check_shape(
      "rois", rois, {kAnySize, roi_columns(form)},
      form == RoiForm::corners ? "[K, 5] (image, x1, y1, x2, y2)" : "[K, 6] (image, cx, cy, w, h, angle)");
}

void check_boxes(const Boxes& boxes, const Tensor& peer, size_t maps) {
  check_rois(boxes.rois, boxes.form);
  check_device("rois", boxes.rois, peer);
  require(boxes.sampling_ratio <= kMaxSamples, "sampling_ratio must be at most ", kMaxSamples, ", but got ",
          boxes.sampling_ratio);
  require(maps >= 1 && maps <= kMaxLevels, "there must be 1 to ", kMaxLevels, " feature maps, but got ",
          maps);
  require(boxes.scales.size() == maps, "scales must have one entry for each of the ", maps,
          " feature maps, but got ", boxes.scales.size());
  for (const double scale : boxes.scales) {
    require(std::isfinite(scale), boxes.levels != nullptr ? "scales" : "spatial_scale",
            " must be finite, but got ", scale);
  }
  if (boxes.levels == nullptr) return;
  check_integer("levels", *boxes.levels);
  check_shape("levels", *boxes.levels, {boxes.rois.size(0)}, "[K], a level for each box");
  check_device("levels", *boxes.levels, peer);
}

DType sample_number_dtype(int64_t sampling_ratio, const ImageSizes& map) {
  if (sampling_ratio > 0) return argmax_dtype(sampling_ratio * sampling_ratio);
  const int64_t most = BinAxis<float>::most_visited(map[2] + 1) * BinAxis<float>::most_visited(map[3] + 1);
  require(most <= INT32_MAX,
          "with adaptive sampling the maximum takes maps of up to about 2^30 pixels, but got ", map[2], " x ",
          map[3]);
  return DType::int32;
}

Tensor checked_argmax(const Tensor& argmax, const Tensor& peer, Sizes pooled, int64_t sampling_ratio,
                      const ImageSizes& map) {
  check_dtype("argmax", argmax, sample_number_dtype(sampling_ratio, map));
  check_shape("argmax", argmax, pooled);
  check_device("argmax", argmax, peer);
  return dense_image(argmax);
}

template <class Kernel>
void run(const Boxes& boxes, const std::vector<Image>& maps, Reduction reduction, const Image& pooled,
         const Image& argmax) {
  const Tensor rois = dense(boxes.rois, geometry_dtype(dtype_of(boxes.rois), pooled.dtype));
  const auto levels =
      boxes.levels != nullptr ? std::optional(dense(*boxes.levels, DType::int64)) : std::nullopt;
  const RoiSampling sampling{boxes.form, int(pooled.height), int(pooled.width),
                             int(greater<int64_t>(boxes.sampling_ratio, 0)), boxes.aligned};
  const auto* level_numbers = static_cast<const int64_t*>(buffer_of(levels).data);
  launch(rois,
         Kernel{{maps, boxes.scales, buffer_of(rois), level_numbers, sampling, reduction, pooled, argmax}});
}

// For a maximum, `argmax` is where to put one if it is wanted. To select, it is given.
Tensor forward(std::span<const Tensor> features, const Boxes& boxes, const IntList& output_size,
               bool channels_last, Reduction reduction = Reduction::mean,
               std::optional<Tensor>* argmax = nullptr) {
  check_boxes(boxes, features.empty() ? boxes.rois : features[0], features.size());
  const char* name = boxes.levels != nullptr ? "features" : "input";
  const ImageSizes first = check_image(name, features[0]);
  for (const Tensor& map : features.subspan(1)) {
    check_image(name, map);
    check_dtype("every feature map", map, dtype_of(features[0]));
    check_shape("every feature map", map, {first[0], first[1], kAnySize, kAnySize},
                "[N, C, H, W], with one N and C");
    check_device("every feature map", map, features[0]);
  }
  const auto [bins_y, bins_x] = per_axis<2>("output_size", output_size, 0);
  check_plane("output_size", bins_y, bins_x, 0);
  const ImageSizes sizes{boxes.rois.size(0), first[1], bins_y, bins_x};

  Image winners;
  if (reduction == Reduction::select) {
    winners =
        image_of(argmax->emplace(checked_argmax(**argmax, features[0], sizes, boxes.sampling_ratio, first)));
  } else if (reduction == Reduction::max) {
    const DType dtype = sample_number_dtype(boxes.sampling_ratio, first);
    if (argmax != nullptr)
      winners = writable_image_of(argmax->emplace(allocate(features[0], sizes, dtype, channels_last)));
  }
  Tensor output = allocate(features[0], sizes, dtype_of(features[0]), channels_last);
  Tensors held;
  std::vector<Image> maps;
  for (const Tensor& map : features) maps.push_back(image_of(held.emplace_back(dense_image(map))));
  run<RoiAlignForward>(boxes, maps, reduction, writable_image_of(output), winners);
  return output;
}

// `input_sizes` is four numbers for each level.
Tensors backward(const Tensor& grad_output, const Boxes& boxes, Sizes input_sizes, bool channels_last,
                 const std::optional<Tensor>& argmax = std::nullopt) {
  require(input_sizes.size() == 4 * boxes.scales.size(),
          "input_size must be [N, C, H, W] for each map, but got ", ListOf{input_sizes});
  check_boxes(boxes, grad_output, boxes.scales.size());
  check_image("grad_output", grad_output, 0);
  check_shape("grad_output", grad_output, {boxes.rois.size(0), input_sizes[1], kAnySize, kAnySize},
              "[K, C, PH, PW], with K as in rois and C as in input_size");
  for (size_t at = 0; at < input_sizes.size(); at += 4) {
    const ImageSizes map = check_image_sizes("input_size", input_sizes.subspan(at, 4));
    require(map[0] == input_sizes[0] && map[1] == input_sizes[1],
            "input_size must have one N and C for all maps, but got ", ListOf{input_sizes});
  }
  std::optional<Tensor> winners;
  if (argmax) {
    winners = checked_argmax(*argmax, grad_output, sizes_of(grad_output), boxes.sampling_ratio,
                             image_sizes(input_sizes));
  }

  Tensors grads;
  std::vector<Image> maps;
  for (size_t at = 0; at < input_sizes.size(); at += 4) {
    grads.push_back(allocate(grad_output, input_sizes.subspan(at, 4), dtype_of(grad_output), channels_last));
    maps.push_back(writable_image_of(grads.back()));
  }
  const Tensor grad = dense_image(grad_output);
  run<RoiAlignBackward>(boxes, maps, argmax ? Reduction::select : Reduction::mean, image_of(grad),
                        winners ? image_of(*winners) : Image{});
  return grads;
}

Boxes on_one_map(const Tensor& rois, const double& scale, int64_t sampling_ratio, bool aligned,
                 RoiForm form = RoiForm::corners) {
  return {rois, nullptr, {&scale, 1}, form, sampling_ratio, aligned};
}

Tensor roi_align(const Tensor& input, const Tensor& rois, const IntList& output_size, double scale,
                 int64_t ratio, bool aligned, bool channels_last, std::optional<Tensor> argmax) {
  return forward({&input, 1}, on_one_map(rois, scale, ratio, aligned), output_size, channels_last,
                 argmax ? Reduction::select : Reduction::mean, &argmax);
}

Tensor roi_align_backward(const Tensor& grad_output, const Tensor& rois, const IntList& input_size,
                          double scale, int64_t ratio, bool aligned, bool channels_last,
                          const std::optional<Tensor>& argmax) {
  return backward(grad_output, on_one_map(rois, scale, ratio, aligned), input_size, channels_last, argmax)[0];
}

Tensor roi_align_max(const Tensor& input, const Tensor& rois, const IntList& output_size, double scale,
                     int64_t ratio, bool aligned, bool channels_last) {
  return forward({&input, 1}, on_one_map(rois, scale, ratio, aligned), output_size, channels_last,
                 Reduction::max);
}

std::tuple<Tensor, Tensor> roi_align_max_with_argmax(const Tensor& input, const Tensor& rois,
                                                     const IntList& output_size, double scale, int64_t ratio,
                                                     bool aligned, bool channels_last) {
  std::optional<Tensor> argmax;
  Tensor output = forward({&input, 1}, on_one_map(rois, scale, ratio, aligned), output_size, channels_last,
                          Reduction::max, &argmax);
  return {output, *argmax};
}

RoiForm turning(bool clockwise) { return clockwise ? RoiForm::clockwise : RoiForm::anticlockwise; }

Tensor roi_align_rotated(const Tensor& input, const Tensor& rois, const IntList& output_size, double scale,
                         int64_t ratio, bool aligned, bool clockwise, bool channels_last) {
  return forward({&input, 1}, on_one_map(rois, scale, ratio, aligned, turning(clockwise)), output_size,
                 channels_last);
}

Tensor roi_align_rotated_backward(const Tensor& grad_output, const Tensor& rois, const IntList& input_size,
                                  double scale, int64_t ratio, bool aligned, bool clockwise,
                                  bool channels_last) {
  return backward(grad_output, on_one_map(rois, scale, ratio, aligned, turning(clockwise)), input_size,
                  channels_last)[0];
}

Tensor multiscale_roi_align(const Tensors& features, const Tensor& rois, const Tensor& levels,
                            const IntList& output_size, const std::vector<double>& scales, int64_t ratio,
                            bool aligned, bool channels_last) {
  return forward(features, {rois, &levels, scales, RoiForm::corners, ratio, aligned}, output_size,
                 channels_last);
}

Tensors multiscale_roi_align_backward(const Tensor& grad_output, const Tensor& rois, const Tensor& levels,
                                      const IntList& input_sizes, const std::vector<double>& scales,
                                      int64_t ratio, bool aligned, bool channels_last) {
  return backward(grad_output, {rois, &levels, scales, RoiForm::corners, ratio, aligned}, input_sizes,
                  channels_last);
}

Tensor roi_levels(const Tensor& rois, const std::vector<double>& scales, double canonical_scale,
                  int64_t canonical_level) {
  check_rois(rois, RoiForm::corners);
  require(canonical_scale > 0, "canonical_scale must be positive, but got ", canonical_scale);
  require(!scales.empty(), "scales must not be empty");
  require(scales[0] > 0 && std::isfinite(scales[0]), "scales must be positive and finite, but got ",
          scales[0]);
  const int64_t finest = std::llround(-std::log2(scales[0]));
  for (size_t level = 1; level < scales.size(); ++level) {
    require(std::abs(-std::log2(scales[level]) - double(finest + int64_t(level))) <= 0.5,
            "scales must halve from each map to the next unless levels are given, but got ", scales[level],
            " after ", scales[level - 1]);
  }
  const Tensor boxes = dense(rois, geometry_dtype(dtype_of(rois), DType::float32));
  Tensor levels = allocate(rois, {rois.size(0)}, DType::int64);
  launch(rois, RoiLevels{buffer_of(boxes),
                         rois.size(0),
                         {canonical_scale, canonical_level, finest, std::ssize(scales)},
                         writable_buffer_of(levels).as<int64_t>()});
  return levels;
}

const Library kRoiAlignOperators =
    Library()
        .add<roi_align>(
            "roi_align(Tensor input, Tensor rois, SymInt[] output_size, float spatial_scale, int "
            "sampling_ratio, "
            "bool aligned, bool channels_last=False, Tensor? argmax=None) -> Tensor")
        .add<roi_align_backward>(
            "roi_align_backward(Tensor grad_output, Tensor rois, SymInt[] input_size, float spatial_scale, "
            "int sampling_ratio, bool aligned, bool channels_last=False, Tensor? argmax=None) -> Tensor")
        .add<roi_align_max>(
            "roi_align_max(Tensor input, Tensor rois, SymInt[] output_size, float spatial_scale, "
            "int sampling_ratio, bool aligned, bool channels_last=False) -> Tensor")
        .add<roi_align_max_with_argmax>(
            "roi_align_max_with_argmax(Tensor input, Tensor rois, SymInt[] output_size, float spatial_scale, "
            "int sampling_ratio, bool aligned, bool channels_last=False) -> (Tensor, Tensor)")
        .add<roi_align_rotated>(
            "roi_align_rotated(Tensor input, Tensor rois, SymInt[] output_size, float spatial_scale, "
            "int sampling_ratio, bool aligned, bool clockwise, bool channels_last=False) -> Tensor")
        .add<roi_align_rotated_backward>(
            "roi_align_rotated_backward(Tensor grad_output, Tensor rois, SymInt[] input_size, float "
            "spatial_scale, "
            "int sampling_ratio, bool aligned, bool clockwise, bool channels_last=False) -> Tensor")
        .add<multiscale_roi_align>(
            "multiscale_roi_align(Tensor[] features, Tensor rois, Tensor levels, SymInt[] output_size, "
            "float[] scales, int sampling_ratio, bool aligned, bool channels_last=False) -> Tensor")
        .add<multiscale_roi_align_backward>(
            "multiscale_roi_align_backward(Tensor grad_output, Tensor rois, Tensor levels, SymInt[] "
            "input_sizes, "
            "float[] scales, int sampling_ratio, bool aligned, bool channels_last=False) -> Tensor[]")
        .add<roi_levels>(
            "roi_levels(Tensor rois, float[] scales, float canonical_scale, int canonical_level) -> Tensor");

}  // namespace
}  // namespace regionops
