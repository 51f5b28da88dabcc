// Builds the kernels from one instruction set's vector operations. `Isa` has:
//
//   Floats, Words               vectors of kLanes fp32 and int32; `{}` is zero
//   load, store, splat          at any alignment
//   add, mul, max, fma, fnma    fma(a, b, c) is c + a b, and fnma(a, b, c) is c - a b
//   sum                         of a vector's floats
//   mask, shift_right           on each word, bringing in zeros
//   join                        the bits that either word has
//   to_floats, as_floats        by value, and by bits
//   add_products(sums, a, b)    adds the products of 2 kLanes int8 and int16, two to each word
//   swap_lanes(a, distance)     lane i takes lane i ^ distance, for a power of two
//   splat_bytes(p)              the four bytes at p in each word
//   Dots                        sums of products of bytes, for each word, in any form; `{}` is zero
//   dot(dots, codes, digits)    adds each word's four products of codes of up to 6 bits and signed bytes
//   add_dots(sums, dots, n)     sums + (dots << n), as int32
//   kShortDots                  whether dots are int16, each taking up to two products a call. Those hold 8 calls
//                               of 4-bit codes, and half as many for each further bit.
//   kTileTokens, kTilePanels    the sums that the tiled kernel keeps in registers
//   kDecodeTokens               up to how many tokens the decode kernel is the faster; may be 0
//   kFastPairs                  whether pairs of int16 multiply faster than fp32. Only then are the rest needed.
//   splat_pair(p), twice(a)     the two int16 at p in each word, and each word's low int16 in both of its halves
//   subtract_pairs, dot_pairs   a - b on each int16, and sums + each word's two products
#pragma once

#include "attention/decode.h"
#include "attention/prefill.h"
#include "elementwise/activation.h"
#include "elementwise/columns.h"
#include "elementwise/rotary.h"
#include "gemm/gather.h"
#include "gemm/integer.h"
#include "gemm/w4a16.h"
#include "head/logits.h"
#include "kv/append.h"
#include "moe/experts.h"
#include "moe/route.h"
#include "quantize/panel.h"
#include "sampling/sample.h"

namespace awq {
namespace {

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
    return {w4a16<Isa>, rms_norm<Isa>, gated_activation, rotate_and_cache<Isa>, cached_attention<Isa>,
            build_screen<Isa>, logits<Isa>, route<Isa>, quantized_experts<Isa>, add_shared_expert<Isa>,
            norm_queries_and_keys<Isa>, quantize_and_cache<Isa>, transform_tokens<Isa>, quantize_tokens<Isa>,
            integer_matmul<Isa>, gather, round_panel<Isa>, sample, copy_columns};
}

}  // namespace
}  // namespace awq
