#pragma once

#include <algorithm>
#include <span>

#include "core/portable.h"

namespace regionops::inline CPU_CAPABILITY {

// Fills the rest of `numbers` with copies of the first `period`, which must be positive.
template <class T>
void repeat(std::span<T> numbers, int64_t period) {
  for (int64_t done = period; done < std::ssize(numbers); done *= 2)
    std::copy_n(numbers.data(), lesser(done, std::ssize(numbers) - done), &numbers[done]);
}

}  // namespace regionops::inline CPU_CAPABILITY
