#pragma once

#include "common/numeric.cuh"
#include "elementwise/elementwise.h"

namespace awq::elementwise {

// Both are x * sigmoid(f(x)), as 1 + tanh(u) = 2 * sigmoid(2 u).
__device__ __forceinline__ float activate(float x, Activation activation) {
  constexpr float kTwiceRootOfTwoOverPi = 1.5957691216f, kCubic = 0.044715f;
  const bool is_silu = activation == Activation::kSilu;  // chooses constants, so that a loop has no branch
  const float linear = is_silu ? 1.f : kTwiceRootOfTwoOverPi, cubic = is_silu ? 0.f : kTwiceRootOfTwoOverPi * kCubic;
  return x * reciprocal_fast(1.f + exp2_fast(x * fmaf(-kLog2E * cubic * x, x, -kLog2E * linear)));
}

}  // namespace awq::elementwise
