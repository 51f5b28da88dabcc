// Plain C++, in loops that a compiler can vectorize for whatever its baseline target has.
#include "isa/kernels_for.h"

namespace awq {
namespace {

struct Portable {
    static constexpr int kLanes = 4;
    static constexpr int kTileTokens = 2;
    static constexpr int kTilePanels = 1;
    static constexpr int kDecodeTokens = 0;

    template <class T>
    struct Vector {
        T lanes[kLanes];
        AWQ_INLINE T operator[](int lane) const { return lanes[lane]; }
    };
    using Floats = Vector<float>;
    using Words = Vector<uint32_t>;

    template <class Lane>
    static AWQ_INLINE auto each(Lane lane) -> Vector<decltype(lane(0))> {
        return {{lane(0), lane(1), lane(2), lane(3)}};
    }

    static AWQ_INLINE Floats load(const float* p) { return each([&](int i) { return p[i]; }); }
    static AWQ_INLINE void store(float* p, Floats a) {
        for (int i = 0; i < kLanes; ++i) p[i] = a[i];
    }
    static AWQ_INLINE Floats splat(float a) { return each([&](int) { return a; }); }
    static AWQ_INLINE Floats add(Floats a, Floats b) { return each([&](int i) { return a[i] + b[i]; }); }
    static AWQ_INLINE Floats mul(Floats a, Floats b) { return each([&](int i) { return a[i] * b[i]; }); }
    static AWQ_INLINE Floats max(Floats a, Floats b) { return each([&](int i) { return larger(a[i], b[i]); }); }
    static AWQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return add(c, mul(a, b)); }
    static AWQ_INLINE Floats fnma(Floats a, Floats b, Floats c) { return fma(mul(a, splat(-1)), b, c); }
    static AWQ_INLINE float sum(Floats a) { return (a[0] + a[2]) + (a[1] + a[3]); }

    static AWQ_INLINE Words load(const int32_t* p) { return each([&](int i) { return uint32_t(p[i]); }); }
    static AWQ_INLINE Words mask(Words a, int32_t bits) { return each([&](int i) { return a[i] & uint32_t(bits); }); }
    static AWQ_INLINE Words shift_right(Words a, int bits) { return each([&](int i) { return a[i] >> bits; }); }
    static AWQ_INLINE Floats to_floats(Words a) { return each([&](int i) { return float(int32_t(a[i])); }); }
    static AWQ_INLINE Floats as_floats(Words a) { return bit_cast<Floats>(a); }
    static AWQ_INLINE Words add_products(Words sums, const int8_t* a, const int16_t* b) {
        return each([&](int i) { return sums[i] + uint32_t(a[i] * b[i] + a[i + kLanes] * b[i + kLanes]); });
    }
};

}  // namespace

const Kernels kPortableKernels = kernels_for<Portable>();

}  // namespace awq
