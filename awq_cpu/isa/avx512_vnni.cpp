// AVX-512 with a byte dot product in one instruction: Cascade Lake and Zen 4 on.
#include "isa/avx512.h"

namespace awq {
namespace {

struct Avx512Vnni : Avx512 {
    static constexpr int kDecodeTokens = 8;
    static constexpr bool kShortDots = false;
    static constexpr bool kFastPairs = true;

    static AWQ_INLINE Dots dot(Dots dots, Words codes, Words digits) {
        return _mm512_dpbusd_epi32(dots, codes, digits);
    }
    static AWQ_INLINE Words add_dots(Words sums, Dots dots, int shift) {
        return _mm512_add_epi32(sums, shift ? _mm512_slli_epi32(dots, shift) : dots);
    }

    static AWQ_INLINE Words splat_pair(const void* p) { return _mm512_set1_epi32(load_word(p)); }
    static AWQ_INLINE Words twice(Words a) { return join(a, _mm512_slli_epi32(a, 16)); }
    static AWQ_INLINE Words subtract_pairs(Words a, Words b) { return _mm512_sub_epi16(a, b); }
    static AWQ_INLINE Words dot_pairs(Words sums, Words a, Words b) { return _mm512_dpwssd_epi32(sums, a, b); }
};

}  // namespace

const Kernels kAvx512VnniKernels = kernels_for<Avx512Vnni>();

}  // namespace awq
