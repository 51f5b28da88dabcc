// The int8 copy of an output head, which bounds every logit from above and below at half the bytes of 16 bits.
//
// A row is w = s c + dw, with int8 codes c, and a token is x = t p + dx, with int16 p. Then c . p is exact, and
//
//   |w . x - s t (c . p)|  <=  |dw| |x| + |s c| |dx|
//
// by Cauchy and Schwarz. The margin is that, plus all that fp32 can lose here and in the logit itself.
#pragma once

#include "common/math.h"
#include "common/threads.h"

namespace awq {
namespace {

constexpr int kMaxScreenCode = 127;
constexpr int64_t kScreenChunk = 32;  // codes; a row is padded to a multiple of this
constexpr int64_t kHeadPrefetchBytes = 512;
constexpr int kStreams = 4;  // distant rows at a time: a core fetches several runs of memory faster than one

// Each row of the copy is its codes, followed by this. awq/ops/head/cpu.py knows the sizes.
struct RowBounds {
    float scale;   // s
    float error;  // over |dw|, by enough for all rounding; infinite if the row has no codes
    float norm;   // over |s c|
    float unused;
};

inline int64_t screen_row_bytes(int64_t inputs) { return round_up(inputs, kScreenChunk) + sizeof(RowBounds); }

// Of |w| |x|: more than a sum of so many products can lose in any order, together with the few steps around it.
inline float rounding_share(int64_t inputs) { return static_cast<float>(inputs + 16) * 0x1p-23f; }

// Whether values up to this magnitude have squares and products that neither overflow nor vanish.
inline bool is_moderate(int32_t largest_bits) {
    return largest_bits >= bit_cast<int32_t>(0x1p-30f) && largest_bits <= bit_cast<int32_t>(0x1p30f);
}

// Rounded up. `x` is padded with zeros to whole vectors.
template <class Isa>
float norm_of(const float* x, int64_t count) {
    return square_root(dot<Isa>(x, x, count)) * (1 + rounding_share(count));
}

// Rounds `x` to multiples of the scale, and leaves the remainders in it.
template <class Code>
void take_codes(float* __restrict x, int64_t count, float scale, Code* __restrict codes) {
    const float inverse_scale = 1 / scale;
    for (int64_t i = 0; i < count; ++i) {
        const int32_t code = nearest_integer(x[i] * inverse_scale);
        codes[i] = static_cast<Code>(code);
        x[i] -= static_cast<float>(code) * scale;
    }
}

template <class Isa>
Status build_screen(const Screen& s, int threads) {
    const int64_t padded = round_up(s.inputs, kScreenChunk);
    return for_each_row(s.outputs, padded, threads, padded, [&](int64_t output, float* w) {
        int8_t* const codes = static_cast<int8_t*>(s.rows) + output * screen_row_bytes(s.inputs);
        read_floats(s.dtype, s.weight, output * s.inputs, s.inputs, padded, w);
        const int32_t largest = largest_magnitude_bits(w, padded);
        RowBounds bounds{};
        if (is_moderate(largest)) {
            const float norm = norm_of<Isa>(w, padded);
            bounds.scale = bit_cast<float>(largest) / kMaxScreenCode;
            take_codes(w, padded, bounds.scale, codes);
            const float error = norm_of<Isa>(w, padded);
            bounds.norm = norm + error;
            bounds.error = error + rounding_share(padded) * bounds.norm;
        } else {
            for (int64_t i = 0; i < padded; ++i) codes[i] = 0;
            bounds.error = largest == 0 ? 0 : -minus_infinity();
        }
        std::memcpy(codes + padded, &bounds, sizeof(bounds));
    });
}

struct TokenBounds {
    float scale;   // t
    float norm;   // over |x|; infinite if the token has no codes
    float error;  // over |dx|
};

// Overwrites `x` [padded].
template <class Isa>
TokenBounds encode_token(float* x, int64_t padded, int16_t* codes) {
    const int32_t largest = largest_magnitude_bits(x, padded);
    if (!is_moderate(largest)) {
        for (int64_t i = 0; i < padded; ++i) codes[i] = 0;
        return {0, -minus_infinity(), 0};
    }
    // Rounding at most doubles a value, so the sum of |p| stays under 2^24, and c . p under 2^31.
    const float norm = norm_of<Isa>(x, padded);
    const float scale = larger(bit_cast<float>(largest) / INT16_MAX,
                              norm * square_root(static_cast<float>(padded)) * 0x1p-23f);
    take_codes(x, padded, scale, codes);
    return {scale, norm, norm_of<Isa>(x, padded)};
}

struct Interval {
    float lower;
    float upper;
};

// Where a token's logits lie in these rows, which are read side by side. A NaN at either end says nothing.
template <class Isa>
AWQ_INLINE void bound_logits(const int8_t* const (&rows)[kStreams], const int16_t* codes, int64_t padded,
                             const TokenBounds& token, Interval (&logits)[kStreams]) {
    typename Isa::Words sums[kStreams] = {};
    for (int64_t i = 0; i < padded; i += kScreenChunk) {
        AWQ_UNROLL
        for (int stream = 0; stream < kStreams; ++stream) {
            prefetch(rows[stream] + i, kHeadPrefetchBytes);
            AWQ_UNROLL
            for (int j = 0; j < kScreenChunk; j += 2 * Isa::kLanes) {
                sums[stream] = Isa::add_products(sums[stream], rows[stream] + i + j, codes + i + j);
            }
        }
    }
    AWQ_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
        RowBounds bounds;
        std::memcpy(&bounds, rows[stream] + padded, sizeof(bounds));
        const float estimate = Isa::sum(Isa::to_floats(sums[stream])) * bounds.scale * token.scale;
        const float margin = bounds.error * token.norm + bounds.norm * token.error;
        logits[stream] = {estimate - margin, estimate + margin};
    }
}

}  // namespace
}  // namespace awq
