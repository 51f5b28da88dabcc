#pragma once

#include <cstdint>

#include "common/integers.h"

namespace awq {

// Keys or values, as [slot][head][16-bit units]. Strides count units.
//
// A unit is a value, or else two or four codes: of a vector's values, number 8 n + u is field n of unit u. That is the
// order in which the tensor cores take both keys and values. A second cache then holds each row's grid, a scale and a
// centre, and a value is (code - 2^(bits - 1)) * scale + centre.
struct Cache {
  uint16_t* data;
  int slot_stride;
  int64_t head_stride;

  AWQ_HOST_DEVICE uint16_t* at(int slot, int head) const {
    return data + int64_t(slot) * slot_stride + head * head_stride;
  }
};

}  // namespace awq
