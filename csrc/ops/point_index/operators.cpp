#include <cmath>

#include "core/checks.h"
#include "core/library.h"
#include "ops/point_index/kernels.h"

namespace regionops {
namespace {

// Keeps the tensors of a scene alive in the form that kernels take.
class HeldScene {
 public:
  // Either a batch of equal samples, or flat lists.
  HeldScene(const char* points_name, const Tensor& points, const char* boxes_name, const Tensor& boxes,
            bool batched, BoxConvention convention) {
    const DType dtype =
        geometry_dtype(check_floating(points_name, points), check_floating(boxes_name, boxes));
    if (batched) {
      check_shape(points_name, points, {kAnySize, kAnySize, 3}, "[B, P, 3]");
      check_shape(boxes_name, boxes, {points.size(0), kAnySize, kBoxColumns},
                  "[B, R, 7] (cx, cy, z, dx, dy, dz, yaw), with B as in points");
    } else {
      check_shape(points_name, points, {kAnySize, 3}, "[P, 3]");
      check_shape(boxes_name, boxes, {kAnySize, kBoxColumns}, "[R, 7] (cx, cy, z, dx, dy, dz, yaw)");
    }
    check_device(boxes_name, boxes, points);
    require(std::isfinite(convention.margin), "margin must be finite, but got ", convention.margin);
    require(boxes.numel() / kBoxColumns <= INT32_MAX, "there must be fewer than 2^31 boxes, but got ",
            shape_of(boxes));
    scene_ = {hold(points, dtype),
              hold(boxes, dtype),
              points.numel() / 3,
              boxes.numel() / kBoxColumns,
              {nullptr, points.size(-2)},
              {nullptr, boxes.size(-2)},
              convention};
  }

  void assign_samples(const Tensor& roi_batch, const Tensor& pts_batch) {
    const auto listed = [&](const char* name, const Tensor& batch, int64_t count, const char* shape) {
      check_integer(name, batch);
      check_shape(name, batch, {count}, shape);
      check_device(name, batch, held_[0]);
      return hold(batch, DType::int64).as<const int64_t>();
    };
    scene_.box_samples.listed =
        listed("roi_batch", roi_batch, scene_.box_count, "[R], a sample for each box");
    scene_.point_samples.listed =
        listed("pts_batch", pts_batch, scene_.point_count, "[P], a sample for each point");
  }

  const Scene& operator*() const { return scene_; }

 private:
  Buffer hold(const Tensor& tensor, DType dtype) {
    return buffer_of(held_.emplace_back(dense(tensor, dtype)));
  }

  std::vector<Tensor> held_;
  Scene scene_{};
};

std::tuple<Tensor, Tensor, Tensor> roi_voxelize(const Tensor& rois, const Tensor& pts,
                                                const IntList& out_size,
                                                std::optional<int64_t> max_pts_per_voxel, bool z_is_center,
                                                double margin, const std::optional<Tensor>& roi_batch,
                                                const std::optional<Tensor>& pts_batch) {
  const auto [x, y, z] = per_axis<3>("out_size", out_size, 1);
  require(max_pts_per_voxel.value_or(1) >= 1, "max_pts_per_voxel must be at least 1, but got ",
          max_pts_per_voxel.value_or(1));
  require(roi_batch.has_value() == pts_batch.has_value(), "roi_batch and pts_batch must be given together");
  HeldScene scene("pts", pts, "rois", rois, false, {z_is_center, margin});
  require(double(x) * double(y) * double(z) * double(rois.size(0) + 1) < 0x1p60,
          "all the boxes together must have fewer than 2^60 voxels, but out_size is ", ListOf{out_size});
  if (roi_batch) scene.assign_samples(*roi_batch, *pts_batch);

  std::optional<std::tuple<Tensor, Tensor, Tensor>> index;
  const auto allocate_index = [&](int64_t voxels, int64_t hits) {
    const auto& [coords, offsets, points] =
        index.emplace(allocate(pts, {voxels, 4}, DType::int32), allocate(pts, {voxels + 1}, DType::int64),
                      allocate(pts, {hits}, DType::int64));
    return Voxelize::Result{writable_buffer_of(coords).as<int32_t>(),
                            writable_buffer_of(offsets).as<int64_t>(),
                            writable_buffer_of(points).as<int64_t>()};
  };
  // As in mmcv, one of a voxel's places holds its count.
  const int64_t capacity = max_pts_per_voxel ? *max_pts_per_voxel - 1 : INT64_MAX;
  Voxelize kernel{*scene, {x, y, z}, greater<int64_t>(capacity, 1), allocate_index};
  if (capacity == 0) kernel.scene.box_count = 0;
  launch(pts, kernel);
  if (!index) allocate_index(0, 0);
  return *index;
}

Tensor points_in_boxes(const Tensor& points, const Tensor& boxes, BoxConvention convention, bool all) {
  const HeldScene scene("points", points, "boxes", boxes, true, convention);
  const std::array sizes{points.size(0), points.size(1), boxes.size(1)};
  Tensor result = allocate(points, Sizes(sizes).first(all ? 3 : 2), DType::int32);
  if (result.numel() > 0)
    launch(points, PointsInBoxes{*scene, all, writable_buffer_of(result).as<int32_t>()});
  return result;
}

Tensor points_in_boxes_part(const Tensor& points, const Tensor& boxes, bool z_is_center, double margin) {
  return points_in_boxes(points, boxes, {z_is_center, margin}, false);
}

Tensor points_in_boxes_all(const Tensor& points, const Tensor& boxes, bool z_is_center, double margin) {
  return points_in_boxes(points, boxes, {z_is_center, margin}, true);
}

Tensor roipoint_indices(const Tensor& points, const Tensor& boxes, int64_t count, bool z_is_center,
                        double margin) {
  require(count >= 1, "num_sampled_points must be at least 1, but got ", count);
  const HeldScene scene("points", points, "boxes", boxes, true, {z_is_center, margin});
  Tensor result = allocate(points, {boxes.size(0), boxes.size(1), count}, DType::int64);
  if (result.numel() > 0)
    launch(points, SampleBoxPoints{*scene, count, writable_buffer_of(result).as<int64_t>()});
  return result;
}

#define CONVENTION "bool z_is_center=False, float margin=0.0"

const Library kPointIndexOperators =
    Library()
        .add<roi_voxelize>(
            "roi_voxelize(Tensor rois, Tensor pts, int[] out_size, int? max_pts_per_voxel=None, " CONVENTION
            ", Tensor? roi_batch=None, Tensor? pts_batch=None) -> (Tensor coords, Tensor offsets, Tensor "
            "points)")
        .add<points_in_boxes_part>("points_in_boxes_part(Tensor points, Tensor boxes, " CONVENTION
                                   ") -> Tensor")
        .add<points_in_boxes_all>("points_in_boxes_all(Tensor points, Tensor boxes, " CONVENTION
                                  ") -> Tensor")
        .add<roipoint_indices>(
            "roipoint_indices(Tensor points, Tensor boxes, int num_sampled_points, " CONVENTION
            ") -> Tensor");

}  // namespace
}  // namespace regionops
