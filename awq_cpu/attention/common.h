// What the two attention kernels share: which keys each query sees, and how the cache is read.
#pragma once

#include "../../awq_common/pages.h"
#include "common/math.h"
#include "common/threads.h"
#include "kv/codes.h"

namespace awq {
namespace {

constexpr int64_t kMinThreadedQueryProducts = 1 << 14;  // fewer are done before a second thread has started

// The virtual slots that a token's queries see. They lie within the cache, whatever the index tensors hold.
struct Span {
    int64_t sequence;
    int64_t first;
    int64_t end;  // never below `first`
};

// The query heads that share a key head.
inline int64_t group_of(const Attention& a) { return a.heads.queries / a.heads.keys; }

// Where a virtual slot lies.
inline int64_t slot_of(const Attention& a, int64_t slot) {
    if (!a.pages) return slot;
    const int64_t page = a.pages[lesser(slot / kPageSlots, a.page_count - 1)];  // a prefetch may pass the end
    return clamp(page, 0, a.heads.slots / kPageSlots - 1) * kPageSlots + slot % kPageSlots;
}

// How many of the `wanted` virtual slots from `slot` on lie end to end.
inline int64_t run_from(const Attention& a, int64_t slot, int64_t wanted) {
    return a.pages ? lesser(wanted, kPageSlots - slot % kPageSlots) : wanted;
}

// Fills spans [tokens].
inline void find_spans(const Attention& a, Span* spans) {
    const int64_t slots = a.pages ? a.page_count * kPageSlots : a.heads.slots, step = a.pages ? kPageSlots : 1;
    for (int64_t token = 0; token < a.tokens; ++token) spans[token] = {-1, 0, 0};
    for (int64_t sequence = 0; sequence < a.sequences; ++sequence) {
        const int64_t end_token = clamp(a.query_starts[sequence + 1], 0, a.tokens);
        const int64_t base = clamp(a.key_starts[sequence], 0, slots) / step * step;
        const int64_t length = clamp(a.key_lengths[sequence], 0, slots - base);
        for (int64_t token = clamp(a.query_starts[sequence], 0, a.tokens); token < end_token; ++token) {
            const int64_t position = length - (end_token - token);
            const int64_t first = a.window ? clamp(position - a.window + 1, 0, length) : 0;
            const int64_t end = a.causal ? position + 1 : a.window ? position + a.window : length;
            spans[token] = {sequence, base + first, base + clamp(end, first, length)};
        }
    }
}

inline int threads_for(const Attention& a, const Span* spans, int threads) {
    int64_t keys = 0;
    for (int64_t token = 0; token < a.tokens; ++token) keys += spans[token].end - spans[token].first;
    return keys < kMinThreadedQueryProducts / (a.heads.queries * a.heads.size) ? 1 : threads;
}

struct Rows {
    const float* data;
    int64_t stride;
};

// The keys or the values.
struct Half {
    const void* data;
    Strides strides;
    const uint16_t* grids;
    Strides grid_strides;
};

inline Half keys_of(const Attention& a) { return {a.keys, a.heads.key_strides, a.key_grids, a.grids.key_strides}; }

inline Half values_of(const Attention& a) {
    return {a.values, a.heads.value_strides, a.value_grids, a.grids.value_strides};
}

template <int Bits>
void dequantize_rows(const Attention& a, const Half& half, int64_t head, int64_t slot, int64_t count, float* rows) {
    const uint8_t* codes = static_cast<const uint8_t*>(half.data) + offset_in(half.strides, slot, head);
    const uint16_t* grids = half.grids + offset_in(half.grid_strides, slot, head);
    for (int64_t i = 0; i < count; ++i) {
        const Grid grid = read_grid(a.dtype, grids + i * half.grid_strides.slot);
        Codes<Bits>::read(codes + i * half.strides.slot, grid, a.heads.size, rows + i * a.heads.size);
    }
}

// One head's keys or values in `count` slots, as floats: in the cache itself, or in `buffer` [count, padded size].
inline Rows view_rows(const Attention& a, const Half& half, int64_t head, int64_t slot, int64_t count,
                      int64_t padded_size, float* buffer) {
    if (a.grids.bits) {  // its heads are whole vectors
        (a.grids.bits == 4 ? dequantize_rows<4> : dequantize_rows<8>)(a, half, head, slot, count, buffer);
        return {buffer, padded_size};
    }
    const int64_t offset = offset_in(half.strides, slot, head), stride = half.strides.slot;
    if (a.dtype == DType::kFloat32 && a.heads.size == padded_size) {
        return {static_cast<const float*>(half.data) + offset, stride};
    }
    for (int64_t i = 0; i < count; ++i) {
        read_floats(a.dtype, half.data, offset + i * stride, a.heads.size, padded_size, buffer + i * padded_size);
    }
    return {buffer, padded_size};
}

// Turns products of queries and keys into scores.
inline void scale_scores(const Attention& a, float* scores, int64_t count) {
    if (a.softcap > 0) {
        const float inner = static_cast<float>(a.scale / a.softcap), cap = static_cast<float>(a.softcap);
        for (int64_t i = 0; i < count; ++i) scores[i] = cap * hyperbolic_tangent(scores[i] * inner);
    } else {
        const float scale = static_cast<float>(a.scale);
        for (int64_t i = 0; i < count; ++i) scores[i] *= scale;
    }
}

// One over a query's total weight, with its head's sink, where a weight is e^(score - largest).
inline float inverse_total(const Attention& a, int64_t query_head, float largest, float total) {
    if (total == 0) return 0;  // a query that sees no key gives zeros
    if (!a.sinks) return 1 / total;
    const float excess = a.sinks[query_head] - largest, fade = decay(excess);
    return excess > 0 ? fade / (total * fade + 1) : 1 / (total + fade);
}

}  // namespace
}  // namespace awq
