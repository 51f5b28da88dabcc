#pragma once

#include <cstdint>

#include "common/integers.h"

namespace awq {

// Keys or values, as [slot][head][head_size] of 16 bits. Strides count values.
struct Cache {
  uint16_t* data;
  int64_t slot_stride, head_stride;

  AWQ_HOST_DEVICE uint16_t* at(int slot, int head) const { return data + slot * slot_stride + head * head_stride; }
};

}  // namespace awq
