#pragma once

#include "common/numeric.cuh"
#include "elementwise/elementwise.h"

namespace awq::elementwise {

// SiLU and GELU are both x * sigmoid(f(x)), as 1 + tanh(u) = 2 * sigmoid(2 u).
__device__ __forceinline__ float activate(float x, Activation activation) {
  constexpr float kTwiceRootOfTwoOverPi = 1.5957691216f, kCubic = 0.044715f;
  const bool is_silu = activation == Activation::kSilu;  // chooses constants, so that a loop has no branch
  const float linear = is_silu ? 1.f : kTwiceRootOfTwoOverPi, cubic = is_silu ? 0.f : kTwiceRootOfTwoOverPi * kCubic;
  return x * reciprocal_fast(1.f + exp2_fast(x * fmaf(-kLog2E * cubic * x, x, -kLog2E * linear)));
}

// gpt-oss's. The comparisons let a NaN through, which fminf wouldn't.
__device__ __forceinline__ float clamped_swiglu(float gate, float up) {
  constexpr float kSlope = 1.702f, kLimit = 7.f;
  gate = gate > kLimit ? kLimit : gate;
  up = fabsf(up) > kLimit ? copysignf(kLimit, up) : up;
  return gate * reciprocal_fast(1.f + exp2_fast(-kLog2E * kSlope * gate)) * (up + 1.f);
}

__device__ __forceinline__ float relu2(float x) { return x < 0.f ? 0.f : x * x; }

}  // namespace awq::elementwise
