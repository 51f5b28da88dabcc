// AVX-512 as Skylake has it: 32 registers of 16 lanes.
#pragma once

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12's own AVX-512 header sets these off
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#include "isa/kernels_for.h"

namespace awq {
namespace {

struct Avx512 {
    using Floats = __m512;
    using Words = __m512i;
    using Dots = Words;
    static constexpr int kLanes = 16;
    static constexpr int kTileTokens = 12;
    static constexpr int kTilePanels = 2;
    static constexpr int kDecodeTokens = 3;
    static constexpr bool kFastPairs = false;
    static constexpr bool kShortDots = true;

    static AWQ_INLINE Floats load(const float* p) { return _mm512_loadu_ps(p); }
    static AWQ_INLINE void store(float* p, Floats a) { _mm512_storeu_ps(p, a); }
    static AWQ_INLINE Floats splat(float a) { return _mm512_set1_ps(a); }
    static AWQ_INLINE Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
    static AWQ_INLINE Floats mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
    static AWQ_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
    static AWQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
    static AWQ_INLINE Floats fnma(Floats a, Floats b, Floats c) { return _mm512_fnmadd_ps(a, b, c); }
    static AWQ_INLINE Floats swap_lanes(Floats a, int distance) {
        const Words lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
        return _mm512_permutexvar_ps(_mm512_xor_si512(lanes, _mm512_set1_epi32(distance)), a);
    }
    static AWQ_INLINE float sum(Floats a) { return _mm512_reduce_add_ps(a); }

    static AWQ_INLINE Words load(const int32_t* p) { return _mm512_loadu_si512(p); }
    static AWQ_INLINE void store(int32_t* p, Words a) { _mm512_storeu_si512(p, a); }
    static AWQ_INLINE Words mask(Words a, int32_t bits) { return _mm512_and_si512(a, _mm512_set1_epi32(bits)); }
    static AWQ_INLINE Words join(Words a, Words b) { return _mm512_or_si512(a, b); }
    static AWQ_INLINE Words shift_right(Words a, int bits) { return bits ? _mm512_srli_epi32(a, bits) : a; }
    static AWQ_INLINE Floats to_floats(Words a) { return _mm512_cvtepi32_ps(a); }
    static AWQ_INLINE Floats as_floats(Words a) { return _mm512_castsi512_ps(a); }
    static AWQ_INLINE Words add_products(Words sums, const int8_t* a, const int16_t* b) {
        const Words wide = _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(a)));
        return _mm512_add_epi32(sums, _mm512_madd_epi16(wide, _mm512_loadu_si512(b)));
    }

    // Dots are pairs of int16: 8 calls reach 8 * 2 * 15 * 128 = 30,720 at most.
    static AWQ_INLINE Words splat_bytes(const int8_t* p) { return _mm512_set1_epi32(load_word(p)); }
    static AWQ_INLINE Dots dot(Dots dots, Words codes, Words digits) {
        return _mm512_add_epi16(dots, _mm512_maddubs_epi16(codes, digits));
    }
    static AWQ_INLINE Words add_dots(Words sums, Dots dots, int shift) {
        return _mm512_add_epi32(sums, _mm512_madd_epi16(dots, _mm512_set1_epi16(static_cast<int16_t>(1 << shift))));
    }
};

}  // namespace
}  // namespace awq
