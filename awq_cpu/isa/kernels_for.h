// Builds the kernels from one instruction set's vector operations. `Isa` has:
//
//   Floats, Words               vectors of kLanes fp32 and int32; `{}` is zero
//   load, store, splat          at any alignment
//   add, mul, max, fma, fnma    fma(a, b, c) is c + a b, and fnma(a, b, c) is c - a b
//   sum                         of a vector's floats
//   mask, shift_right           on each word, bringing in zeros
//   to_floats, as_floats        by value, and by bits
//   add_products(sums, a, b)    adds the products of 2 kLanes int8 and int16, two to each word
//   kTileTokens, kTilePanels    the sums that the tiled kernel keeps in registers
//   kDecodeTokens               up to how many tokens the decode kernel is the faster; if not 0, also:
//   splat_bytes(p)              the four bytes at p in each word
//   dot(dots, codes, digits)    adds each word's four products of bytes, in any form that holds 8 such calls
//   add_dots(sums, dots, n)     sums + (dots << n), as int32
#pragma once

#include "attention/decode.h"
#include "attention/prefill.h"
#include "elementwise/activation.h"
#include "elementwise/rotary.h"
#include "gemm/decode.h"
#include "gemm/tiled.h"
#include "head/logits.h"

namespace awq {
namespace {

template <class Isa>
Status w4a16(const Matmul& m, int threads) {
    if constexpr (Isa::kDecodeTokens > 0) {
        if (m.tokens <= Isa::kDecodeTokens && Decode<Isa>::run(m, threads)) return Status::kOk;
    }
    return Tiled<Isa>::run(m, threads);
}

template <class Isa>
Status cached_attention(const Attention& a, int threads) {
    const Scratch<Span> spans(a.tokens);
    if (!spans) return Status::kOutOfMemory;
    find_spans(a, spans.data());
    const bool fills_lanes = a.max_queries > 1 && 2 * a.max_queries * group_of(a) > PrefillAttention<Isa>::kWidth;
    if (fills_lanes) return PrefillAttention<Isa>::run(a, spans.data(), threads);
    return DecodeAttention<Isa>::run(a, spans.data(), threads);
}

template <class Isa>
constexpr Kernels kernels_for() {
    return {w4a16<Isa>,        rms_norm<Isa>, gated_activation, rotate_and_cache<Isa>, cached_attention<Isa>,
            build_screen<Isa>, logits<Isa>};
}

}  // namespace
}  // namespace awq
