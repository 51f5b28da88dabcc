// NEON as every 64-bit Arm has it: 32 registers of 4 lanes.
#pragma once

#include <arm_neon.h>

#include "isa/kernels_for.h"

namespace awq {
namespace {

struct Neon {
    using Floats = float32x4_t;
    using Words = int32x4_t;
    static constexpr int kLanes = 4;
    static constexpr int kTileTokens = 5;
    static constexpr int kTilePanels = 1;
    static constexpr int kDecodeTokens = 0;  // without a dot product, three digits cost more than floats do
    static constexpr bool kFastPairs = false;
    static constexpr bool kShortDots = true;

    static AWQ_INLINE Floats load(const float* p) { return vld1q_f32(p); }
    static AWQ_INLINE void store(float* p, Floats a) { vst1q_f32(p, a); }
    static AWQ_INLINE Floats splat(float a) { return vdupq_n_f32(a); }
    static AWQ_INLINE Floats add(Floats a, Floats b) { return vaddq_f32(a, b); }
    static AWQ_INLINE Floats mul(Floats a, Floats b) { return vmulq_f32(a, b); }
    static AWQ_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
    static AWQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
    static AWQ_INLINE Floats fnma(Floats a, Floats b, Floats c) { return vfmsq_f32(c, a, b); }
    static AWQ_INLINE Floats swap_lanes(Floats a, int distance) {
        return distance == 1 ? vrev64q_f32(a) : vextq_f32(a, a, 2);
    }
    static AWQ_INLINE float sum(Floats a) { return vaddvq_f32(a); }

    static AWQ_INLINE Words load(const int32_t* p) { return vld1q_s32(p); }
    static AWQ_INLINE void store(int32_t* p, Words a) { vst1q_s32(p, a); }
    static AWQ_INLINE Words mask(Words a, int32_t bits) { return vandq_s32(a, vdupq_n_s32(bits)); }
    static AWQ_INLINE Words join(Words a, Words b) { return vorrq_s32(a, b); }
    static AWQ_INLINE Words shift_right(Words a, int bits) {
        return bits ? vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-bits))) : a;
    }
    static AWQ_INLINE Floats to_floats(Words a) { return vcvtq_f32_s32(a); }
    static AWQ_INLINE Floats as_floats(Words a) { return vreinterpretq_f32_s32(a); }
    static AWQ_INLINE Words add_products(Words sums, const int8_t* a, const int16_t* b) {
        const int16x8_t wide = vmovl_s8(vld1_s8(a)), shorts = vld1q_s16(b);
        return vaddq_s32(sums, vmlal_high_s16(vmull_s16(vget_low_s16(wide), vget_low_s16(shorts)), wide, shorts));
    }

    // An int16 for each byte.
    struct Dots {
        int16x8_t low, high;
    };
    static AWQ_INLINE Words splat_bytes(const int8_t* p) { return vdupq_n_s32(load_word(p)); }
    static AWQ_INLINE Dots dot(Dots dots, Words codes, Words digits) {
        const int8x16_t a = vreinterpretq_s8_s32(codes), b = vreinterpretq_s8_s32(digits);
        return {vmlal_s8(dots.low, vget_low_s8(a), vget_low_s8(b)), vmlal_high_s8(dots.high, a, b)};
    }
    static AWQ_INLINE Words add_dots(Words sums, Dots dots, int shift) {
        const Words wide = vpaddq_s32(vpaddlq_s16(dots.low), vpaddlq_s16(dots.high));
        return vaddq_s32(sums, shift ? vshlq_s32(wide, vdupq_n_s32(shift)) : wide);
    }
};

}  // namespace
}  // namespace awq
