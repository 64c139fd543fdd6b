#include <limits>

#include "cuda/channels.h"
#include "ops/max_pool/kernels.h"

namespace regionops {
namespace {

using namespace cuda;

// The planes of NCHW count as the channels of one image.
struct Job {
  DeviceImage input, pooled;
  Buffer indices;
  PoolAxis y, x;
  bool compact;

  explicit Job(const MaxPooling& job)
      : input(job.input.unbatched()),
        pooled(job.pooled.unbatched()),
        indices(job.indices),
        y(job.y),
        x(job.x),
        compact(job.compact()) {}
};

// An image with one pixel for each `rows` x `columns` of this one.
Image coarsened(const Image& image, int rows, int columns) {
  Image coarse = image.unbatched();
  coarse.height = ceil_div(image.height, rows), coarse.width = ceil_div(image.width, columns);
  return coarse;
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
  static constexpr int kWidth = Rows == 1 && Packed ? Pack<S>::kSize : 4;
  static constexpr int kLeastBlocks = sizeof(T) == 4 && !(Rows > 1 && WithIndices) ? 4 : 2;
  Job job;

  DEVICE void operator()(Place at) const {
    const int top = at.y * Rows, windows = lesser(Rows, job.pooled.height - top);
    const Range columns = job.x.taps(at.x);
    // Rows count as taps of the first window.
    const Range rows{job.y.taps(top).begin, job.y.taps(top + windows - 1).end + windows - 1};
    const bool hollow = rows.empty() || columns.empty();
    const int height = hollow ? 0 : int(rows.size()), width = int(columns.size()),
              first_row = int(rows.begin);
    const uint32_t y = hollow ? 0 : job.y.position(top, rows.begin),
                   x = hollow ? 0 : job.x.position(at.x, columns.begin);
    // Steps are only taken between real pixels, where they fit.
    const auto down = uint32_t(job.y.dilation), along = uint32_t(job.x.dilation);
    const uint32_t index_down = job.compact ? job.x.kernel : down * job.input.width,
                   index_along = job.compact ? 1 : along;
    const uint32_t first_index =
        job.compact ? first_row * index_down + columns.begin : y * job.input.width + x;
    const auto index_of = [&](int window, int row) {
      return int(first_index + (row - (job.compact ? window : 0)) * index_down);
    };
    Leaders<T, kWidth> best[Rows];
#pragma unroll
    for (int window = 0; window < Rows; ++window)
      best[window].start(hollow ? -1 : index_of(window, greater(0, window - first_row)));

    const auto inputs = channels_of<kWidth, Packed>(job.input, job.input.channels - at.channel);
    const S* source = job.input.at<const S>(at.n, at.channel, y, x);
    const auto scan = [&](Leaders<T, kWidth>& leaders, uint32_t index) {
      const S* tap = source;
      DEVICE_KEEP_LOOP
      for (int left = width; left > 0; left -= Step) {
#pragma unroll
        for (int i = 0; i < Step; ++i) {
          inputs.read(tap, [&](int r, S value) { leaders.offer(r, static_cast<T>(value), int(index)); });
          const bool more = i + 1 < left;  // The last may be offered again.
          tap = advanced(tap, more ? along * job.input.pixel_stride : 0);
          index += more ? index_along : 0;
        }
      }
    };
    DEVICE_KEEP_LOOP
    for (int row = 0; row < height; ++row, source += uint64_t{down} * job.input.row_stride) {
      if constexpr (Rows == 1) {
        scan(best[0], index_of(0, row));
      } else {
        Leaders<T, kWidth> line;
        line.start(0);
        scan(line, 0);
#pragma unroll
        for (int window = 0; window < Rows; ++window) {
          if (uint32_t(first_row) + row - window >= uint32_t(job.y.kernel)) continue;
#pragma unroll
          for (int r = 0; r < kWidth; ++r)
            best[window].offer(r, line.values[r], int(uint32_t(index_of(window, row)) + line.indices[r]));
        }
      }
    }

    const auto outputs = channels_of<kWidth, Packed>(job.pooled, job.pooled.channels - at.channel);
    int64_t offset = job.pooled.offset(at.n, at.channel, top, at.x);
#pragma unroll
    for (int window = 0; window < Rows; ++window, offset += job.pooled.row_stride) {
      if (window >= windows) break;
      outputs.write(job.pooled.as<S>() + offset, best[window].values);
      if constexpr (WithIndices)
        with_integers(job.indices,
                      [&](auto* indices) { outputs.write(indices + offset, best[window].indices); });
    }
  }
};

template <class S, bool Packed, bool WithIndices>
void pool(const MaxPooling& job) {
  const auto run = [&]<int Rows, int Step>() {
    for_each_pixel(coarsened(job.pooled, Rows, 1), PoolWindows<S, Packed, WithIndices, Rows, Step>{Job(job)});
  };
  if (job.y.stride == 1 && job.y.dilation == 1 && job.x.dilation == 1 && job.y.kernel > 2)
    return run.template operator()<4, 3>();
  job.x.kernel % 2 == 0 ? run.template operator()<1, 2>() : run.template operator()<1, 3>();
}

struct Steps {
  Divisor stride, dilation;

  explicit Steps(const PoolAxis& axis) : stride(axis.stride), dilation(axis.dilation) {}
};

// Calls `visit(window, tap)`, in rising order of window, for those that hold any of `Side` pixels from
// `pixel` on. The tap is that of `pixel`. Only a single pixel can have dilated windows.
template <int Side, class Visit>
DEVICE void for_each_window(const PoolAxis& axis, const Steps& steps, int pixel, Visit&& visit) {
  const int64_t padded = pixel + axis.padding;
  if constexpr (Side > 1) {
    const int first = padded < axis.kernel ? 0 : steps.stride.quotient(int(padded - axis.kernel)) + 1;
    int tap = int(padded - first * axis.stride);
    DEVICE_KEEP_LOOP
    for (int o = first; o < int(axis.outputs) && tap > -Side; ++o, tap -= int(axis.stride)) visit(o, tap);
  } else {
    const int64_t past_last = padded - (axis.outputs - 1) * axis.stride;
    const int64_t least = past_last > 0 ? steps.dilation.divide(past_last - 1).quotient + 1 : 0;
    DEVICE_KEEP_LOOP
    for (int64_t tap = lesser(axis.kernel - 1, steps.dilation.divide(padded).quotient); tap >= least; --tap) {
      const auto [o, remainder] = steps.stride.divide(padded - tap * axis.dilation);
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
  Job job;
  Steps down, along;

  DEVICE void operator()(Place at) const {
    const int top = at.y * Side, left = at.x * Side, width = job.input.width;
    const auto outputs = channels_of<kWidth, Packed>(job.pooled, job.pooled.channels - at.channel);
    T sums[Side][Side][kWidth] = {};
    for_each_window<Side>(job.y, down, top, [&](int oy, int i) {
      for_each_window<Side>(job.x, along, left, [&](int ox, int j) {
        const int64_t offset = job.pooled.offset(at.n, at.channel, oy, ox);
        unsigned named[kWidth];
        T grads[kWidth];
        outputs.read(job.indices.as<const Index>() + offset, [&](int r, Index index) {
          named[r] = kCompact || uint64_t(index) <= INT32_MAX ? unsigned(index) : ~0U;
        });
        outputs.load(grads, job.pooled.as<const S>() + offset);
#pragma unroll
        for (int dy = 0; dy < Side; ++dy) {
#pragma unroll
          for (int dx = 0; dx < Side; ++dx) {
            if (unsigned(i + dy) >= unsigned(job.y.kernel) || unsigned(j + dx) >= unsigned(job.x.kernel))
              continue;
            const unsigned mine = kCompact ? unsigned(i + dy) * unsigned(job.x.kernel) + j + dx
                                           : unsigned(top + dy) * width + left + dx;
#pragma unroll
            for (int r = 0; r < kWidth; ++r) {
              if (named[r] == mine) sums[dy][dx][r] += grads[r];
            }
          }
        }
      });
    });
#pragma unroll
    for (int dy = 0; dy < Side; ++dy) {
      if (top + dy < job.input.height)
        write_row(job.input.at<S>(at.n, at.channel, top + dy, left), outputs.count,
                  lesser(Side, width - left), sums[dy]);
    }
  }

 private:
  DEVICE void write_row(S* target, int channels, int pixels, const T (&sums)[Side][kWidth]) const {
    if constexpr (Packed) {
#pragma unroll
      for (int dx = 0; dx < Side; ++dx, target = advanced(target, job.input.pixel_stride)) {
        if (dx < pixels) Channels<kWidth, true>{}.write(target, sums[dx]);
      }
    } else {
#pragma unroll
      for (int r = 0; r < kWidth; ++r, target = advanced(target, job.input.channel_stride)) {
        T row[Side];
#pragma unroll
        for (int dx = 0; dx < Side; ++dx) row[dx] = sums[dx][r];
        if (r < channels) Channels<Side>{job.input.pixel_stride, pixels}.write_either(target, row);
      }
    }
  }
};

// The pixel that the index at `at` names, or a negative number.
DEVICE int64_t named_pixel(const MaxPooling& job, Place at) {
  int64_t stored[1];
  Channels<1>{}.read_indices(job.indices, job.pooled.offset(at.n, at.channel, at.pixel), stored);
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
  dispatch_floating(input.dtype, [&]<class S>() {
    dispatch_packing<S>(all_pack<S>(*this), [&]<bool Packed>() {
      indices.present() ? pool<S, Packed, true>(*this) : pool<S, Packed, false>(*this);
    });
  });
}

template <>
void MaxPoolBackward::run<Backend::cuda>() const {
  const Job job(*this);
  const Steps down(y), along(x);
  dispatch_floating(input.dtype, [&]<class S>() {
    dispatch_integer(indices.dtype, [&]<class Index>() {
      if (y.dilation > 1 || x.dilation > 1)
        return for_each_pixel(input.unbatched(), GatherWindows<S, Index, false, 1>{job, down, along});
      dispatch_packing<S>(all_pack<S>(*this), [&]<bool Packed>() {
        for_each_pixel(coarsened(input, 2, 2), GatherWindows<S, Index, Packed, 2>{job, down, along});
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
