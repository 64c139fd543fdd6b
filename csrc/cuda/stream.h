// Work on the current stream that is not a kernel of ours.
#pragma once

#include <cstdint>

namespace regionops::cuda {

using Counter = unsigned long long;  // What integer atomics take.

void fill_bytes(void* data, int byte, int64_t count);

// Waits for the stream.
void read_back(void* to, const void* from, int64_t bytes);

struct Pairs {
  uint64_t *keys, *values;
};

// Stable, by the low `bits` bits of the keys.
void sort_pairs(Pairs from, Pairs to, int64_t count, int bits);

void exclusive_sum(Counter* values, int64_t count);

}  // namespace regionops::cuda
