// From a cache's rows in shared memory to B fragments. common/cache.h has the layout of codes.
#pragma once

#include "common/warp.cuh"

namespace awq::attention {

// The scales and centres of a register's two values, each as a pair of T.
struct Grids {
  uint32_t scales, centres;
};

__device__ __forceinline__ Grids join_grids(uint32_t low, uint32_t high) {
  return {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
}

// Field `field` of a word's two 16-bit units, as a pair of T.
//
// A code dropped into the mantissa of a constant is that constant plus the code. bf16 has room for a nibble only.
template <typename T, int kBits>
__device__ __forceinline__ uint32_t dequantize(uint32_t units, int field, Grids grids) {
  if constexpr (kBits == 16) {
    return units;
  } else {
    using Values = typename Pair<T>::Type;
    constexpr uint32_t kBiasBits = kIsHalf<T> ? 0x64006400 : 0x43004300, kNibbles = 0x000F000F;
    constexpr float kBias = kIsHalf<T> ? 1024 : 128, kMiddle = 1 << (kBits - 1);
    const auto twice = [](float value) { return Pair<T>::round(value, value); };
    const auto biased = [&](int shift, uint32_t mask) {
      return bit_cast<Values>(mask_and_set(units >> shift, mask, kBiasBits));
    };
    Values centred;
    if (kBits == 8 && !kIsHalf<T>) {
      const Values upper = __hfma2(biased(8 * field + 4, kNibbles), twice(16), twice(-17 * kBias - kMiddle));  // exact
      centred = __hadd2(upper, biased(8 * field, kNibbles));
    } else if (kBits == 4 && kIsHalf<T> && field % 2) {  // where it lies, which saves a shift
      centred = __hfma2(biased(field / 2 * 8, kNibbles << 4), twice(1.f / 16), twice(-kBias / 16 - kMiddle));
    } else {
      centred = __hsub2(biased(kBits * field, kBits == 8 ? 0x00FF00FF : kNibbles), twice(kBias + kMiddle));
    }
    return bit_cast<uint32_t>(__hfma2(centred, bit_cast<Values>(grids.scales), bit_cast<Values>(grids.centres)));
  }
}

}  // namespace awq::attention
