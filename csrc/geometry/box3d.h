// Points in yawed 3-D boxes, and the voxels of those boxes.
#pragma once

#include <cmath>
#include <limits>

#include "core/portable.h"

namespace regionops {

inline constexpr int64_t kBoxColumns = 7;  // (cx, cy, z, dx, dy, dz, yaw)

struct BoxConvention {
  bool z_is_center;  // Otherwise z is the bottom face.
  double margin;     // Added to each side face.
};

struct VoxelGrid {
  int64_t x, y, z;
  HOST_DEVICE int64_t size() const { return x * y * z; }
};

struct Voxel {
  int x, y, z;
  HOST_DEVICE int64_t number(VoxelGrid grid) const { return (x * grid.y + y) * grid.z + z; }
};

template <class T>
class Box3d {
 public:
  // A point in the box's own frame. `z` is as given.
  struct Local {
    T u, v, z;
  };

  Box3d() = default;

  HOST_DEVICE Box3d(const T* row, BoxConvention convention)
      : cx_(row[0]), cy_(row[1]), z_(row[2]), dx_(row[3]), dy_(row[4]), dz_(row[5]) {
    bool finite = true;
    for (int column = 0; column < kBoxColumns; ++column) finite = finite && std::isfinite(row[column]);
    if (!finite) return;
    cos_ = std::cos(row[6]);
    sin_ = std::sin(row[6]);
    middle_ = convention.z_is_center ? z_ : z_ + dz_ / 2;
    lift_ = convention.z_is_center ? dz_ / 2 : T(0);
    limit_u_ = rounded_up(double(dx_) / 2 + convention.margin);
    limit_v_ = rounded_up(double(dy_) / 2 + convention.margin);
  }

  HOST_DEVICE bool is_void() const { return !(limit_u_ > 0 && limit_v_ > 0 && dz_ >= 0); }

  HOST_DEVICE Local local(T x, T y, T z) const {
    return {(x - cx_) * cos_ + (y - cy_) * sin_, (y - cy_) * cos_ - (x - cx_) * sin_, z};
  }

  // The top and bottom faces are inside, the sides are not. Neither is anything non-finite.
  HOST_DEVICE bool holds(Local p) const {
    return (std::fabs(p.z - middle_) <= dz_ / 2) & (std::fabs(p.u) < limit_u_) & (std::fabs(p.v) < limit_v_);
  }

  HOST_DEVICE Voxel voxel(Local p, VoxelGrid grid) const {
    return {cell(p.u + dx_ / 2, dx_, int(grid.x)), cell(p.v + dy_ / 2, dy_, int(grid.y)),
            cell(p.z - z_ + lift_, dz_, int(grid.z))};
  }

  // An upright rectangle around everything that `holds` accepts, its rounding included.
  struct Bounds {
    double x0, x1, y0, y1;
  };
  HOST_DEVICE Bounds bounds() const {
    const double c = std::fabs(cos_), s = std::fabs(sin_), slack = 1e-5 * (double(limit_u_) + limit_v_);
    const double half_x = limit_u_ * c + limit_v_ * s + slack, half_y = limit_u_ * s + limit_v_ * c + slack;
    return {cx_ - half_x, cx_ + half_x, cy_ - half_y, cy_ + half_y};
  }

  // log2 of the longer side, roughly.
  HOST_DEVICE int size_exponent() const {
    return clamped(std::ilogb(greater(limit_u_, limit_v_)), -60, 60) + 1;
  }

 private:
  // For any x of type T, x < rounded_up(limit) exactly when x < limit.
  HOST_DEVICE static T rounded_up(double limit) {
    const T nearest = T(limit);
    return nearest < limit ? std::nextafter(nearest, std::numeric_limits<T>::infinity()) : nearest;
  }

  // Dividing by the voxel's size, as mmcv and OpenPCDet do, decides where a point on a wall goes.
  HOST_DEVICE static int cell(T offset, T extent, int cells) {
    constexpr T kLargest = 2147483520;  // The largest float that fits an int.
    return lesser(static_cast<int>(clamped(offset / (extent / T(cells)), T(0), kLargest)), cells - 1);
  }

  T cx_ = 0, cy_ = 0, z_ = 0, dx_ = 0, dy_ = 0, dz_ = 0;
  T cos_ = 1, sin_ = 0, middle_ = 0, lift_ = 0, limit_u_ = 0, limit_v_ = 0;
};

}  // namespace regionops
