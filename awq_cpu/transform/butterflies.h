// The product with Sylvester's Hadamard matrix, in log2(order) rounds of sums and differences.
#pragma once

#include "common/compiler.h"

namespace awq {
namespace {

template <class Isa>
class Butterflies {
public:
    // y = gain * H x. The order is a power of two, and at least one vector. `y` may be `x`.
    static AWQ_INLINE void run(const float* x, int64_t order, float gain, float* y) {
        for (int64_t i = 0; i < order; i += Isa::kLanes) {
            Isa::store(y + i, across_lanes<1>(Isa::mul(Isa::load(x + i), Isa::splat(gain))));
        }
        int64_t distance = Isa::kLanes;
        for (; 4 * distance <= order; distance *= 4) across_vectors<4>(y, order, distance);
        if (distance < order) across_vectors<2>(y, order, distance);
    }

private:
    using Floats = typename Isa::Floats;

    template <int Distance>
    static AWQ_INLINE Floats across_lanes(Floats values) {
        if constexpr (Distance == Isa::kLanes) {
            return values;
        } else {
            float signs[Isa::kLanes];
            AWQ_UNROLL
            for (int lane = 0; lane < Isa::kLanes; ++lane) signs[lane] = lane & Distance ? -1.f : 1.f;
            return across_lanes<2 * Distance>(Isa::fma(Isa::load(signs), values, Isa::swap_lanes(values, Distance)));
        }
    }

    // One or two rounds, on `Radix` vectors at a time.
    template <int Radix>
    static AWQ_INLINE void across_vectors(float* y, int64_t order, int64_t distance) {
        for (const float* end = y + order; y != end; y += Radix * distance) {
            for (int64_t i = 0; i < distance; i += Isa::kLanes) {
                Floats values[Radix];
                AWQ_UNROLL
                for (int v = 0; v < Radix; ++v) values[v] = Isa::load(y + v * distance + i);
                butterfly(values[0], values[1]);
                if constexpr (Radix == 4) {
                    butterfly(values[2], values[3]);
                    butterfly(values[0], values[2]);
                    butterfly(values[1], values[3]);
                }
                AWQ_UNROLL
                for (int v = 0; v < Radix; ++v) Isa::store(y + v * distance + i, values[v]);
            }
        }
    }

    static AWQ_INLINE void butterfly(Floats& a, Floats& b) {
        const Floats sum = Isa::add(a, b);
        b = Isa::fnma(b, Isa::splat(1), a);
        a = sum;
    }
};

}  // namespace
}  // namespace awq
