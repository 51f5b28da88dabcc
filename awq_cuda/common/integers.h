#pragma once

#include <cstdint>

#include "../../awq_common/host_device.h"

namespace awq {

constexpr int kWarpSize = 32;

// Memory moves in vectors of 16-bit values.
constexpr int kValueBytes = 2;
constexpr int kVectorBytes = 16;
constexpr int kVectorValues = kVectorBytes / kValueBytes;

template <typename Integer>
AWQ_HOST_DEVICE constexpr Integer ceil_div(Integer a, Integer b) {
  return (a + b - 1) / b;
}

template <typename Integer>
AWQ_HOST_DEVICE constexpr Integer round_up(Integer a, Integer multiple) {
  return ceil_div(a, multiple) * multiple;
}

// A divisor that the host has prepared, so that a kernel divides by one multiplication. Dividends are 0 to 2^31 - 1.
class Divisor {
 public:
  constexpr explicit Divisor(int value = 1) : shift_(31), multiplier_(0) {
    while (int64_t(1) << (shift_ - 31) < value) ++shift_;
    multiplier_ = uint32_t((uint64_t(1) << shift_) / uint64_t(value > 0 ? value : 1) + 1);
  }

  friend AWQ_HOST_DEVICE constexpr int operator/(int dividend, const Divisor& divisor) {
    return int(uint64_t(uint32_t(dividend)) * divisor.multiplier_ >> divisor.shift_);
  }

 private:
  int shift_;
  uint32_t multiplier_;
};

}  // namespace awq
