// From shared memory to the tensor cores' fragments: weights as A, activations as B.
#pragma once

#include "common/warp.cuh"
#include "gemm/layout.h"

namespace awq::gemm {

// A lane's words of codes for one half of a subpanel.
struct Codes {
  uint32_t step[kHalfSteps];
};

__device__ __forceinline__ Codes load_codes(SharedAddress subpanel, int half, int lane) {
  const uint4 words = load_shared_uint4(subpanel + half * kHalfCodeBytes + lane * kVectorBytes);
  return {{words.x, words.y, words.z, words.w}};
}

// The scales and zero points of a lane's two rows in one group.
//
// A code dropped into the mantissa of a constant is that constant plus the code, so no conversion is needed.
template <typename T>
class Dequantizer {
 public:
  Dequantizer() = default;

  __device__ __forceinline__ Dequantizer(SharedAddress subpanel, int group_index, int lane) {
    const uint2 words =
        load_shared_uint2(subpanel + kSubpanelCodeBytes + group_index * kGroupScaleBytes + lane / 4 * 8);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t word = row ? words.y : words.x;
      wide_scale_[row] = __uint_as_float(word);  // the zero point changes it by 2^-19 at most
      scale_[row] = Pair<T>::round(wide_scale_[row], wide_scale_[row]);
      offset_[row] = bit_cast<Values>(__byte_perm(word, kBias, kZeroUnderBiasTwice));
    }
    // See `subtract_zero`: (1024 + 16 q) / 16 + 960 - (1024 + zero) = q - zero.
    if constexpr (kIsHalf<T>) offset_[1] = __hsub2(Pair<T>::round(960.f, 960.f), offset_[1]);
  }

  // The fragment q - zero, which is exact. Its sums then go through `add_scaled`.
  __device__ __forceinline__ void subtract_zero(uint32_t (&fragment)[4], uint32_t codes) const {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int row = r % 2;
      if (kIsHalf<T> && row == 1) {
        // fp16 has the mantissa to take a byte's upper nibble where it lies, which saves a shift.
        const Values biased = bit_cast<Values>(mask_and_set(codes >> r / 2 * 8, kLowNibbles << 4, kBias));
        fragment[r] = bit_cast<uint32_t>(__hfma2(biased, Pair<T>::round(1.f / 16, 1.f / 16), offset_[row]));
      } else {
        const Values biased = bit_cast<Values>(mask_and_set(codes >> r * 4, kLowNibbles, kBias));
        fragment[r] = bit_cast<uint32_t>(__hsub2(biased, offset_[row]));
      }
    }
  }

  __device__ __forceinline__ void add_scaled(float (&sums)[4], const float (&unscaled)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(unscaled[i], wide_scale_[i / 2], sums[i]);
  }

  // The fragment (q - zero) * scale, rounded to T.
  __device__ __forceinline__ void dequantize(uint32_t (&fragment)[4], uint32_t codes) const {
    subtract_zero(fragment, codes);
#pragma unroll
    for (int r = 0; r < 4; ++r) fragment[r] = bit_cast<uint32_t>(__hmul2(bit_cast<Values>(fragment[r]), scale_[r % 2]));
  }

 private:
  using Values = typename Pair<T>::Type;
  static constexpr uint32_t kLowNibbles = 0x000F000F;
  static constexpr uint32_t kBias = kIsHalf<T> ? 0x64006400 : 0x43004300;  // 1024 or 128: where the last place is 1
  static constexpr uint32_t kZeroUnderBiasTwice = 0x5050;                  // selects bytes

  float wide_scale_[2];
  Values scale_[2], offset_[2];
};

// Where one of a token's vectors lies within an x tile.
__device__ __forceinline__ int swizzled_offset(int token, int vector) {
  return token * kSwizzleBytes + (vector ^ token % 8) * kVectorBytes;
}

constexpr int kMatrixSteps = 2;  // the steps that one ldmatrix brings

// The B fragments of one block of tokens, for `first_step` of an x tile and the next.
__device__ __forceinline__ void load_activations(uint32_t (&fragments)[2 * kMatrixSteps], SharedAddress x_tile,
                                                 int block, int first_step, int lane) {
  load_matrices(fragments,
                x_tile + block * kBlockTokens * kSwizzleBytes + swizzled_offset(lane % 8, 2 * first_step + lane / 8));
}

}  // namespace awq::gemm
