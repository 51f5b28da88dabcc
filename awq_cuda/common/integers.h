#pragma once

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

}  // namespace awq
