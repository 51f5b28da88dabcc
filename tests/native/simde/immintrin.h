// Takes the place of the compiler's header, so that the AVX-512 files compile to plain C++.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#define SIMDE_NO_INLINE  // inlined into unrolled loops, it takes minutes to compile
#include <simde/x86/avx512.h>

#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#if !defined(_mm512_cvtepi32_ps)  // SIMDe 0.7 lacks it
static __m512 _mm512_cvtepi32_ps(__m512i vector) {
    int32_t words[16];
    float floats[16];
    _mm512_storeu_si512(words, vector);
    for (int lane = 0; lane < 16; ++lane) floats[lane] = static_cast<float>(words[lane]);
    return _mm512_loadu_ps(floats);
}
#endif

#if !defined(_mm512_reduce_add_ps)  // and this
static float _mm512_reduce_add_ps(__m512 vector) {
    float floats[16], sum = 0;
    _mm512_storeu_ps(floats, vector);
    for (const float lane : floats) sum += lane;
    return sum;
}
#endif
