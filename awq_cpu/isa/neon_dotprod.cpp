// NEON with Armv8.2's byte dot product: Apple silicon, Neoverse, and Cortex-A55 and A75 on.
#include "isa/neon.h"

namespace awq {
namespace {

struct NeonDotprod : Neon {
    static constexpr int kDecodeTokens = 8;

    static AWQ_INLINE Words splat_bytes(const int8_t* p) { return vdupq_n_s32(load_word(p)); }
    static AWQ_INLINE Words dot(Words dots, Words codes, Words digits) {
        return vdotq_s32(dots, vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(digits));
    }
    static AWQ_INLINE Words add_dots(Words sums, Words dots, int shift) {
        return vaddq_s32(sums, shift ? vshlq_s32(dots, vdupq_n_s32(shift)) : dots);
    }
};

}  // namespace

const Kernels kNeonDotprodKernels = kernels_for<NeonDotprod>();

}  // namespace awq
