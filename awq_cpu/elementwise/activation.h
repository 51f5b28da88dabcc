// The activations of MLPs. Those with a gate are the gate times a sigmoid.
#pragma once

#include "common/math.h"
#include "common/threads.h"

namespace awq {
namespace {

AWQ_INLINE float silu(float x) { return x * sigmoid(x); }

AWQ_INLINE float gelu_tanh(float x) {
    constexpr float kTwiceRootTwoOverPi = 1.59576912f, kCubic = 0.044715f;
    return x * sigmoid(kTwiceRootTwoOverPi * (x + kCubic * x * x * x));
}

// gpt-oss's. The comparisons let a NaN through.
AWQ_INLINE float clamped_swiglu(float gate, float up) {
    constexpr float kSlope = 1.702f, kLimit = 7;
    gate = select(gate > kLimit, kLimit, gate);
    up = select(up > kLimit, kLimit, select(up < -kLimit, -kLimit, up));
    return gate * sigmoid(kSlope * gate) * (up + 1);
}

AWQ_INLINE float relu2(float x) { return select(x < 0, 0.f, x * x); }

template <int Stride>
AWQ_INLINE void activate(Activation::Kind kind, const float* gate, const float* up, int64_t count,
                         float* __restrict y) {
    if (kind == Activation::Kind::kSilu) {
        for (int64_t i = 0; i < count; ++i) y[i] = silu(gate[i * Stride]) * up[i * Stride];
    } else if (kind == Activation::Kind::kClampedSwiglu) {
        for (int64_t i = 0; i < count; ++i) y[i] = clamped_swiglu(gate[i * Stride], up[i * Stride]);
    } else {
        for (int64_t i = 0; i < count; ++i) y[i] = gelu_tanh(gate[i * Stride]) * up[i * Stride];
    }
}

inline Status gated_activation(const Activation& a, int threads) {
    const int64_t width = a.features;
    return for_each_row(a.tokens, width, threads, 3 * width, [&](int64_t token, float* __restrict y) {
        const float* gate = view_floats(a.dtype, a.gate_up, token * 2 * width, 2 * width, 2 * width, y + width);
        activate<1>(a.kind, gate, gate + width, width, y);
        write_floats(a.dtype, a.y, token * width, width, y);
    });
}

}  // namespace
}  // namespace awq
