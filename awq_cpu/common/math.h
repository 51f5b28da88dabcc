// fp32 functions without branches or calls, so that compilers vectorize the loops over them. A NaN stays a NaN.
#pragma once

#include <math.h>

#include "common/dtypes.h"

namespace awq {
namespace {

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the mantissa
constexpr float kLowest = -0x1.fffffep127f;

AWQ_INLINE float minus_infinity() { return -bit_cast<float>(kInfinity); }

AWQ_INLINE float magnitude(float x) { return bit_cast<float>(magnitude_bits(x)); }

AWQ_INLINE float select(bool condition, float yes, float no) {
    return bit_cast<float>(select(condition, bit_cast<uint32_t>(yes), bit_cast<uint32_t>(no)));
}

AWQ_INLINE float larger(float a, float b) { return a > b ? a : b; }
AWQ_INLINE float smaller(float a, float b) { return a < b ? a : b; }

// For |x| < 2^22.
AWQ_INLINE int32_t nearest_integer(float x) { return bit_cast<int32_t>(x + kRounder) - bit_cast<int32_t>(kRounder); }

// The largest of |x|, where a NaN counts as more than infinity.
inline int32_t largest_magnitude_bits(const float* x, int64_t count) {
    int32_t largest = 0;
    for (int64_t i = 0; i < count; ++i) largest = magnitude_bits(x[i]) > largest ? magnitude_bits(x[i]) : largest;
    return largest;
}

// The k-th largest of the values, not counting NaNs. `heap` [k] keeps the largest so far, with their least on top.
inline float kth_largest(const float* values, int64_t count, int64_t k, float* heap) {
    for (int64_t i = 0; i < k; ++i) heap[i] = minus_infinity();
    for (int64_t i = 0; i < count; ++i) {
        if (!(values[i] > heap[0])) continue;
        int64_t parent = 0;
        for (int64_t child = 1; child < k; parent = child, child = 2 * child + 1) {
            if (child + 1 < k && heap[child + 1] < heap[child]) ++child;
            if (heap[child] >= values[i]) break;
            heap[parent] = heap[child];
        }
        heap[parent] = values[i];
    }
    return heap[0];
}

// e^-|x|, within 3 ulps, and 0 where that is near the end of the normal numbers.
AWQ_INLINE float decay(float x) {
    constexpr float kLimit = 86, kLog2E = 1.44269504f;
    constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;  // the first times a small integer is exact
    const float shifted = kRounder - magnitude(x) * kLog2E;
    const float n = shifted - kRounder;
    const float r = -magnitude(x) - n * kLn2High - n * kLn2Low;  // e^-|x| = 2^n e^r, with |r| <= ln(2) / 2
    const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720));
    const float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
    const float power = bit_cast<float>((bit_cast<uint32_t>(shifted) + kExponentBias) << kMantissaBits);
    const bool vanishes = magnitude_bits(x) > bit_cast<int32_t>(kLimit) && magnitude_bits(x) <= kInfinity;
    return select(vanishes, 0.f, series * power);
}

AWQ_INLINE float sigmoid(float x) {
    const float e = decay(x);
    return select(bit_cast<int32_t>(x) < 0, e, 1.f) / (1 + e);
}

AWQ_INLINE float hyperbolic_tangent(float x) {
    constexpr float kSmall = 0.125f;  // below it, 1 - e cancels
    const float e = decay(2 * x), square = x * x;
    const float series = x * (1 + square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315))));
    const float quotient = select(bit_cast<int32_t>(x) < 0, e - 1, 1 - e) / (1 + e);
    return select(magnitude_bits(x) < bit_cast<int32_t>(kSmall), series, quotient);
}

// From C's library, as <cmath>'s overload for floats is an inline function: see common/compiler.h.
AWQ_INLINE float square_root(float x) { return sqrtf(x); }

// In one fixed order. `count` is a multiple of Isa::kLanes.
template <class Isa>
AWQ_INLINE float dot(const float* a, const float* b, int64_t count) {
    constexpr int kChains = 4;  // hide the FMA's latency
    typename Isa::Floats sums[kChains] = {};
    int64_t i = 0;
    for (; i + kChains * Isa::kLanes <= count; i += kChains * Isa::kLanes) {
        AWQ_UNROLL
        for (int c = 0; c < kChains; ++c) {
            sums[c] = Isa::fma(Isa::load(a + i + c * Isa::kLanes), Isa::load(b + i + c * Isa::kLanes), sums[c]);
        }
    }
    for (; i < count; i += Isa::kLanes) sums[0] = Isa::fma(Isa::load(a + i), Isa::load(b + i), sums[0]);
    return Isa::sum(Isa::add(Isa::add(sums[0], sums[1]), Isa::add(sums[2], sums[3])));
}

}  // namespace
}  // namespace awq
