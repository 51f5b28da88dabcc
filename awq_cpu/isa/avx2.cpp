// AVX2 with FMA: 16 registers of 8 lanes.
#include <immintrin.h>

#include "isa/kernels_for.h"

namespace awq {
namespace {

struct Avx2 {
    using Floats = __m256;
    using Words = __m256i;
    using Dots = Words;
    static constexpr int kLanes = 8;
    static constexpr int kTileTokens = 6;
    static constexpr int kTilePanels = 1;
    static constexpr int kDecodeTokens = 8;
    static constexpr bool kShortDots = true;
    static constexpr bool kFastPairs = true;

    static AWQ_INLINE Floats load(const float* p) { return _mm256_loadu_ps(p); }
    static AWQ_INLINE void store(float* p, Floats a) { _mm256_storeu_ps(p, a); }
    static AWQ_INLINE Floats splat(float a) { return _mm256_set1_ps(a); }
    static AWQ_INLINE Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
    static AWQ_INLINE Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
    static AWQ_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
    static AWQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
    static AWQ_INLINE Floats fnma(Floats a, Floats b, Floats c) { return _mm256_fnmadd_ps(a, b, c); }
    static AWQ_INLINE Floats swap_lanes(Floats a, int distance) {
        if (distance == 1) return _mm256_permute_ps(a, _MM_SHUFFLE(2, 3, 0, 1));
        return distance == 2 ? _mm256_permute_ps(a, _MM_SHUFFLE(1, 0, 3, 2)) : _mm256_permute2f128_ps(a, a, 1);
    }
    static AWQ_INLINE float sum(Floats a) {
        const __m128 four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
        const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
    }

    static AWQ_INLINE Words load(const int32_t* p) { return _mm256_loadu_si256(reinterpret_cast<const Words*>(p)); }
    static AWQ_INLINE void store(int32_t* p, Words a) { _mm256_storeu_si256(reinterpret_cast<Words*>(p), a); }
    static AWQ_INLINE Words mask(Words a, int32_t bits) { return _mm256_and_si256(a, _mm256_set1_epi32(bits)); }
    static AWQ_INLINE Words join(Words a, Words b) { return _mm256_or_si256(a, b); }
    static AWQ_INLINE Words shift_right(Words a, int bits) { return bits ? _mm256_srli_epi32(a, bits) : a; }
    static AWQ_INLINE Floats to_floats(Words a) { return _mm256_cvtepi32_ps(a); }
    static AWQ_INLINE Floats as_floats(Words a) { return _mm256_castsi256_ps(a); }
    static AWQ_INLINE Words add_products(Words sums, const int8_t* a, const int16_t* b) {
        const Words wide = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(a)));
        return _mm256_add_epi32(sums, _mm256_madd_epi16(wide, _mm256_loadu_si256(reinterpret_cast<const Words*>(b))));
    }

    // Dots are pairs of int16: 8 calls reach 8 * 2 * 15 * 128 = 30,720 at most.
    static AWQ_INLINE Words splat_bytes(const int8_t* p) { return _mm256_set1_epi32(load_word(p)); }
    static AWQ_INLINE Dots dot(Dots dots, Words codes, Words digits) {
        return _mm256_add_epi16(dots, _mm256_maddubs_epi16(codes, digits));
    }
    static AWQ_INLINE Words add_dots(Words sums, Dots dots, int shift) {
        return _mm256_add_epi32(sums, _mm256_madd_epi16(dots, _mm256_set1_epi16(static_cast<int16_t>(1 << shift))));
    }

    static AWQ_INLINE Words splat_pair(const void* p) { return _mm256_set1_epi32(load_word(p)); }
    static AWQ_INLINE Words twice(Words a) { return join(a, _mm256_slli_epi32(a, 16)); }
    static AWQ_INLINE Words subtract_pairs(Words a, Words b) { return _mm256_sub_epi16(a, b); }
    static AWQ_INLINE Words dot_pairs(Words sums, Words a, Words b) {
        return _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
    }
};

}  // namespace

const Kernels kAvx2Kernels = kernels_for<Avx2>();

}  // namespace awq
