// The write to a quantized cache, with the transform of queries and keys before it.
#pragma once

#include "common/threads.h"
#include "kv/codes.h"
#include "transform/butterflies.h"

namespace awq {
namespace {

// Orthonormal, in blocks of the largest power of two that divides `size`.
template <class Isa>
AWQ_NOINLINE void hadamard(float* x, int64_t size) {
    const int64_t block = size & -size;
    const float factor = 1 / square_root(static_cast<float>(block));
    for (const float* end = x + size; x != end; x += block) Butterflies<Isa>::run(x, block, factor, x);
}

// `index` counts the query heads of all tokens.
template <class Isa>
void transform_query(const Append& a, int64_t index, float* row) {
    const Heads& h = a.heads;
    const float* scales = a.key_scales + index % h.queries / (h.queries / h.keys) * h.size;
    read_floats(a.dtype, a.q, index * h.size, h.size, h.size, row);
    for (int64_t i = 0; i < h.size; ++i) row[i] *= scales[i];
    hadamard<Isa>(row, h.size);
    write_floats(a.dtype, a.y, index * h.size, h.size, row);
}

// In the tokens' order, so that of two tokens with one slot the later wins, on any number of threads.
template <class Isa, int Bits>
void append_head(const Append& a, int64_t head, float* row) {
    const Heads& h = a.heads;
    const float *offsets = a.key_offsets + head * h.size, *scales = a.key_scales + head * h.size;
    for (int64_t token = 0; token < a.tokens; ++token) {
        const int64_t slot = a.slots[token], offset = (token * h.keys + head) * h.size;
        if (slot < 0 || slot >= h.slots) continue;
        read_floats(a.dtype, a.k, offset, h.size, h.size, row);
        for (int64_t i = 0; i < h.size; ++i) row[i] = (row[i] - offsets[i]) / scales[i];
        hadamard<Isa>(row, h.size);
        Codes<Bits>::write(a.dtype, row, h.size, a.key_codes + offset_in(h.key_strides, slot, head),
                           a.key_grids + offset_in(a.grids.key_strides, slot, head));
        read_floats(a.dtype, a.v, offset, h.size, h.size, row);
        Codes<Bits>::write(a.dtype, row, h.size, a.value_codes + offset_in(h.value_strides, slot, head),
                           a.value_grids + offset_in(a.grids.value_strides, slot, head));
    }
}

template <class Isa>
Status quantize_and_cache(const Append& a, int threads) {
    const Heads& h = a.heads;
    const Status status = for_each_row(a.tokens * h.queries, h.size, threads, h.size,
                                       [&](int64_t index, float* row) { transform_query<Isa>(a, index, row); });
    if (status != Status::kOk) return status;
    const auto append = a.grids.bits == 4 ? append_head<Isa, 4> : append_head<Isa, 8>;
    return for_each_row(h.keys, 2 * a.tokens * h.size, threads, h.size,
                        [&](int64_t head, float* row) { append(a, head, row); });
}

}  // namespace
}  // namespace awq
