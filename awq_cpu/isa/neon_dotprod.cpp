// NEON with Armv8.2's byte dot product: Apple silicon, Neoverse, and Cortex-A55 and A75 on.
#include "isa/neon.h"

namespace awq {
namespace {

struct NeonDotprod : Neon {
    using Dots = Words;
    static constexpr int kDecodeTokens = 8;
    static constexpr bool kShortDots = false;

    static AWQ_INLINE Dots dot(Dots dots, Words codes, Words digits) {
        return vdotq_s32(dots, vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(digits));
    }
    static AWQ_INLINE Words add_dots(Words sums, Dots dots, int shift) {
        return vaddq_s32(sums, shift ? vshlq_s32(dots, vdupq_n_s32(shift)) : dots);
    }
};

}  // namespace

const Kernels kNeonDotprodKernels = kernels_for<NeonDotprod>();

}  // namespace awq
