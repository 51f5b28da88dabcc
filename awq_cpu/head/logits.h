// The output head for a few tokens. Where only the largest logits matter, the screen says which rows to read.
#pragma once

#include "head/screen.h"

namespace awq {
namespace {

constexpr int64_t kHeadTaskWeights = 1 << 19;

// Calls body(first output, end, scratch) for runs of rows that are long enough to stream.
template <class Body>
Status for_each_run(const Screen& head, int threads, int64_t scratch_floats, const Body& body) {
    const int64_t run = round_up(ceil_div(kHeadTaskWeights, head.inputs), kCacheLine);
    return parallel_for(ceil_div(head.outputs, run), threads, scratch_floats, [&](int64_t task, float* scratch) {
        body(task * run, lesser((task + 1) * run, head.outputs), scratch);
    });
}

// Fills y with upper bounds, and `cutoffs` [tokens] with values that at least `top` logits reach.
template <class Isa>
Status screen_logits(const Logits& l, int threads, float* cutoffs) {
    const int64_t outputs = l.head.outputs, inputs = l.head.inputs, padded = round_up(inputs, kScreenChunk);
    const Scratch<float> x(padded), lower(l.tokens * outputs);
    const Scratch<int16_t> codes(l.tokens * padded);
    const Scratch<TokenBounds> tokens(l.tokens);
    if (!x || !lower || !codes || !tokens) return Status::kOutOfMemory;
    for (int64_t token = 0; token < l.tokens; ++token) {
        read_floats(l.dtype, l.x, token * inputs, inputs, padded, x.data());
        tokens.data()[token] = encode_token<Isa>(x.data(), padded, codes.data() + token * padded);
    }
    const Status status = for_each_run(l.head, threads, 0, [&](int64_t first, int64_t end, float*) {
        for (int64_t apart = ceil_div(end - first, kStreams), output = first; output < first + apart; ++output) {
            int64_t indices[kStreams];
            const int8_t* rows[kStreams];
            for (int stream = 0; stream < kStreams; ++stream) {
                indices[stream] = lesser(output + stream * apart, end - 1);  // the last row may be done twice
                rows[stream] = static_cast<const int8_t*>(l.head.rows) + indices[stream] * screen_row_bytes(inputs);
            }
            for (int64_t token = 0; token < l.tokens; ++token) {
                Interval logits[kStreams];
                bound_logits<Isa>(rows, codes.data() + token * padded, padded, tokens.data()[token], logits);
                for (int stream = 0; stream < kStreams; ++stream) {
                    lower.data()[token * outputs + indices[stream]] = logits[stream].lower;
                    l.y[token * outputs + indices[stream]] = logits[stream].upper;
                }
            }
        }
    });
    if (status != Status::kOk) return status;
    return parallel_for(l.tokens, threads, l.top, [&](int64_t token, float* heap) {
        cutoffs[token] = kth_largest(lower.data() + token * outputs, outputs, l.top, heap);
    });
}

template <class Isa>
Status logits(const Logits& l, int threads) {
    const Screen& head = l.head;
    const int64_t padded = round_up(head.inputs, Isa::kLanes);
    const Scratch<float> x(l.tokens * padded), cutoffs(l.tokens);
    if (!x || !cutoffs) return Status::kOutOfMemory;
    for (int64_t token = 0; token < l.tokens; ++token) {
        read_floats(l.dtype, l.x, token * head.inputs, head.inputs, padded, x.data() + token * padded);
    }
    if (l.top > 0) {
        if (const Status status = screen_logits<Isa>(l, threads, cutoffs.data()); status != Status::kOk) return status;
    }
    return for_each_run(head, threads, padded, [&](int64_t first, int64_t end, float* buffer) {
        for (int64_t output = first; output < end; ++output) {
            const float* row = nullptr;
            for (int64_t token = 0; token < l.tokens; ++token) {
                float& y = l.y[token * head.outputs + output];
                if (l.top > 0 && y < cutoffs.data()[token]) {
                    y = minus_infinity();
                    continue;
                }
                if (!row) row = view_floats(head.dtype, head.weight, output * head.inputs, head.inputs, padded, buffer);
                y = dot<Isa>(row, x.data() + token * padded, padded);
            }
        }
    });
}

}  // namespace
}  // namespace awq
