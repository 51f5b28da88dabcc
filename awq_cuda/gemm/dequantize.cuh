// Turns a word of codes into an A fragment, (q - zero) * scale, with one rounding.
//
// A code dropped into the mantissa of a constant is that constant plus the code, so no conversion is needed.
#pragma once

#include "common/warp.cuh"
#include "gemm/layout.h"

namespace awq::gemm {

// The scales and zero points of a lane's two rows in one group.
template <typename T>
class Grid {
 public:
  Grid() = default;

  __device__ __forceinline__ Grid(SharedAddress strip, int group_index, int lane) {
    const uint2 words = load_shared_uint2(strip + kStripCodeBytes + group_index * kGroupGridBytes + lane / 4 * 8);
    scale_[0] = scale_of(words.x);
    scale_[1] = scale_of(words.y);
    offset_[0] = biased_zero_of(words.x);
    offset_[1] = biased_zero_of(words.y);
    // See `dequantize`: (1024 + 16 q) / 16 + 960 - (1024 + zero) = q - zero.
    if constexpr (kIsHalf<T>) offset_[1] = __hsub2(Pair<T>::round(960.f, 960.f), offset_[1]);
  }

  __device__ __forceinline__ void dequantize(uint32_t (&fragment)[4], uint32_t codes) const {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int row = r % 2;
      Values centred;
      if (kIsHalf<T> && row == 1) {
        // fp16 has the mantissa to take a byte's upper nibble where it lies, which saves a shift.
        const Values biased = bit_cast<Values>(mask_and_set(codes >> 4 * (r - 1), kLowNibbles << 4, kBias));
        centred = __hfma2(biased, Pair<T>::round(1.f / 16, 1.f / 16), offset_[row]);
      } else {
        centred = __hsub2(bit_cast<Values>(mask_and_set(codes >> 4 * r, kLowNibbles, kBias)), offset_[row]);
      }
      fragment[r] = bit_cast<uint32_t>(__hmul2(centred, scale_[row]));
    }
  }

 private:
  using Values = typename Pair<T>::Type;
  static constexpr uint32_t kLowNibbles = 0x000F000F;
  static constexpr uint32_t kBias = kIsHalf<T> ? 0x64006400 : 0x43004300;  // 1024 or 128: where the last place is 1

  // The zero point lies far below the scale's last place, and is rounded away.
  static __device__ __forceinline__ Values scale_of(uint32_t word) {
    return Pair<T>::round(__uint_as_float(word), __uint_as_float(word));
  }

  static __device__ __forceinline__ Values biased_zero_of(uint32_t word) {
    constexpr uint32_t kZeroUnderBiasTwice = 0x5050;
    return bit_cast<Values>(__byte_perm(word, kBias, kZeroUnderBiasTwice));
  }

  Values scale_[2], offset_[2];
};

// A lane's words of codes for the steps of one half.
struct Codes {
  uint32_t step[kHalfSteps];
};

__device__ __forceinline__ Codes load_codes(SharedAddress strip, int half, int lane) {
  const uint4 words = load_shared_uint4(strip + half * kHalfCodeBytes + lane * kVectorBytes);
  return {{words.x, words.y, words.z, words.w}};
}

}  // namespace awq::gemm
