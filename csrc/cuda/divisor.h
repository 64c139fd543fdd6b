#pragma once

#include <bit>

#include "cuda/launch.h"

namespace regionops::cuda {

// Divides by a multiplication wherever the numbers fit 31 bits.
class Divisor {
 public:
  struct Result {
    int64_t quotient, remainder;
  };

  Divisor() = default;
  explicit Divisor(int64_t value) : value_(greater<int64_t>(value, 1)) {
    if (value_ > INT32_MAX) return;
    shift_ = static_cast<uint32_t>(std::bit_width(static_cast<uint32_t>(value_ - 1)));
    magic_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value_) << 32) / value_ + 1);
  }

  HOST_DEVICE int64_t value() const { return value_; }

  // Needs n >= 0, and a value that fits an int.
  DEVICE int quotient(int n) const { return int((__umulhi(uint32_t(n), magic_) + uint32_t(n)) >> shift_); }

  // Needs n >= 0.
  DEVICE Result divide(int64_t n) const {
    if ((n | value_) > INT32_MAX) return {n / value_, n % value_};
    const auto small = uint32_t(quotient(int(n)));
    return {small, uint32_t(n) - small * uint32_t(value_)};
  }

 private:
  int64_t value_ = 1;
  uint32_t magic_ = 1, shift_ = 0;
};

// The same for a value that only the device knows. Its product with any dividend must fit 31 bits.
class SmallDivisor {
 public:
  struct Result {
    int quotient, remainder;
  };

  SmallDivisor() = default;
  DEVICE explicit SmallDivisor(int value)
      : value_(value), magic_((1U << 31) / uint32_t(greater(value, 1)) + 1) {}

  DEVICE Result divide(int n) const {
    const int quotient = int(__umulhi(uint32_t(2 * n), magic_));
    return {quotient, n - quotient * value_};
  }

 private:
  int value_;
  uint32_t magic_;
};

}  // namespace regionops::cuda
