#include <algorithm>

#include "core/checks.h"
#include "core/library.h"
#include "ops/voxel_pool/kernels.h"

namespace regionops {
namespace {

using MaybeTensor = std::optional<Tensor>;

// The checked lists of a call. With `coords` the pooled tensor is dense, and `dense_size` is its [R, X, Y,
// Z].
class Lists {
 public:
  Lists(const Tensor& peer, const MaybeTensor& offsets, const Tensor& points, const MaybeTensor& coords,
        const IntList& dense_size)
      : peer_(peer) {
    job_.points = hold<int64_t>("points", points, DType::int64, {kAnySize}, "[hits]");
    job_.voxels = job_.hits = points.size(0);
    if (offsets) {
      job_.offsets = hold<int64_t>("offsets", *offsets, DType::int64, {kAnySize}, "[M + 1]");
      job_.voxels = offsets->size(0) - 1;
      require(job_.voxels >= 0, "offsets must not be empty");
    }
    leading_ = {job_.voxels};
    if (!coords) {
      require(dense_size.empty(), "dense_size needs coords");
      return;
    }
    require(dense_size.size() == 4 && std::ranges::min(dense_size) >= 0,
            "dense_size must be [R, X, Y, Z], but got ", ListOf{dense_size});
    require(double(dense_size[1]) * double(dense_size[2]) * double(dense_size[3]) < 0x1p60,
            "a box must have fewer than 2^60 voxels, but dense_size is ", ListOf{dense_size});
    job_.coords =
        hold<int32_t>("coords", *coords, DType::int32, {job_.voxels, 4}, "[M, 4], a row for each voxel");
    job_.dense = true;
    job_.boxes = dense_size[0];
    job_.grid = {dense_size[1], dense_size[2], dense_size[3]};
    leading_ = dense_size;
  }

  int64_t hits() const { return job_.hits; }

  IntList pooled_sizes(int64_t channels) const {
    IntList sizes = leading_;
    sizes.push_back(channels);
    return sizes;
  }

  Buffer checked_winners(const MaybeTensor& winners, int64_t channels) {
    if (!winners) return {};
    hold<uint8_t>("winners", *winners, DType::uint8, {job_.hits, channels}, "[hits, C]");
    return buffer_of(held_.back());
  }

  template <class Kernel>
  void run(Buffer features, int64_t point_count, Buffer pooled, int64_t channels, Reduction reduction,
           Buffer winners) {
    if (channels == 0) return;
    job_.features = features;
    job_.pooled = pooled;
    job_.point_count = point_count;
    job_.rows = job_.dense ? job_.boxes * job_.grid.size() : job_.voxels;
    job_.channels = channels;
    job_.reduction = reduction;
    job_.winners = winners.as<uint8_t>();
    launch(peer_, Kernel{job_});
  }

 private:
  template <class T>
  const T* hold(const char* name, const Tensor& tensor, DType dtype, std::initializer_list<int64_t> shape,
                const char* described) {
    check_dtype(name, tensor, dtype);
    check_shape(name, tensor, shape, described);
    check_device(name, tensor, peer_);
    return buffer_of(held_.emplace_back(dense(tensor))).as<const T>();
  }

  const Tensor& peer_;
  std::vector<Tensor> held_;
  IntList leading_;
  VoxelPooling job_{};
};

int64_t check_features(const Tensor& features) {
  check_floating("pts_feature", features);
  check_shape("pts_feature", features, {kAnySize, kAnySize}, "[P, C]");
  return features.size(1);
}

Tensor forward(const Tensor& features, Lists& lists, Reduction reduction, Buffer winners) {
  const int64_t channels = features.size(1);
  Tensor pooled = allocate(features, lists.pooled_sizes(channels), dtype_of(features));
  const Tensor source = dense(features);
  lists.run<VoxelPoolForward>(buffer_of(source), features.size(0), writable_buffer_of(pooled), channels,
                              reduction, winners);
  return pooled;
}

Tensor voxel_pool(const Tensor& features, const MaybeTensor& offsets, const Tensor& points,
                  const MaybeTensor& coords, const IntList& dense_size, const MaybeTensor& winners) {
  const int64_t channels = check_features(features);
  Lists lists(features, offsets, points, coords, dense_size);
  return forward(features, lists, winners ? Reduction::select : Reduction::mean,
                 lists.checked_winners(winners, channels));
}

Tensor voxel_max_pool(const Tensor& features, const MaybeTensor& offsets, const Tensor& points,
                      const MaybeTensor& coords, const IntList& dense_size) {
  check_features(features);
  Lists lists(features, offsets, points, coords, dense_size);
  return forward(features, lists, Reduction::max, {});
}

std::tuple<Tensor, Tensor> voxel_max_pool_with_winners(const Tensor& features, const MaybeTensor& offsets,
                                                       const Tensor& points, const MaybeTensor& coords,
                                                       const IntList& dense_size) {
  const int64_t channels = check_features(features);
  Lists lists(features, offsets, points, coords, dense_size);
  const Tensor winners = allocate(features, {lists.hits(), channels}, DType::uint8);
  return {forward(features, lists, Reduction::max, writable_buffer_of(winners)), winners};
}

Tensor voxel_pool_backward(const Tensor& grad_output, int64_t num_points, const MaybeTensor& offsets,
                           const Tensor& points, const MaybeTensor& coords, const IntList& dense_size,
                           const MaybeTensor& winners) {
  const DType dtype = check_floating("grad_output", grad_output);
  require(num_points >= 0, "num_points must not be negative, but got ", num_points);
  Lists lists(grad_output, offsets, points, coords, dense_size);
  const int64_t channels = grad_output.dim() > 0 ? grad_output.size(-1) : 0;
  check_shape("grad_output", grad_output, lists.pooled_sizes(channels));
  const Buffer selection = lists.checked_winners(winners, channels);
  Tensor grad_features = allocate(grad_output, {num_points, channels}, dtype);
  const Tensor grad = dense(grad_output);
  lists.run<VoxelPoolBackward>(writable_buffer_of(grad_features), num_points, buffer_of(grad), channels,
                               winners ? Reduction::select : Reduction::mean, selection);
  return grad_features;
}

#define LISTS "Tensor? offsets, Tensor points, Tensor? coords, SymInt[] dense_size"

const Library kVoxelPoolOperators =
    Library()
        .add<voxel_pool>("voxel_pool(Tensor pts_feature, " LISTS ", Tensor? winners=None) -> Tensor")
        .add<voxel_pool_backward>("voxel_pool_backward(Tensor grad_output, SymInt num_points, " LISTS
                                  ", Tensor? winners=None) -> Tensor")
        .add<voxel_max_pool>("voxel_max_pool(Tensor pts_feature, " LISTS ") -> Tensor")
        .add<voxel_max_pool_with_winners>("voxel_max_pool_with_winners(Tensor pts_feature, " LISTS
                                          ") -> (Tensor, Tensor)");

}  // namespace
}  // namespace regionops
