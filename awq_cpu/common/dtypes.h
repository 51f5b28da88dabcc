// Conversions between fp32 and the activation types, without branches, so that compilers vectorize the loops.
#pragma once

#include "common/compiler.h"
#include "kernels.h"

namespace awq {
namespace {

constexpr int kMantissaBits = 23;  // of fp32, as is all below that doesn't say otherwise
constexpr int kExponentBias = 127;
constexpr int32_t kMagnitudeMask = 0x7FFFFFFF;
constexpr int32_t kInfinity = 0x7F800000;

constexpr int kHalfShift = 13;  // the mantissa bits that fp16 lacks
constexpr int32_t kHalfRebias = (kExponentBias - 15) << kMantissaBits;
constexpr int32_t kHalfInfinity = 0x7C00;
constexpr float kHalfMinNormal = 0x1p-14f;

AWQ_INLINE int32_t magnitude_bits(float value) { return bit_cast<int32_t>(value) & kMagnitudeMask; }

AWQ_INLINE uint32_t select(bool condition, uint32_t yes, uint32_t no) {
    const uint32_t mask = 0u - condition;
    return (yes & mask) | (no & ~mask);
}

// Drops `shift` low bits, rounding to nearest even.
AWQ_INLINE uint32_t round_off(uint32_t bits, int shift) {
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

AWQ_INLINE float from_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

AWQ_INLINE uint16_t to_bfloat16(float value) {
    constexpr uint32_t kNan = 0x7FC0;
    const uint32_t rounded = round_off(bit_cast<uint32_t>(value), 16);
    return static_cast<uint16_t>(select(magnitude_bits(value) > kInfinity, kNan, rounded));
}

AWQ_INLINE float from_float16(uint16_t bits) {
    const int32_t exponent = bits & kHalfInfinity;
    const uint32_t normal = ((bits & 0x7FFFu) << kHalfShift) + kHalfRebias;
    const float subnormal = bit_cast<float>(normal + (1u << kMantissaBits)) - kHalfMinNormal;
    const uint32_t finite = select(exponent == 0, bit_cast<uint32_t>(subnormal), normal);
    return bit_cast<float>(select(exponent == kHalfInfinity, normal | kInfinity, finite) | (bits & 0x8000u) << 16);
}

AWQ_INLINE uint16_t to_float16(float value) {
    constexpr uint32_t kNan = 0x7E00;
    constexpr float kOverflow = 0x1p16f;
    constexpr float kSubnormalRounder = 0.5f;  // its last bit is worth 2^-24, as a subnormal fp16's is
    const int32_t magnitude = magnitude_bits(value);
    const uint32_t normal = round_off(magnitude - kHalfRebias, kHalfShift);
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + kSubnormalRounder);
    uint32_t bits = select(magnitude < bit_cast<int32_t>(kHalfMinNormal), subnormal, normal);
    bits = select(magnitude >= bit_cast<int32_t>(kOverflow), kHalfInfinity, bits);
    bits = select(magnitude > kInfinity, kNan, bits);
    return static_cast<uint16_t>(bits | (bit_cast<uint32_t>(value) >> 16 & 0x8000));
}

constexpr int64_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

constexpr int64_t offset_in(Strides strides, int64_t slot, int64_t head) {
    return slot * strides.slot + head * strides.head;
}

// Reads `count` elements from `offset` on, and fills `floats` with zeros from there up to `padded_count`.
inline void read_floats(DType dtype, const void* tensor, int64_t offset, int64_t count, int64_t padded_count,
                        float* __restrict floats) {
    if (dtype == DType::kFloat32) {
        std::memcpy(floats, static_cast<const float*>(tensor) + offset, count * sizeof(float));
    } else if (const uint16_t* halves = static_cast<const uint16_t*>(tensor) + offset; dtype == DType::kBFloat16) {
        for (int64_t i = 0; i < count; ++i) floats[i] = from_bfloat16(halves[i]);
    } else {
        for (int64_t i = 0; i < count; ++i) floats[i] = from_float16(halves[i]);
    }
    for (int64_t i = count; i < padded_count; ++i) floats[i] = 0;
}

// As read_floats, but returns the tensor's own memory where that will do, and otherwise `buffer`.
AWQ_INLINE const float* view_floats(DType dtype, const void* tensor, int64_t offset, int64_t count,
                                    int64_t padded_count, float* buffer) {
    if (dtype == DType::kFloat32 && count == padded_count) return static_cast<const float*>(tensor) + offset;
    read_floats(dtype, tensor, offset, count, padded_count, buffer);
    return buffer;
}

AWQ_INLINE void write_floats(DType dtype, void* tensor, int64_t offset, int64_t count, const float* __restrict floats) {
    if (dtype == DType::kFloat32) {
        std::memcpy(static_cast<float*>(tensor) + offset, floats, count * sizeof(float));
    } else if (uint16_t* halves = static_cast<uint16_t*>(tensor) + offset; dtype == DType::kBFloat16) {
        for (int64_t i = 0; i < count; ++i) halves[i] = to_bfloat16(floats[i]);
    } else {
        for (int64_t i = 0; i < count; ++i) halves[i] = to_float16(floats[i]);
    }
}

}  // namespace
}  // namespace awq
