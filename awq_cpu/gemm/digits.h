// Rewrites a token's activations as signed bytes, for the decode kernel's integer dot products.
//
// A block of up to 128 inputs becomes a term, x = scale * (d0 + 256 d1 + 65536 d2), where scale is a power of two that
// suits the block's largest value. An outlier makes that scale too coarse for its neighbours. What rounding left over
// then becomes a further term, and so on, until the scale is small against the token's typical value.
// If the matmul may round its inputs, a block is one term of two digits, with the step of fixed_point.h.
#pragma once

#include "gemm/fixed_point.h"

namespace awq {
namespace {

constexpr int kDigitBits = 8;
constexpr int kMaxDigits = 3;
constexpr int kLeastExponent = 1;  // of a normal number; exponents here are biased, as fp32 stores them
constexpr int kAnyExponent = kInfinity >> kMantissaBits;  // above that of every finite number

// The finest scale for a block. Of the digits' bits, one is the sign and one is room to round up.
constexpr int scale_exponent(int largest_exponent, int digit_count) {
    return static_cast<int>(greater(kLeastExponent, largest_exponent + 1 - (digit_count * kDigitBits - 2)));
}

// How many binary places below the typical value the coarsest scale lies. Most lie several places lower still.
constexpr int precision_of(DType dtype) { return dtype == DType::kFloat32 ? 15 : dtype == DType::kFloat16 ? 10 : 7; }

struct Term {
    int64_t scales_at;  // within a panel, in words
    int64_t codes_at;
    int16_t chunks;
    int16_t digit_count;  // 2 or 3
    float scale;
    float low_sum;   // of d0 + 256 d1 over the block, for the zero point
    float high_sum;  // of d2
    int8_t digits[kBlockChunks][kMaxDigits][kChunk];
};

// Room for each block twice, and for a few extreme ones more often.
inline int64_t term_capacity(const Layout& layout) {
    return 2 * layout.groups * ceil_div(layout.group_chunks, kBlockChunks) + 8;
}

AWQ_INLINE float power_of_two(int exponent) { return bit_cast<float>(exponent << kMantissaBits); }

// That of the geometric mean of the values other than zero, which outliers hardly move.
inline int typical_exponent(const float* x, int64_t count) {
    constexpr int64_t kRun = 1 << 16;  // short enough for 32-bit sums, which vectorize better
    int64_t sum = 0, nonzero = 0;
    for (int64_t start = 0; start < count; start += kRun) {
        int32_t run_sum = 0, run_nonzero = 0;
        for (int64_t i = start, end = lesser(start + kRun, count); i < end; ++i) {
            run_sum += magnitude_bits(x[i]) >> kMantissaBits;
            run_nonzero += magnitude_bits(x[i]) != 0;
        }
        sum += run_sum;
        nonzero += run_nonzero;
    }
    return nonzero ? static_cast<int>(sum / nonzero) : kExponentBias;
}

// Rounds the block to multiples of the scale, writes those as digits, and leaves the remainders in `x`. They are
// exact if the scale is a power of two.
inline void take_digits(float* __restrict x, float scale, Term& __restrict term) {
    const float inverse_scale = 1 / scale;
    int32_t sum = 0, high_sum = 0;
    for (int chunk = 0, chunks = term.chunks; chunk < chunks; ++chunk, x += kChunk) {
        for (int i = 0; i < kChunk; ++i) {
            const int32_t whole = nearest_integer(x[i] * inverse_scale);
            const int32_t middle = (whole + 128) >> kDigitBits;  // a digit over 127 turns negative and carries
            const int32_t high = (middle + 128) >> kDigitBits;
            term.digits[chunk][0][i] = static_cast<int8_t>(whole);
            term.digits[chunk][1][i] = static_cast<int8_t>(middle);
            term.digits[chunk][2][i] = static_cast<int8_t>(high);
            x[i] -= static_cast<float>(whole) * scale;
            sum += whole;
            high_sum += high;
        }
    }
    term.scale = scale;
    term.low_sum = static_cast<float>(sum - high_sum * (1 << 2 * kDigitBits));
    term.high_sum = static_cast<float>(high_sum);
}

// Turns `x` [padded inputs], which it overwrites, into terms, and returns their end. Returns null for what digits
// can't hold: an infinity, a NaN, values next to fp32's limits, or so wide a range that the terms don't fit.
inline Term* split_into_terms(float* x, const Matmul& m, const Layout& layout, Term* terms) {
    const Term* const limit = terms + term_capacity(layout);
    const int fine_enough =
        m.rounds_inputs ? kAnyExponent : typical_exponent(x, layout.padded_inputs) - precision_of(m.dtype);
    if (fine_enough < kLeastExponent) return nullptr;
    const bool may_take_two = m.rounds_inputs || m.dtype != DType::kFloat32;
    for (int64_t group = 0; group < layout.groups; ++group) {
        for (int64_t chunk = 0; chunk < layout.group_chunks; chunk += kBlockChunks) {
            const int64_t chunks = lesser(kBlockChunks, layout.group_chunks - chunk);
            for (int exponent = fine_enough + 1; exponent > fine_enough;) {
                const int32_t largest_bits = largest_magnitude_bits(x, chunks * kChunk);
                const int largest = largest_bits >> kMantissaBits;
                if (largest < kLeastExponent) break;
                if (largest == kAnyExponent || terms == limit) return nullptr;
                const int digit_count = may_take_two && scale_exponent(largest, 2) <= fine_enough ? 2 : 3;
                exponent = scale_exponent(largest, digit_count);

                Term& term = *terms++;
                term.scales_at = layout.scales_at(group);
                term.codes_at = layout.codes_at(group, chunk);
                term.chunks = static_cast<int16_t>(chunks);
                term.digit_count = static_cast<int16_t>(digit_count);
                take_digits(x, m.rounds_inputs ? fixed_step(largest_bits) : power_of_two(exponent), term);
            }
            x += chunks * kChunk;
        }
    }
    return terms;
}

}  // namespace
}  // namespace awq
