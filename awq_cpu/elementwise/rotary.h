// The rotary embedding, with the heads' norms before it and the cache write after it.
#pragma once

#include "elementwise/norm.h"

namespace awq {
namespace {

// Turns each pair (a[i * Step], b[i * Step]) by its angle.
template <int Step>
AWQ_INLINE void rotate(float* __restrict a, float* __restrict b, const float* cos_sin, int64_t pairs) {
    for (int64_t i = 0; i < pairs; ++i) {
        const float cosine = cos_sin[i], sine = cos_sin[pairs + i], first = a[i * Step], second = b[i * Step];
        a[i * Step] = first * cosine - second * sine;
        b[i * Step] = second * cosine + first * sine;
    }
}

// One of a token's heads in qkv, to `head`, which is padded to whole vectors.
template <class Isa>
void rotate_head(const Rotary& r, int64_t token, int64_t index, const float* norm, float* head) {
    const int64_t size = r.heads.size, pairs = r.rotated / 2;
    const int64_t offset = (token * (r.heads.queries + 2 * r.heads.keys) + index) * size;
    const float* cos_sin = r.cos_sin + clamp(r.positions[token], 0, r.known_positions - 1) * r.rotated;
    read_floats(r.dtype, r.qkv, offset, size, round_up(size, Isa::kLanes), head);
    if (norm) normalize<Isa>(head, size, norm, r.eps);
    if (r.interleaved) {
        rotate<2>(head, head + 1, cos_sin, pairs);
    } else {
        rotate<1>(head, head + pairs, cos_sin, pairs);
    }
}

// In the tokens' order, so that of two tokens with one slot the later wins, on any number of threads.
template <class Isa>
void cache_head(const Rotary& r, int64_t index, float* head) {
    const Heads& h = r.heads;
    const int64_t bytes = size_of(r.dtype);
    for (int64_t token = 0; token < r.tokens; ++token) {
        const int64_t slot = r.slots[token], position = r.positions[token];
        if (slot < 0 || slot >= h.slots || position < 0 || position >= r.known_positions) continue;
        rotate_head<Isa>(r, token, h.queries + index, r.key_norm, head);
        write_floats(r.dtype, r.keys, offset_in(h.key_strides, slot, index), h.size, head);
        const int64_t from = (token * (h.queries + 2 * h.keys) + h.queries + h.keys + index) * h.size;
        const int64_t to = offset_in(h.value_strides, slot, index);
        std::memmove(static_cast<char*>(r.values) + to * bytes, static_cast<const char*>(r.qkv) + from * bytes,
                     h.size * bytes);
    }
}

template <class Isa>
Status rotate_and_cache(const Rotary& r, int threads) {
    const Heads& h = r.heads;
    const int64_t padded = round_up(h.size, Isa::kLanes);
    const Status status = for_each_row(r.tokens * h.queries, h.size, threads, padded, [&](int64_t row, float* head) {
        rotate_head<Isa>(r, row / h.queries, row % h.queries, r.query_norm, head);
        write_floats(r.dtype, r.q, row * h.size, h.size, head);
    });
    if (status != Status::kOk) return status;
    return for_each_row(h.keys, 2 * r.tokens * h.size, threads, padded,
                        [&](int64_t index, float* head) { cache_head<Isa>(r, index, head); });
}

}  // namespace
}  // namespace awq
