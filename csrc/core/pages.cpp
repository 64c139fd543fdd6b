#include "core/pages.h"

#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <array>
#include <cstdlib>
#include <ranges>

namespace regionops {

// Before 2.39, glibc puts the ends that it trims off an aligned block in the thread's cache, if that has
// room. Fenced in by them, the freed block is too short for the next of its size, and each result gets cold
// memory (glibc bug 30723). This replaces what the cache holds, which frees such ends, and leaves it full.
void prepare_heap() {
  constexpr size_t kSizes = 7, kCachedOfEach = 7, kTaken = 2 * kCachedOfEach;
  std::array<void* volatile, kSizes * kTaken> blocks;
  for (size_t i = 0; i < blocks.size(); ++i) blocks[i] = std::malloc(24 + 16 * (i / kTaken));
  for (void* block : std::views::reverse(blocks)) std::free(block);
}

void map_pages(void* data, int64_t bytes) {
  constexpr int64_t kLeastBytes = 32 << 20;  // From here on glibc maps every block afresh.
  constexpr int64_t kBatchBytes = 256 << 10;
  constexpr int kPopulateWrite =
      23;  // Older headers lack the name. Older kernels refuse it, which is harmless.
  if (bytes < kLeastBytes) return;
  char* const first = static_cast<char*>(data) + -reinterpret_cast<uintptr_t>(data) % kBatchBytes;
  const int64_t batches = bytes / kBatchBytes - 1;
  unsigned char mapped = 0;
  if (mincore(first + batches / 2 * kBatchBytes, 1, &mapped) != 0 || (mapped & 1) != 0) return;
  torch::stable::parallel_for(0, batches, 1, [&](int64_t begin, int64_t end) {
    for (int64_t batch = begin; batch < end; ++batch)
      madvise(first + batch * kBatchBytes, kBatchBytes, kPopulateWrite);
  });
}

}  // namespace regionops
