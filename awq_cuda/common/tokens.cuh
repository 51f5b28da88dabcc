// Tokens that have been rounded to integers: what transform/ writes and integer/ reads.
//
// A token is a row of signed codes, in the order that the packed weights already have (gemm/layout.h), so that one
// layout serves integer and 16-bit matmuls alike.
//
//   bytes     a vector is 16 inputs; its word q holds inputs 2q, 2q + 8, 2q + 1 and 2q + 9
//   nibbles   a vector is 32 inputs; its word q is `low_nibbles` of word q of those two vectors of bytes
#pragma once

#include "common/numeric.cuh"

namespace awq {

struct alignas(8) TokenScale {
  float scale;
  int code_sum;  // a weight's zero point enters a product through this
};

constexpr uint32_t kLowNibbleOfEachByte = 0x0F0F0F0F;

// Byte i holds the low nibble of the first word's byte i, below that of the second's.
__device__ __forceinline__ uint32_t low_nibbles(uint32_t first, uint32_t second) {
  return (first & kLowNibbleOfEachByte) | (second << 4 & ~kLowNibbleOfEachByte);
}

__device__ __forceinline__ uint32_t high_nibbles(uint32_t first, uint32_t second) {
  return (first >> 4 & kLowNibbleOfEachByte) | (second & ~kLowNibbleOfEachByte);
}

}  // namespace awq
