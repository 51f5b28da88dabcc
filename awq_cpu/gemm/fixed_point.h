// Activations in 16-bit fixed point, for a matmul that may round its inputs.
//
// A block of up to 128 inputs shares a step, which puts its largest value at the end of the range. So no value moves by
// more than 2^-16 of that one, nor the block by more than 2^-12.5 of its norm. Rounding to fp16 may move it by 2^-11.
#pragma once

#include "common/math.h"
#include "gemm/layout.h"

namespace awq {
namespace {

constexpr int kBlockChunks = 4;                // at most
constexpr float kFixedLimit = 127 * 256 + 127;  // the most that two signed bytes hold as digits
constexpr float kLeastStep = 0x1p-126f;         // whose inverse is still finite

// For a block whose largest magnitude has these bits, and is finite.
inline float fixed_step(int32_t largest_bits) {
    return larger(bit_cast<float>(largest_bits) / kFixedLimit, kLeastStep);
}

// Writes a block's codes and returns its step, which is NaN if any value isn't finite. Within each quad, the codes lie
// as 0, 2, 1, 3: the pairs that a word of weights gives by one mask each.
inline float to_fixed_pairs(const float* __restrict x, int64_t count, int16_t* __restrict codes) {
    const int32_t largest = largest_magnitude_bits(x, count);
    if (largest >= kInfinity) {
        std::memset(codes, 0, count * sizeof(int16_t));
        return minus_infinity() - minus_infinity();
    }
    const float step = fixed_step(largest), inverse_step = 1 / step;
    for (int64_t i = 0; i < count; i += kQuad) {
        AWQ_UNROLL
        for (int j = 0; j < kQuad; ++j) {
            codes[i + j] = static_cast<int16_t>(nearest_integer(x[i + j % 2 * 2 + j / 2] * inverse_step));
        }
    }
    return step;
}

}  // namespace
}  // namespace awq
