// The backward as a scatter, for the windows that are not gathered.
//
// A task owns a strip of rows in a few planes and adds, in row order, the outputs whose windows reach it.
// Rows are zeroed just before their first window, so they are still in cache.
#include <atomic>
#include <numeric>

#include "cpu/scratch.h"
#include "cpu/streaming.h"
#include "ops/max_pool/cpu_folding.h"
#include "ops/max_pool/cpu_gather.h"
#include "ops/max_pool/cpu_indices.h"
#include "ops/max_pool/cpu_scatter.h"
#include "ops/max_pool/cpu_shifts.h"

namespace regionops {
namespace {

// Most of a sparse result is only zeroed, which is fastest in long runs that were not prefetched.
bool is_sparse(const MaxPooling& job) { return job.input.pixels() >= 8 * job.pooled.pixels(); }

template <class T>
bool holds_sums(Buffer result) {
  return size_of(result.dtype) == sizeof(T);
}

// Whether the sums are made in scratch memory, and then sent around the caches.
template <class T>
bool sends_sums(const MaxPooling& job) {
  constexpr int64_t kSize = sizeof(T);
  const int64_t open_rows = lesser(job.y.inputs, job.y.span() + Decoder::rows_in_chunk(job) * job.y.stride);
  return holds_sums<T>(job.input) && Streamer::pays_for(job.input.numel() * kSize) &&
         Streamer::fits(open_rows * job.x.inputs * job.input.depth() * kSize);
}

// How much of the result is zeroed at a time.
template <class T>
int64_t piece_numbers(const MaxPooling& job) {
  return is_sparse(job) && !sends_sums<T>(job) ? (256 << 10) / size_of(job.input.dtype) : 8 << 10;
}

// Unlike taps, pixel numbers can leave their windows.
template <class T>
bool cannot_clash(const MaxPooling& job) {
  return std::is_floating_point_v<T> || job.compact();
}

// From scratch memory to the result.
template <class T>
void finish_sums(const T* sums, Buffer target, int64_t count) {
  if (holds_sums<T>(target)) return stream_bytes(target.data, sums, count * sizeof(T));
  if constexpr (std::is_floating_point_v<T>) copy_matrix<T>(tile_of(sums, 0), {target}, 1, count);
}

// The rows of a few planes that are being added to, either in the result itself or in scratch memory.
template <class T>
class OpenRows {
 public:
  OpenRows(const Image& image, bool in_place)
      : image_(image), row_size_(image.width * image.depth()), in_place_(in_place) {}

  Range rows() const { return open_; }

  // At most `most` of `rows` will be open at a time.
  void start(Range planes, Range rows, int64_t most) {
    planes_ = planes;
    open_ = {rows.begin, rows.begin};
    held_ = {rows.begin, rows.begin + lesser(rows.size(), 2 * most)};
    if (!in_place_) wide_ = memory_.get(planes.size() * held_.size() * row_size_);
  }

  T* at(int64_t p, int64_t y) const {
    return in_place_ ? target(p, y).template as<T>()
                     : wide_ + (p * held_.size() + y - held_.begin) * row_size_;
  }

  // Finishes the rows before `next`, and zeroes those of `next` that are new.
  void move_to(Range next) {
    const Range done{open_.begin, lesser(next.begin, open_.end)},
        kept{next.begin, greater(next.begin, open_.end)};
    const bool slides = !in_place_ && next.end > held_.end;
    for (int64_t p = 0; p < planes_.size(); ++p) {
      if (!in_place_ && !done.empty())
        finish_sums(at(p, done.begin), target(p, done.begin), done.size() * row_size_);
      if (next.begin > open_.end)
        std::memset(target(p, open_.end).data, 0,
                    (next.begin - open_.end) * row_size_ * size_of(image_.dtype));
      if (slides && !kept.empty())
        std::memmove(at(p, held_.begin), at(p, kept.begin), kept.size() * row_size_ * sizeof(T));
    }
    if (slides) held_ = {next.begin, next.begin + held_.size()};
    for (int64_t p = 0; p < planes_.size() && next.end > kept.end; ++p)
      std::memset(at(p, kept.end), 0, (next.end - kept.end) * row_size_ * sizeof(T));
    open_ = next;
  }

 private:
  Buffer target(int64_t p, int64_t y) const {
    return image_ + ((planes_.begin + p) * image_.height + y) * row_size_;
  }

  Image image_;
  int64_t row_size_;
  bool in_place_;
  Range planes_, open_, held_;
  Scratch<T> memory_;
  T* wide_ = nullptr;
};

template <class T>
class StripAdder {
 public:
  // A piece is `piece` rows of outputs, for which rows are opened together.
  StripAdder(const MaxPooling& job, const Decoder& decoder, int64_t piece)
      : job_(job),
        decoder_(decoder),
        piece_(piece),
        sends_(sends_sums<T>(job)),
        open_(job.input, holds_sums<T>(job.input) && !sends_) {}

  // Returns whether the strip is complete, which it may not be if an index left its window.
  bool run(Range planes, Range rows) {
    const PoolAxis& y = job_.y;
    const Range outputs = outputs_over(rows);
    open_.start(planes, rows, lesser(y.inputs, lesser(piece_, y.inputs) * y.stride + y.dilation * y.kernel));
    bool complete = true;
    for (int64_t first = outputs.begin; first < outputs.end; first += piece_) {
      const Range piece{first, lesser(first + piece_, outputs.end)};
      const Range reach = piece.size() == y.outputs ? Range{0, y.inputs} : y.reach(piece);
      if (Lookahead::pays_for(job_.input)) expect_after(planes, piece);
      open_.move_to({clamped(reach.begin, rows.begin, rows.end), clamped(reach.end, rows.begin, rows.end)});
      for (int64_t row = piece.begin; row < piece.end; row += decoder_.rows_at_once())
        complete &= add(planes, {row, lesser(row + decoder_.rows_at_once(), piece.end)});
    }
    open_.move_to({rows.end, rows.end});
    return complete;
  }

 private:
  Range outputs_over(Range rows) const {
    Range outputs = job_.y.windows_over(rows);
    // Every output is visited by some strip, if only to be checked.
    outputs.begin = rows.begin == 0 ? 0 : lesser(outputs.begin, job_.y.windows_over({0, rows.begin}).end);
    if (rows.end == job_.y.inputs) outputs.end = job_.y.outputs;
    if (job_.compact()) return outputs;
    // Pixel numbers are checked against the rows that their whole chunk reaches.
    const int64_t chunk = decoder_.rows_at_once();
    return {outputs.begin / chunk * chunk, lesser(round_up(outputs.end, chunk), job_.y.outputs)};
  }

  // Fetches the next piece during this one.
  void expect_after(Range planes, Range piece) {
    if (piece.end == job_.y.outputs)
      planes = {planes.end, lesser(planes.end + planes.size(), job_.input.planes())}, piece.end = 0;
    const Range next{piece.end, lesser(piece.end + piece_, job_.y.outputs)};
    const auto push = [&](Lookahead& ahead, const Image& image, Range part) {
      const int64_t row = image.width * image.depth();
      ahead.push({image + (planes.begin * image.height + part.begin) * row, image.height * row},
                 planes.size(), part.size() * row);
    };
    const Range rows{next.begin > 0 ? job_.y.reach(piece).end : 0, job_.y.reach(next).end};
    const int64_t steps = planes.size() * next.size() * decoder_.row_size() / kStepNumbers;
    ahead_.input.restart(steps);
    ahead_.output.restart(steps);
    push(ahead_.input, job_.indices, next);
    push(ahead_.input, job_.pooled, next);
    if (!is_sparse(job_) && !sends_) push(ahead_.output, job_.input, rows);
  }

  bool add(Range planes, Range chunk) {
    const int64_t count = chunk.size() * decoder_.row_size();
    const Range rows = open_.rows();
    int* pixels = pixels_.get(planes.size() * count);
    Matrix grads{job_.pooled + decoder_.start(planes.begin, chunk.begin), decoder_.start(1, 0)};
    if constexpr (std::is_floating_point_v<T>) {
      if (!holds_sums<T>(job_.input)) {
        const Matrix widened = tile_of(grads_.get(planes.size() * count), count);
        copy_matrix<T>(std::exchange(grads, widened), widened, planes.size(), count);
      }
    }
    bool regular = true;
    std::array<Scatter<T>, kPlanesAtOnce> each_plane{};
    for (int64_t p = 0; p < planes.size(); ++p) {
      regular &=
          decoder_.decode(planes.begin + p, chunk, pixels + p * count, int(rows.begin * job_.x.inputs));
      each_plane[p] = {pixels + p * count, grads.row(p).as<T>(), open_.at(p, rows.begin)};
    }
    const Range reach = job_.y.reach(chunk);
    const bool all_owned =
        regular && cannot_clash<T>(job_) && reach.begin >= rows.begin && reach.end <= rows.end;
    const bool clashed =
        (all_owned ? scatter<false, T> : scatter<true, T>)(each_plane.data(), planes.size(), count,
                                                           job_.input.depth(), rows.size() * job_.x.inputs,
                                                           ahead_) != 0;
    return !clashed && (regular || job_.compact() || rows.size() == job_.y.inputs);
  }

  const MaxPooling& job_;
  const Decoder& decoder_;
  int64_t piece_;
  bool sends_;
  OpenRows<T> open_;
  Scratch<T> grads_;
  Scratch<int> pixels_;
  Lookaheads ahead_;
};

// Returns whether the result is complete. With `whole_planes`, a floating T always is.
template <class T>
bool add_in_strips(const MaxPooling& job, bool whole_planes) {
  const Decoder decoder(job);
  const PoolAxis& y = job.y;
  const bool shallow = job.input.depth() == 1 && job.x.kernel > 2 * job.x.stride;
  const int64_t together = shallow ? kPlanesAtOnce : 1, groups = ceil_div(job.input.planes(), together);
  const int64_t work = job.input.numel() + 4 * job.pooled.numel();
  int64_t strip = y.inputs, piece = y.outputs;
  if (!whole_planes) {
    // Strips repeat the windows that overlap both.
    const int64_t overlap = lesser(y.span() - y.stride, y.inputs);
    const auto fitting = [&](int64_t overlaps) { return y.inputs / greater<int64_t>(2, overlaps * overlap); };
    const int64_t threads = threads_for(work), wanted = ceil_div(tasks_for(threads), groups);
    const int64_t most = greater(fitting(8), lesser(ceil_div(threads, groups), fitting(2)));
    strip = round_up(ceil_div(y.inputs, clamped<int64_t>(wanted, 1, greater<int64_t>(most, 1))), y.stride);
    const int64_t pieces = greater<int64_t>(
        1, job.input.pixels() * job.input.depth() * (is_sparse(job) ? together : 1) / piece_numbers<T>(job));
    piece = round_up(ceil_div(y.outputs, pieces), decoder.rows_at_once());
  }
  const int64_t strips = ceil_div(y.inputs, strip);
  std::atomic<bool> complete = true;
  parallel_blocks(groups * strips, work, [&](Range block) {
    StripAdder<T> adder(job, decoder, piece);
    for (int64_t i = block.begin; i < block.end; ++i) {
      if (!adder.run(block_of(job.input.planes(), together, i / strips),
                     block_of(y.inputs, strip, i % strips)))
        complete = false;
    }
  });
  return complete;
}

template <class T>
bool has_small_planes(const MaxPooling& job) {
  return job.input.depth() == 1 && job.pooled.pixels() <= 4 * kChunkNumbers &&
         job.input.pixels() * kPlanesAtOnce <=
             lesser(piece_numbers<T>(job), job.input.numel() / 16 + (8 << 10));
}

// Many are decoded, zeroed and converted as one. Returns whether the result is complete.
template <class T>
bool add_small_planes(const MaxPooling& job) {
  const int64_t inputs = job.input.pixels(), outputs = job.pooled.pixels();
  const int64_t most = clamped<int64_t>(
      lesser(4 * kChunkNumbers / outputs, piece_numbers<T>(job) / inputs) / kPlanesAtOnce, 1, 16);
  const int64_t group = lesser(most * kPlanesAtOnce, job.input.planes());
  const Decoder decoder(job, group);
  const bool widens = !holds_sums<T>(job.input), in_place = !widens && !sends_sums<T>(job);
  std::atomic<bool> complete = true;
  parallel_blocks(
      ceil_div(job.input.planes(), group), job.input.numel() + 4 * job.pooled.numel(), [&](Range block) {
        Scratch<int> pixel_memory;
        Scratch<T> wide_memory;
        int* pixels = pixel_memory.get(group * outputs);
        T* wide = wide_memory.get(in_place ? 0 : group * (inputs + outputs));
        for (int64_t i = block.begin; i < block.end; ++i) {
          const Range planes = block_of(job.input.planes(), group, i);
          const Matrix source{job.pooled + planes.begin * outputs}, target{job.input + planes.begin * inputs};
          T *sums = in_place ? target.as<T>() : wide,
            *grads = widens ? wide + group * inputs : source.as<T>();
          std::memset(sums, 0, planes.size() * inputs * sizeof(T));
          const bool regular = decoder.decode(planes.begin, {0, planes.size() * job.y.outputs}, pixels);
          if constexpr (std::is_floating_point_v<T>) {
            if (widens) copy_matrix<T>(source, tile_of(grads, 0), 1, planes.size() * outputs);
          }
          for_each_run<kPlanesAtOnce>(planes.size(), [&](int64_t first, auto count) INLINE_LAMBDA {
            std::array<Scatter<T>, decltype(count)::value> each_plane;
            for (int64_t p = first; Scatter<T>& plane : each_plane)
              plane = {pixels + p * outputs, grads + p * outputs, sums + p * inputs}, ++p;
            constexpr int kCount = decltype(count)::value;
            const auto add = regular && cannot_clash<T>(job) ? scatter_together<false, kCount, 1, T>
                                                             : scatter_together<true, kCount, 1, T>;
            if (add(each_plane.data(), {0, outputs}, inputs) != 0) complete = false;
          });
          if (!in_place) finish_sums(sums, target, planes.size() * inputs);
        }
      });
  return complete;
}

bool windows_overlap(const PoolAxis& axis) {
  return axis.outputs > 1 && axis.kernel > axis.stride / std::gcd(axis.stride, axis.dilation);
}

}  // namespace

template <>
void MaxPoolBackward::run<kBackend>() const {
  const auto check_indices = [&] { for_each_chunk(*this, Decoder(*this), [](auto... /*unused*/) {}); };
  if (check_first) check_indices();
  if (add_shifted_gradients(*this)) return;
  if (const auto taken = gather_gradients(folded(*this))) {
    if (*taken != pooled.numel()) check_indices();
    return;
  }
  const auto add = [&]<class T>(bool whole_planes) {
    return has_small_planes<T>(*this) ? add_small_planes<T>(*this) : add_in_strips<T>(*this, whole_planes);
  };
  const bool only_moves = !windows_overlap(y) && !windows_overlap(x);
  dispatch_floating(input.dtype, [&]<class S> {
    using Bits = std::conditional_t<sizeof(S) == 2, uint16_t, std::make_unsigned_t<Label<S>>>;
    if (only_moves && (compact() || sizeof(S) == 2) ? add.operator()<Bits>(false)
                                                    : add.operator()<Acc<S>>(false))
      return;
    add.operator()<Acc<S>>(true);
  });
}

}  // namespace regionops
