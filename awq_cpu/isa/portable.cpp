// Plain C++, in loops that a compiler can vectorize for whatever its baseline target has.
#include "isa/kernels_for.h"

namespace awq {
namespace {

struct Portable {
    static constexpr int kLanes = 4;
    static constexpr int kTileTokens = 2;
    static constexpr int kTilePanels = 1;
    static constexpr int kDecodeTokens = 0;
    static constexpr bool kFastPairs = false;
    static constexpr bool kShortDots = true;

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
    static AWQ_INLINE Floats swap_lanes(Floats a, int distance) { return each([&](int i) { return a[i ^ distance]; }); }
    static AWQ_INLINE float sum(Floats a) { return (a[0] + a[2]) + (a[1] + a[3]); }

    static AWQ_INLINE Words load(const int32_t* p) { return each([&](int i) { return uint32_t(p[i]); }); }
    static AWQ_INLINE void store(int32_t* p, Words a) { std::memcpy(p, &a, sizeof(a)); }
    static AWQ_INLINE Words mask(Words a, int32_t bits) { return each([&](int i) { return a[i] & uint32_t(bits); }); }
    static AWQ_INLINE Words join(Words a, Words b) { return each([&](int i) { return a[i] | b[i]; }); }
    static AWQ_INLINE Words shift_right(Words a, int bits) { return each([&](int i) { return a[i] >> bits; }); }
    static AWQ_INLINE Floats to_floats(Words a) { return each([&](int i) { return float(int32_t(a[i])); }); }
    static AWQ_INLINE Floats as_floats(Words a) { return bit_cast<Floats>(a); }
    static AWQ_INLINE Words add_products(Words sums, const int8_t* a, const int16_t* b) {
        return each([&](int i) { return sums[i] + uint32_t(a[i] * b[i] + a[i + kLanes] * b[i + kLanes]); });
    }

    // An int16 for each two bytes.
    struct Dots {
        int16_t pairs[2 * kLanes];
    };
    static AWQ_INLINE Words splat_bytes(const int8_t* p) { return each([&](int) { return uint32_t(load_word(p)); }); }
    static AWQ_INLINE Dots dot(Dots dots, Words codes, Words digits) {
        const Dots a = bit_cast<Dots>(codes), b = bit_cast<Dots>(digits);
        AWQ_VECTORIZE
        for (int i = 0; i < 2 * kLanes; ++i) {
            const int16_t low = int16_t(((b.pairs[i] & 0xFF) ^ 0x80) - 0x80);  // a cast would halve the vectors
            dots.pairs[i] = int16_t(dots.pairs[i] + (a.pairs[i] & 0xFF) * low + (a.pairs[i] >> 8) * (b.pairs[i] >> 8));
        }
        return dots;
    }
    static AWQ_INLINE Words add_dots(Words sums, Dots dots, int shift) {
        return each([&](int i) { return sums[i] + (uint32_t(dots.pairs[2 * i] + dots.pairs[2 * i + 1]) << shift); });
    }
};

}  // namespace

const Kernels kPortableKernels = kernels_for<Portable>();

}  // namespace awq
