#include "cpu/samples.h"

#include <limits>

#include "cpu/lanes.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int kVectorsAtOnce = 4;

// Some consecutive samples of a group, and its running results: a row of `pitch` numbers for each cell.
template <class T>
struct Batch {
  const SampleRow<T>* rows;
  Range samples;
  int cells, part_mask;
  T *values, *labels;
  int64_t pitch;
};

template <class T, class Visit>
INLINE void for_each_batch(const CellGroup<T>& group, int parts, T* values, T* labels, int64_t pitch,
                           Scratch<SampleRow<T>>& memory, Visit&& visit) {
  constexpr int64_t kRowsAtOnce = 32;
  SampleRow<T>* rows = memory.get(kRowsAtOnce);
  for (int64_t index = 0; index * kRowsAtOnce < group.samples; ++index) {
    const Range samples = block_of(group.samples, kRowsAtOnce, index);
    group.fill(samples, rows);
    visit(Batch<T>{rows, samples, int(group.cells.size()), parts - 1, values, labels, pitch});
  }
}

// Calls `use(u, value)` for each vector of the group.
template <class S, class T, class Group, class Use>
INLINE void interpolate(const SampleRow<T>& row, int cell, const Window& window, int64_t offset, Group group,
                        Use&& use) {
  using V = typename Group::Value;
  if (row.top[cell] < 0) [[unlikely]] {
    return each(group, [&](auto u) INLINE_LAMBDA { use(u, V(0)); });
  }
  const S *top = window.rows.at<const S>(row.top[cell]) + offset,
          *bottom = window.rows.at<const S>(row.bottom[cell]) + offset;
  const int64_t left = row.left[cell] * window.pixel_stride, right = row.right[cell] * window.pixel_stride;
  each(group, [&](auto u) INLINE_LAMBDA {
    V sum = V(row.top_left[cell]) * group.get(top + left, u);
    sum = multiply_add(V(row.top_right[cell]), group.get(top + right, u), sum);
    sum = multiply_add(V(row.bottom_left[cell]), group.get(bottom + left, u), sum);
    use(u, multiply_add(V(row.bottom_right[cell]), group.get(bottom + right, u), sum));
  });
}

// `channel` is where a single number is; vectors carry their own place.
template <Reduction How, bool Labelled, class S, class T, class Group>
INLINE void reduce_cell(const Batch<T>& batch, const Window& window, bool first_leads, int cell,
                        int64_t channel, Group group) {
  using V = typename Group::Value;
  const int64_t offset = (cell & batch.part_mask) * window.part_stride + channel * window.channel_stride;
  T *values = batch.values + cell * batch.pitch + channel,
    *labels = batch.labels + cell * batch.pitch + channel;
  int64_t sample = batch.samples.begin;
  const SampleRow<T>* row = batch.rows;
  Values<Group> result, winner;
  each(group, [&](auto u) INLINE_LAMBDA {
    const T start = How == Reduction::max ? -std::numeric_limits<T>::infinity() : 0;
    result[u] = sample == 0 ? V(start) : group.get(values, u);
    if constexpr (Labelled) {
      winner[u] =
          How == Reduction::max && sample == 0 ? V(label<T>(first_leads ? 0 : -1)) : group.get(labels, u);
    }
  });
  if (How == Reduction::max && first_leads && sample == 0) {
    interpolate<S>(*row++, cell, window, offset, group,
                   [&](auto u, V value) INLINE_LAMBDA { result[u] = value; });
    ++sample;
  }
  for (; sample < batch.samples.end; ++sample) {
    const V number(label<T>(sample));
    interpolate<S>(*row++, cell, window, offset, group, [&](auto u, V value) INLINE_LAMBDA {
      if constexpr (How == Reduction::mean) {
        result[u] = result[u] + value;
      } else if constexpr (How == Reduction::max) {
        if constexpr (Labelled) winner[u] = choose(native(value) > native(result[u]), number, winner[u]);
        result[u] = choose(native(value) > native(result[u]), value, result[u]);
      } else {
        result[u] = choose(native_labels(winner[u]) == native_labels(number), value, result[u]);
      }
    });
  }
  each(group, [&](auto u) INLINE_LAMBDA {
    group.put(values, u, result[u]);
    if constexpr (How == Reduction::max && Labelled) group.put(labels, u, winner[u]);
  });
}

template <Reduction How, bool Labelled, class S, class T>
void reduce(const Batch<T> batch, const Window window, bool first_leads) {
  const int64_t channels = window.channels.size();
  const int64_t readable = window.rows.table != nullptr ? batch.pitch : channels;  // A ring pads its pixels.
  for (int cell = 0; cell < batch.cells; ++cell) {
    if (cell % kCellsPerStep == 0) window.ahead->step();
    if (window.channel_stride != 1 || readable == 1) {
      for (int64_t c = 0; c < channels; ++c)
        reduce_cell<How, Labelled, S>(batch, window, first_leads, cell, c, Single<T>{});
    } else {
      partition<T, kVectorsAtOnce>(readable, [&](auto group) INLINE_LAMBDA {
        reduce_cell<How, Labelled, S>(batch, window, first_leads, cell, 0, group);
      });
    }
  }
}

// Cells are the inner loop: the samples of one cell land on the same pixels, and would wait for each other.
template <bool Selected, class T, class Group>
INLINE void spread_cells(const Batch<T>& batch, const Window& window, Group group) {
  using V = typename Group::Value;
  const SampleRow<T>* row = batch.rows;
  for (int64_t sample = batch.samples.begin; sample < batch.samples.end; ++sample, ++row) {
    const auto number = native_labels(V(label<T>(sample)));
    if (sample < kGroupCells / kCellsPerStep) window.ahead->step();
    for (int cell = 0; cell < batch.cells; ++cell) {
      if (row->top[cell] < 0) continue;
      Values<Group> grad;
      each(group, [&](auto u) INLINE_LAMBDA {
        grad[u] = group.get(batch.values + cell * batch.pitch, u);
        if constexpr (Selected) {
          grad[u] =
              choose(native_labels(group.get(batch.labels + cell * batch.pitch, u)) == number, grad[u], V(0));
        }
      });
      row->spread(cell, window, 0, group, grad);
    }
  }
}

template <bool Selected, class T>
void spread(const Batch<T> batch, const Window window) {
  if (window.pixel_stride == 1) return spread_cells<Selected>(batch, window, Single<T>{});
  partition<T, kVectorsAtOnce>(
      batch.pitch, [&](auto group) INLINE_LAMBDA { spread_cells<Selected>(batch, window, group); });
}

template <class T, class Update>
INLINE void update_all(T* values, int64_t count, Update&& update) {
  for (int64_t i = 0; i < count; i += kLanes<T>) store(values + i, update(load<T>(values + i)));
}

}  // namespace

template <class T>
void SamplePooler<T>::forward(const CellGroup<T>& group, const Window& window) {
  const int64_t pitch = round_up(window.channels.size(), kLanes<T>), size = group.cells.size() * pitch;
  const Patch patch{group.n, window.channels, group.cells};
  const Reduction how = pooled_.reduction;
  T *values = staging_.get(2 * kGroupCells * pitch), *labels = values + size;

  if (group.samples == 0) std::fill_n(values, size, T(0)), std::fill_n(labels, size, label<T>(-1));
  if (how == Reduction::select) read_patch(pooled_.argmax, patch, labels, pitch);
  for_each_batch(group, parts_, values, labels, pitch, rows_, [&](const Batch<T>& batch) {
    dispatch_storage<T>(window.rows.dtype, [&]<class S>() {
      if (how == Reduction::mean) return reduce<Reduction::mean, false, S>(batch, window, false);
      if (how == Reduction::select) return reduce<Reduction::select, true, S>(batch, window, false);
      (pooled_.argmax.present()
           ? reduce<Reduction::max, true, S, T>
           : reduce<Reduction::max, false, S, T>)(batch, window, pooled_.first_sample_leads);
    });
  });

  if (how == Reduction::mean) {
    update_all(values, size, [&](Vec<T> sum) { return sum * Vec<T>(group.weight); });
  } else if (how == Reduction::max && !pooled_.first_sample_leads) {
    update_all(values, size, [&](Vec<T> best) {
      return choose(native(best) > -std::numeric_limits<T>::infinity(), best, Vec<T>(0));
    });
  }
  write_patch(pooled_.values, patch, values, pitch);
  if (how == Reduction::max && pooled_.argmax.present()) write_patch(pooled_.argmax, patch, labels, pitch);
}

template <class T>
void SamplePooler<T>::backward(const CellGroup<T>& group, const Window& window) {
  const int64_t pitch = round_up(window.channels.size(), kLanes<T>), size = group.cells.size() * pitch;
  const Patch patch{group.n, window.channels, group.cells};
  const bool selected = pooled_.reduction != Reduction::mean;
  T *values = staging_.get(2 * kGroupCells * pitch), *labels = values + size;

  if (window.channels.size() < pitch) std::fill_n(values, 2 * size, T(0));
  read_patch(pooled_.values, patch, values, pitch);
  if (selected) {
    read_patch(pooled_.argmax, patch, labels, pitch);
  } else {
    update_all(values, size, [&](Vec<T> grad) { return grad * Vec<T>(group.weight); });
  }
  for_each_batch(group, parts_, values, labels, pitch, rows_, [&](const Batch<T>& batch) {
    selected ? spread<true>(batch, window) : spread<false>(batch, window);
  });
}

template class SamplePooler<float>;
template class SamplePooler<double>;

}  // namespace regionops::inline CPU_CAPABILITY
