// Rounds transformed tokens to 8 or 4 bits, each with a scale of its own.
#pragma once

#include "common/math.h"
#include "transform/kronecker.h"

namespace awq {
namespace {

// Returns the scale. If that is zero or not finite, the codes are zeros.
AWQ_NOINLINE inline float round_token(const float* __restrict x, int64_t count, double clip, int64_t bits,
                                      int8_t* __restrict codes) {
    const float highest = static_cast<float>((1 << (bits - 1)) - 1), lowest = -highest - 1;
    const float scale = bit_cast<float>(largest_magnitude_bits(x, count)) * static_cast<float>(clip / highest);
    if (scale == 0 || magnitude_bits(scale) >= kInfinity) {
        std::memset(codes, 0, count);
        return scale;
    }
    for (int64_t i = 0; i < count; ++i) {
        codes[i] = static_cast<int8_t>(nearest_integer(larger(smaller(x[i] / scale, highest), lowest)));
    }
    return scale;
}

template <class Isa>
Status quantize_tokens(const Rounding& r, int threads) {
    const int64_t features = r.sizes.left * r.sizes.right;
    const Kronecker<Isa> transform(r.factors, r.sizes);
    return transform.for_each_token(r.x, r.dtype, r.tokens, threads, [&](int64_t token, const float* values) {
        r.scales[token] = round_token(values, features, r.clip, r.bits, r.codes + token * features);
    });
}

}  // namespace
}  // namespace awq
