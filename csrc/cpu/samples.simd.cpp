#include "cpu/samples.h"

#include <limits>

#include "cpu/reduce.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int kVectorsAtOnce = 4;

// Some consecutive samples of a group, and its running results: a row of `pitch` numbers for each cell.
template <class T>
struct Batch {
  const SampleTable<T>* table;
  Range samples;
  int cells;
  T *values, *labels;
  int64_t pitch;
};

template <class T, class Visit>
INLINE void for_each_batch(const CellGroup<T>& group, T* values, T* labels, int64_t pitch,
                           SampleTable<T>& table, Visit&& visit) {
  const int cells = int(group.cells.size()), at_once = kMostSlots / cells;
  for (int64_t index = 0; index * at_once < group.samples; ++index) {
    const Range samples = block_of(group.samples, at_once, index);
    group.fill(samples, table);
    visit(Batch<T>{&table, samples, cells, values, labels, pitch});
  }
}

// Calls `use(u, value)` for each vector of the group.
template <class S, class T, class Group, class Use>
INLINE void interpolate(const SampleTable<T>& table, int64_t slot, const Window& window, int64_t offset,
                        Group group, Use&& use) {
  using V = Group::Value;
  if (table.top[slot] < 0) [[unlikely]] {
    return each(group, [&](auto u) INLINE_LAMBDA { use(u, V(0)); });
  }
  const S *top = window.rows.at<const S>(table.top[slot]) + offset,
          *bottom = window.rows.at<const S>(table.bottom[slot]) + offset;
  const int64_t left = table.left[slot] * window.pixel_stride,
                right = table.right[slot] * window.pixel_stride;
  each(group, [&](auto u) INLINE_LAMBDA {
    V sum = V(table.top_left[slot]) * group.get(top + left, u);
    sum = multiply_add(V(table.top_right[slot]), group.get(top + right, u), sum);
    sum = multiply_add(V(table.bottom_left[slot]), group.get(bottom + left, u), sum);
    use(u, multiply_add(V(table.bottom_right[slot]), group.get(bottom + right, u), sum));
  });
}

template <class S, class T, class Reducer>
void reduce(const Batch<T> batch, const Window window, Reducer /*how*/) {
  const int64_t channels = window.channels.size();
  const int64_t readable = window.rows.table != nullptr ? batch.pitch : channels;  // A ring pads its pixels.
  for (int cell = 0; cell < batch.cells; ++cell) {
    if (cell % kCellsPerStep == 0) window.ahead->step();
    // `channel` is where a single number is; vectors carry their own place.
    const auto take = [&](int64_t channel, auto group) INLINE_LAMBDA {
      const int64_t at = cell * batch.pitch + channel;
      Reducer::template take<false>(batch.samples, batch.values + at, batch.labels + at, group,
                                    [&](int64_t sample, auto&& use) INLINE_LAMBDA {
                                      interpolate<S>(*batch.table,
                                                     (sample - batch.samples.begin) * batch.cells + cell,
                                                     window, channel * window.channel_stride, group, use);
                                    });
    };
    if (window.channel_stride != 1 || readable == 1) {
      for (int64_t c = 0; c < channels; ++c) take(c, Single<T>{});
    } else {
      partition<T, kVectorsAtOnce>(readable, [&](auto group) INLINE_LAMBDA { take(0, group); });
    }
  }
}

// Cells are inside samples: the samples of one cell land on the same pixels, and would wait for each other.
// `for_each_group(body)` covers the channels.
template <bool Selected, class T, class ForEachGroup>
INLINE void spread_cells(const Batch<T>& batch, const Window& window, ForEachGroup&& for_each_group) {
  int64_t slot = 0;
  for (int64_t sample = batch.samples.begin; sample < batch.samples.end; ++sample) {
    if (sample < kGroupCells / kCellsPerStep) window.ahead->step();
    for (int cell = 0; cell < batch.cells; ++cell, ++slot) {
      if (batch.table->top[slot] < 0) continue;
      for_each_group([&]<class Group>(Group group) INLINE_LAMBDA {
        using V = Group::Value;
        Values<Group> grad;
        each(group, [&](auto u) INLINE_LAMBDA {
          grad[u] = group.get(batch.values + cell * batch.pitch, u);
          if constexpr (Selected) {
            const auto winner = native_labels(group.get(batch.labels + cell * batch.pitch, u));
            grad[u] = choose(winner == Label<T>(sample), grad[u], V(0));
          }
        });
        batch.table->spread(slot, window, 0, group, grad);
      });
    }
  }
}

template <bool Selected, class T>
void spread(const Batch<T> batch, const Window window) {
  const auto with_one = [&](auto group) INLINE_LAMBDA {
    spread_cells<Selected>(batch, window, [group](auto&& body) INLINE_LAMBDA { body(group); });
  };
  if (window.pixel_stride == 1) return with_one(Single<T>{});
  if (batch.pitch <= kVectorsAtOnce * kLanes<T>) return partition<T, kVectorsAtOnce>(batch.pitch, with_one);
  // Deep pixels are walked in the order of memory. Slices of them would crowd a few sets of the cache.
  spread_cells<Selected>(batch, window,
                         [&](auto&& body) INLINE_LAMBDA { partition<T, kVectorsAtOnce>(batch.pitch, body); });
}

// Visits the winners alone, one number at a time, so that the time does not follow the samples.
template <class T>
void spread_winners(const CellGroup<T>& group, const T* grads, const T* labels, int64_t pitch,
                    SampleTable<T>& table, const Window window) {
  Picks picks;
  std::array<int64_t, kGroupCells> channels;
  int count = 0;
  const auto flush = [&] {
    group.fill_picked(picks, table);
    for (int at = 0; at < count; ++at) {
      if (table.top[at] >= 0)
        table.spread(at, window, channels[at], Single<T>{}, {grads[picks.cell[at] * pitch + channels[at]]});
    }
    count = 0;
  };
  for (int cell = 0; cell < group.cells.size(); ++cell) {
    if (cell % kCellsPerStep == 0) window.ahead->step();
    for (int64_t c = 0; c < window.channels.size(); ++c) {
      const int64_t winner = native_labels(labels[cell * pitch + c]);
      if (!Range{0, group.samples}.holds(winner)) continue;
      picks.cell[count] = cell, picks.sample[count] = int(winner), channels[count] = c;
      if (++count == kGroupCells) flush();
    }
  }
  if (count > 0) flush();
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
  for_each_batch(group, values, labels, pitch, *table_.get(1), [&](const Batch<T>& batch) {
    dispatch_storage<T>(window.rows.dtype, [&]<class S> {
      const auto by = [&](auto reducer) { reduce<S>(batch, window, reducer); };
      how == Reduction::mean ? by(Reducer<Reduction::mean, false>{})
                             : dispatch_winner(how, pooled_.argmax, by);
    });
  });

  if (how == Reduction::mean) {
    update_all(values, size, [&](Vec<T> sum) { return sum * Vec<T>(group.weight); });
  } else if (how == Reduction::max) {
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
    // The order of the sums differs, so the choice must not depend on the window.
    if (group.samples >= lesser(2 * pooled_.values.channels, 4 * kLanes<T>))
      return spread_winners(group, values, labels, pitch, *table_.get(1), window);
  } else {
    update_all(values, size, [&](Vec<T> grad) { return grad * Vec<T>(group.weight); });
  }
  for_each_batch(group, values, labels, pitch, *table_.get(1), [&](const Batch<T>& batch) {
    selected ? spread<true>(batch, window) : spread<false>(batch, window);
  });
}

template class SamplePooler<float>;
template class SamplePooler<double>;

}  // namespace regionops::inline CPU_CAPABILITY
