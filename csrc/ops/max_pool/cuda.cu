#include <limits>

#include "cuda/channels.h"
#include "ops/max_pool/kernels.h"

namespace regionops {
namespace {

using namespace cuda;

MaxPooling unbatched(const MaxPooling& job) {
  return {job.input.unbatched(), job.pooled.unbatched(), job.indices.unbatched(), job.y, job.x};
}

// An image with one pixel for each `rows` x `columns` of this one.
Image coarsened(const Image& image, int rows, int columns) {
  return {{}, image.batch, image.channels, ceil_div(image.height, rows), ceil_div(image.width, columns), image.channels_last};
}

template <class S>
bool all_pack(const MaxPooling& job) {
  constexpr int kWidth = Pack<S>::kSize;
  return can_pack(job.input, kWidth) && can_pack(job.pooled, kWidth) && can_pack(job.indices, kWidth);
}

// The maxima so far of some channels, and where they are.
template <class T, int Width>
struct Leaders {
  T values[Width];
  int indices[Width];

  DEVICE void start(int index) {
    fill(values, -std::numeric_limits<T>::infinity());
    fill(indices, index);
  }

  DEVICE void offer(int r, T value, int index) {
    if (value > values[r] || value != value) values[r] = value, indices[r] = index;
  }
};

// A thread scans `Rows` windows below one another, `Step` taps at a time. Several windows must be undilated
// and a row apart, and then share the maximum of each row.
template <class S, bool Packed, bool WithIndices, int Rows, int Step>
struct PoolWindows {
  using T = Acc<S>;
  static constexpr int kWidth = Rows > 1 ? 4 : Packed ? Pack<S>::kSize : sizeof(T) == 4 ? 8 : 4;
  MaxPooling job;

  DEVICE void operator()(Place at) const {
    const int top = at.y * Rows, windows = int(lesser<int64_t>(Rows, job.y.outputs - top));
    const Range columns = job.x.taps(at.x);
    // Rows count as taps of the first window.
    const Range rows{job.y.taps(top).begin, job.y.taps(top + windows - 1).end + windows - 1};
    const bool compact = job.compact(), hollow = rows.empty() || columns.empty();
    const int left = int(job.x.position(at.x, columns.begin)), count = int(columns.size());
    const auto first_index = [&](int window, int64_t row) {
      return int(compact ? (row - window) * job.x.kernel + columns.begin : job.y.position(top, row) * job.x.inputs + left);
    };
    Leaders<T, kWidth> best[Rows];
#pragma unroll
    for (int window = 0; window < Rows; ++window)
      best[window].start(hollow ? -1 : first_index(window, greater<int64_t>(rows.begin, window)));

    const auto inputs = channels_of<kWidth, Packed>(job.input, at.channel, job.input.channels);
    const int64_t tap_stride = job.x.dilation * job.input.pixel_stride();
    const int index_step = compact ? 1 : int(job.x.dilation);
    const S* source = job.input.as<const S>() +
                      job.input.offset(at.n, at.channel, hollow ? 0 : job.y.position(top, rows.begin) * job.x.inputs + left);
    const auto scan = [&](Leaders<T, kWidth>& leaders, int index) {
      DEVICE_KEEP_LOOP
      for (int first = 0; first < count; first += Step) {
#pragma unroll
        for (int i = 0; i < Step; ++i) {
          const int tap = lesser(first + i, count - 1);  // The last may be offered again.
          inputs.read(source + tap * tap_stride,
                      [&](int r, S value) { leaders.offer(r, static_cast<T>(value), index + tap * index_step); });
        }
      }
    };
    DEVICE_KEEP_LOOP
    for (int64_t row = rows.begin; row < rows.end; ++row, source += job.y.dilation * job.x.inputs * job.input.pixel_stride()) {
      if constexpr (Rows == 1) {
        scan(best[0], first_index(0, row));
      } else {
        Leaders<T, kWidth> line;
        line.start(0);
        scan(line, 0);
#pragma unroll
        for (int window = 0; window < Rows; ++window) {
          if (!Range{0, job.y.kernel}.holds(row - window)) continue;
#pragma unroll
          for (int r = 0; r < kWidth; ++r) best[window].offer(r, line.values[r], first_index(window, row) + line.indices[r]);
        }
      }
    }

    const auto outputs = channels_of<kWidth, Packed>(job.pooled, at.channel, job.pooled.channels);
#pragma unroll
    for (int window = 0; window < Rows; ++window) {
      if (window >= windows) break;
      const int64_t offset = job.pooled.offset(at.n, at.channel, (top + window) * int(job.x.outputs) + at.x);
      outputs.write(job.pooled.as<S>() + offset, best[window].values);
      if constexpr (WithIndices) outputs.write_indices(job.indices + offset, best[window].indices);
    }
  }
};

template <class S, bool Packed, bool WithIndices>
void pool(const MaxPooling& job) {
  constexpr int kRows = 4;
  if (job.y.stride == 1 && job.y.dilation == 1 && job.x.dilation == 1 && job.y.kernel > 2)
    return for_each_pixel(coarsened(job.pooled, kRows, 1), PoolWindows<S, Packed, WithIndices, kRows, 3>{job});
  if (job.x.kernel % 2 == 0) return for_each_pixel(job.pooled, PoolWindows<S, Packed, WithIndices, 1, 2>{job});
  for_each_pixel(job.pooled, PoolWindows<S, Packed, WithIndices, 1, 3>{job});
}

// Calls `visit(window, tap)`, in rising order of window, for those that hold any of `Side` pixels from `pixel`
// on. The tap is that of `pixel`. Only a single pixel can have dilated windows.
template <int Side, class Visit>
DEVICE void for_each_window(const PoolAxis& axis, const Divisor& stride, int pixel, Visit&& visit) {
  const int64_t padded = pixel + axis.padding;
  if constexpr (Side > 1) {
    const int first = padded < axis.kernel ? 0 : stride.quotient(int(padded - axis.kernel)) + 1;
    int tap = int(padded - first * axis.stride);
    DEVICE_KEEP_LOOP
    for (int o = first; o < axis.outputs && tap > -Side; ++o, tap -= int(axis.stride)) visit(o, tap);
  } else {
    const int64_t least = greater<int64_t>(0, ceil_div(padded - (axis.outputs - 1) * axis.stride, axis.dilation));
    DEVICE_KEEP_LOOP
    for (int64_t tap = lesser(axis.kernel - 1, padded / axis.dilation); tap >= least; --tap) {
      const auto [o, remainder] = stride.divide(padded - tap * axis.dilation);
      if (remainder == 0) visit(int(o), int(tap));
    }
  }
}

// A thread owns a square of input pixels and adds, in row order, the windows whose index names one. An index
// that names a pixel outside its own window therefore adds nothing.
template <class S, class Index, bool Packed, int Side>
struct GatherWindows {
  using T = Acc<S>;
  static constexpr int kWidth = Packed ? Pack<S>::kSize : 4;
  static constexpr bool kCompact = sizeof(Index) < 8;
  MaxPooling job;
  Divisor stride_y, stride_x;

  DEVICE void operator()(Place at) const {
    const int top = at.y * Side, left = at.x * Side, width = int(job.x.inputs);
    const auto outputs = channels_of<kWidth, Packed>(job.pooled, at.channel, job.pooled.channels);
    const int64_t first = job.pooled.offset(at.n, at.channel, 0);
    T sums[Side][Side][kWidth] = {};
    for_each_window<Side>(job.y, stride_y, top, [&](int oy, int i) {
      for_each_window<Side>(job.x, stride_x, left, [&](int ox, int j) {
        const int64_t offset = first + (oy * int(job.x.outputs) + ox) * job.pooled.pixel_stride();
        unsigned named[kWidth];
        S grads[kWidth];
        outputs.read(job.indices.as<const Index>() + offset, [&](int r, Index index) {
          named[r] = kCompact || uint64_t(index) <= INT32_MAX ? unsigned(index) : ~0U;
        });
        outputs.load(grads, job.pooled.as<const S>() + offset);
#pragma unroll
        for (int dy = 0; dy < Side; ++dy) {
#pragma unroll
          for (int dx = 0; dx < Side; ++dx) {
            if (unsigned(i + dy) >= unsigned(job.y.kernel) || unsigned(j + dx) >= unsigned(job.x.kernel)) continue;
            const unsigned mine = kCompact ? unsigned(i + dy) * unsigned(job.x.kernel) + j + dx : unsigned(top + dy) * width + left + dx;
#pragma unroll
            for (int r = 0; r < kWidth; ++r) {
              if (named[r] == mine) sums[dy][dx][r] += static_cast<T>(grads[r]);
            }
          }
        }
      });
    });
#pragma unroll
    for (int dy = 0; dy < Side; ++dy) {
      if (top + dy < job.y.inputs) write_row(at, (top + dy) * width + left, lesser(Side, width - left), sums[dy]);
    }
  }

 private:
  DEVICE void write_row(Place at, int pixel, int count, const T (&sums)[Side][kWidth]) const {
    const Image& image = job.input;
    const auto inputs = channels_of<kWidth, Packed>(image, at.channel, image.channels);
    S* target = image.as<S>() + image.offset(at.n, at.channel, pixel);
    if constexpr (Packed) {
#pragma unroll
      for (int dx = 0; dx < Side; ++dx) {
        if (dx < count) inputs.write(target + dx * image.channels, sums[dx]);
      }
    } else {
#pragma unroll
      for (int r = 0; r < kWidth; ++r) {
        T along[Side];
#pragma unroll
        for (int dx = 0; dx < Side; ++dx) along[dx] = sums[dx][r];
        if (r < inputs.count) Channels<Side>{image.pixel_stride(), count}.write(target + r * inputs.stride, along);
      }
    }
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
    dispatch_packing<S>(all_pack<S>(job), [&]<bool Packed>() {
      indices.present() ? pool<S, Packed, true>(job) : pool<S, Packed, false>(job);
    });
  });
}

template <>
void MaxPoolBackward::run<Backend::cuda>() const {
  const MaxPooling job = unbatched(*this);
  const Divisor down(y.stride), along(x.stride);
  dispatch_floating(input.dtype, [&]<class S>() {
    dispatch_integer(indices.dtype, [&]<class Index>() {
      if (y.dilation > 1 || x.dilation > 1) return for_each_pixel(job.input, GatherWindows<S, Index, false, 1>{job, down, along});
      dispatch_packing<S>(all_pack<S>(job), [&]<bool Packed>() {
        for_each_pixel(coarsened(job.input, 2, 2), GatherWindows<S, Index, Packed, 2>{job, down, along});
      });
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
