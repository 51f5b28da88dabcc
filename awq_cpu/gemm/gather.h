// An embedding: it reads rows out of the matmuls' layout, so that a tied head and its embedding are one weight.
#pragma once

#include "common/dtypes.h"
#include "common/math.h"
#include "gemm/layout.h"

namespace awq {
namespace {

// One output's words, in the place of a vector of all the panel's.
struct OneOutput {
    using Words = uint32_t;
    static AWQ_INLINE Words load(const int32_t* p) { return static_cast<Words>(*p); }
    static AWQ_INLINE Words mask(Words a, int32_t bits) { return a & static_cast<Words>(bits); }
    static AWQ_INLINE Words shift_right(Words a, int bits) { return a >> bits; }
    static AWQ_INLINE Words join(Words a, Words b) { return a | b; }
};

template <int Bits, int Quad = 0>
void dequantize_row(const int32_t* codes, int32_t header, float* weights) {
    const uint32_t bytes = load_quad<OneOutput, Bits, Quad>(codes);
    for (int i = 0; i < kQuad; ++i) {
        const int32_t level = static_cast<int32_t>(bytes >> i * kLaneBits & 0xFF) - (header & kZeroPointMask);
        weights[Quad * kQuad + i] = static_cast<float>(level) * bit_cast<float>(header & ~kZeroPointMask);
    }
    if constexpr (Quad + 1 < kChunkQuads) dequantize_row<Bits, Quad + 1>(codes, header, weights);
}

inline Status gather(const Gather& g, int) {
    const Layout layout({nullptr, g.weight, nullptr, nullptr, 0, g.outputs, g.inputs, g.bits, g.group_size, g.dtype});
    const Scratch<float> scratch(layout.padded_inputs);
    if (!scratch) return Status::kOutOfMemory;
    const auto dequantize =
        with_bits(g.bits, [](auto bits) { return &dequantize_row<decltype(bits)::value>; });
    for (int64_t token = 0; token < g.tokens; ++token) {
        const int64_t row = g.rows[token];
        float* weights = scratch.data();
        if (row < 0 || row >= g.outputs) {
            for (int64_t i = 0; i < g.inputs; ++i) weights[i] = bit_cast<float>(kInfinity | kInfinity >> 1);  // NaN
        } else {
            const int32_t* words = g.weight + row / kPanel * layout.panel_words + row % kPanel;
            for (int64_t group = 0; group < layout.groups; ++group) {
                for (int64_t chunk = 0; chunk < layout.group_chunks; ++chunk, weights += kChunk) {
                    dequantize(words + layout.codes_at(group, chunk), words[layout.scales_at(group)], weights);
                }
            }
        }
        write_floats(g.dtype, g.y, token * g.inputs, g.inputs, scratch.data());
    }
    return Status::kOk;
}

}  // namespace
}  // namespace awq
