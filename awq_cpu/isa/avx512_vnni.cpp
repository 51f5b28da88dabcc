// AVX-512 with a byte dot product in one instruction: Cascade Lake and Zen 4 on.
#include "isa/avx512.h"

namespace awq {
namespace {

struct Avx512Vnni : Avx512 {
    static constexpr int kDecodeTokens = 8;
    static constexpr bool kShortDots = false;

    static AWQ_INLINE Dots dot(Dots dots, Words codes, Words digits) {
        return _mm512_dpbusd_epi32(dots, codes, digits);
    }
    static AWQ_INLINE Words add_dots(Words sums, Dots dots, int shift) {
        return _mm512_add_epi32(sums, shift ? _mm512_slli_epi32(dots, shift) : dots);
    }
};

}  // namespace

const Kernels kAvx512VnniKernels = kernels_for<Avx512Vnni>();

}  // namespace awq
