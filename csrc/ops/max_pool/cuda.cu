#include <limits>

#include "cuda/channels.h"
#include "ops/max_pool/kernels.h"

namespace regionops {
namespace {

using namespace cuda;

constexpr int kChannels = 8;

MaxPooling unbatched(const MaxPooling& job) {
  return {job.input.unbatched(), job.pooled.unbatched(), job.indices.unbatched(), job.y, job.x};
}

// A thread scans one window.
template <class S, bool WithIndices>
struct PoolWindows {
  using T = Acc<S>;
  static constexpr int kWidth = kChannels;
  MaxPooling job;

  DEVICE void operator()(Place at) const {
    const Range rows = job.y.taps(at.y), columns = job.x.taps(at.x);
    const auto inputs = channels_of<kWidth>(job.input, at.channel, job.input.channels);
    const S* source = job.input.as<const S>() + job.input.offset(at.n, at.channel, 0);
    const auto pixel_at = [&](int i, int j) {
      return int(job.y.position(at.y, i) * job.x.inputs + job.x.position(at.x, j));
    };
    const auto index_at = [&](int i, int j) {
      return job.compact() ? i * int(job.x.kernel) + j : pixel_at(i, j);
    };
    T best[kWidth];
    int winner[kWidth];
    fill(best, -std::numeric_limits<T>::infinity());
    fill(winner, !WithIndices || rows.empty() || columns.empty()
                     ? -1
                     : index_at(int(rows.begin), int(columns.begin)));
    for (int i = int(rows.begin); i < rows.end; ++i) {
      DEVICE_KEEP_LOOP
      for (int j = int(columns.begin); j < columns.end; ++j) {
        const int index = WithIndices ? index_at(i, j) : 0;
        inputs.read(source + pixel_at(i, j) * job.input.pixel_stride(), [&](int r, S stored) {
          const T value = static_cast<T>(stored);
          if (value > best[r] || value != value) best[r] = value, winner[r] = index;
        });
      }
    }
    const auto outputs = channels_of<kWidth>(job.pooled, at.channel, job.pooled.channels);
    const int64_t offset = job.pooled.offset(at.n, at.channel, at.pixel);
    outputs.write(job.pooled.as<S>() + offset, best);
    if constexpr (WithIndices) outputs.write_indices(job.indices + offset, winner);
  }
};

// Calls `visit(window, tap)`, in rising order of window, for those that hold `pixel`.
template <class Visit>
DEVICE void for_each_window(const PoolAxis& axis, const Divisor& stride, int64_t pixel, Visit&& visit) {
  const int64_t padded = pixel + axis.padding;
  if (axis.dilation == 1) {
    const int64_t first = padded < axis.kernel ? 0 : stride.divide(padded - axis.kernel).quotient + 1;
    DEVICE_KEEP_LOOP
    for (int64_t o = first, tap = padded - first * axis.stride; o < axis.outputs && tap >= 0;
         ++o, tap -= axis.stride) {
      visit(o, tap);
    }
    return;
  }
  const int64_t least =
      greater<int64_t>(0, ceil_div(padded - (axis.outputs - 1) * axis.stride, axis.dilation));
  DEVICE_KEEP_LOOP
  for (int64_t tap = lesser(axis.kernel - 1, padded / axis.dilation); tap >= least; --tap) {
    const auto [o, remainder] = stride.divide(padded - tap * axis.dilation);
    if (remainder == 0) visit(o, tap);
  }
}

// A thread owns one input pixel and adds, in row order, the windows whose index names it. An index that names
// a pixel outside its own window therefore adds nothing.
template <class S, class Index>
struct GatherWindows {
  using T = Acc<S>;
  static constexpr int kWidth = kChannels;
  MaxPooling job;
  Divisor stride_y, stride_x;

  DEVICE void operator()(Place at) const {
    const auto outputs = channels_of<kWidth>(job.pooled, at.channel, job.pooled.channels);
    const int64_t first = job.pooled.offset(at.n, at.channel, 0);
    T sums[kWidth] = {};
    for_each_window(job.y, stride_y, at.y, [&](int64_t oy, int64_t i) {
      for_each_window(job.x, stride_x, at.x, [&](int64_t ox, int64_t j) {
        const int64_t offset = first + (oy * job.x.outputs + ox) * job.pooled.pixel_stride();
        const auto mine = static_cast<Index>(job.compact() ? i * job.x.kernel + j : at.pixel);
        bool named[kWidth];
        outputs.read(job.indices.as<const Index>() + offset,
                     [&](int r, Index index) { named[r] = index == mine; });
        outputs.read(job.pooled.as<const S>() + offset, [&](int r, S grad) {
          if (named[r]) sums[r] += static_cast<T>(grad);
        });
      });
    });
    channels_of<kWidth>(job.input, at.channel, job.input.channels)
        .write(job.input.as<S>() + job.input.offset(at.n, at.channel, at.pixel), sums);
  }
};

// The pixel that the index at `at` names, or a negative number.
DEVICE int64_t named_pixel(const MaxPooling& job, Place at) {
  int64_t stored[1];
  Channels<1>{1, 1}.read_indices(job.indices + job.pooled.offset(at.n, at.channel, at.pixel), stored);
  return job.pixel_of(stored[0], at.y, at.x);
}

template <class S>
struct SelectPixels {
  static constexpr int kWidth = 1;
  MaxPooling job;

  DEVICE void operator()(Place at) const {
    const int64_t pixel = named_pixel(job, at);
    job.pooled.as<S>()[job.pooled.offset(at.n, at.channel, at.pixel)] =
        pixel < 0 ? S(0) : job.input.as<const S>()[job.input.offset(at.n, at.channel, pixel)];
  }
};

struct ExpandIndices {
  static constexpr int kWidth = 1;
  MaxPooling job;

  DEVICE void operator()(Place at) const {
    job.pooled.as<int64_t>()[job.pooled.offset(at.n, at.channel, at.pixel)] =
        greater<int64_t>(named_pixel(job, at), -1);
  }
};

}  // namespace

template <>
void MaxPoolForward::run<Backend::cuda>() const {
  const MaxPooling job = unbatched(*this);
  dispatch_floating(input.dtype, [&]<class S>() {
    if (indices.present()) return for_each_pixel(job.pooled, PoolWindows<S, true>{job});
    for_each_pixel(job.pooled, PoolWindows<S, false>{job});
  });
}

template <>
void MaxPoolBackward::run<Backend::cuda>() const {
  const MaxPooling job = unbatched(*this);
  dispatch_floating(input.dtype, [&]<class S>() {
    dispatch_integer(indices.dtype, [&]<class Index>() {
      for_each_pixel(job.input, GatherWindows<S, Index>{job, Divisor(y.stride), Divisor(x.stride)});
    });
  });
}

template <>
void MaxPoolSelect::run<Backend::cuda>() const {
  dispatch_floating(input.dtype, [&]<class S>() { for_each_pixel(pooled, SelectPixels<S>{*this}); });
}

template <>
void MaxPoolExpandIndices::run<Backend::cuda>() const {
  for_each_pixel(pooled, ExpandIndices{*this});
}

}  // namespace regionops
