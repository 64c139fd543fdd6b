// The mean over upright boxes. The samples of a bin merge into one short list of weights per axis, so a box
// is a vertical band followed by a horizontal one, whatever its sampling ratio.
#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include "cpu/parallel.h"
#include "ops/roi_align/cpu_boxes.h"

namespace regionops::inline CPU_CAPABILITY {

template <class T>
struct BoxBands {
  Band<T> y, x;
  bool finite;
};

// What an algorithm keeps of each box.
template <class T, class Box>
class BoxPlans {
 public:
  // `plan(BoxBands&&, Footprint&, memory)` gives a Box or none, and counts the footprint's reads.
  template <class Plan>
  BoxPlans(const RoiPooling& job, std::vector<Footprint>& footprints, const Plan& plan)
      : boxes_(job.pooled.batch) {
    constexpr uintptr_t kMostFetched = 4 << 10;
    footprints.resize(boxes_.size());
    const int64_t bins = job.pooled.height + job.pooled.width;
    std::mutex arenas_mutex;
    parallel_blocks(job.pooled.batch, work_of(job), [&](Range block) {
      std::unique_lock lock(arenas_mutex);
      auto* memory = &arenas_.emplace_back(block.size() * (bins * 80 + 256 + sizeof(Box)));
      lock.unlock();
      dispatch_real(job.rois.dtype, [&]<class G> {
        for (int64_t k = block.begin; k < block.end; ++k) {
          const PlacedRoi<G> box(job, k);
          void* const room = memory->allocate(sizeof(Box), alignof(Box));
          BoxBands<T> bands{band_of(box.roi.y, job.sampling.bins_y, box.height, memory),
                            band_of(box.roi.x, job.sampling.bins_x, box.width, memory), box.roi.finite};
          Footprint& footprint = footprints[k];
          footprint = {k, box.level, box.image, bands.y.reach(), bands.x.reach(), k, {0, job.pooled.pixels()},
                       0};
          if (footprint.rows.empty() || footprint.columns.empty()) footprint.rows = footprint.columns = {};
          std::optional<Box> planned = plan(std::move(bands), footprint, memory);
          if (!planned) continue;
          boxes_[k] = new (room) Box(std::move(*planned));
          // The arena may have moved on to another block.
          const uintptr_t bytes =
              std::bit_cast<uintptr_t>(memory->allocate(1, 1)) - std::bit_cast<uintptr_t>(room);
          footprint.plan = {static_cast<const char*>(room), bytes <= kMostFetched ? bytes : sizeof(Box)};
        }
      });
    });
  }

  bool complete() const { return !std::ranges::contains(boxes_, nullptr); }
  const Box& operator[](int64_t k) const { return *boxes_[k]; }

 private:
  // Judged by a few boxes. Planning a sample costs about as much as moving 32 numbers.
  static int64_t work_of(const RoiPooling& job) {
    const int64_t every = ceil_div(job.pooled.batch, 4);
    int64_t samples = 0;
    dispatch_real(job.rois.dtype, [&]<class G> {
      for (int64_t k = 0; k < job.pooled.batch; k += every) {
        const Roi<G> roi = PlacedRoi<G>(job, k).roi;
        samples += job.pooled.height * clamped(roi.y.visited(), 2, 1024) +
                   job.pooled.width * clamped(roi.x.visited(), 2, 1024);
      }
    });
    return 32 * samples * every;
  }

  template <class G>
  static Band<T> band_of(const BinAxis<G>& axis, int bins, int size, std::pmr::memory_resource* memory) {
    const int64_t per_bin = 2 * int64_t{axis.visited()};
    Band<T> band(bins, lesser(bins * per_bin, size + 2 * int64_t{bins}), memory);
    for (int bin = 0; bin < bins; ++bin) {
      for_each_bin_tap(axis, bin, size, [&](int pixel, G weight) { band.add(pixel, T(weight)); });
      band.end_output();
    }
    return band;
  }

  std::deque<std::pmr::monotonic_buffer_resource> arenas_;
  std::vector<const Box*> boxes_;  // They own nothing outside the arenas.
};

}  // namespace regionops::inline CPU_CAPABILITY
