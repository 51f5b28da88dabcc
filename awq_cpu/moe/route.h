// What decides how much of each expert a token gets: the router, and the gate of an expert that all tokens share.
#pragma once

#include "common/math.h"
#include "common/threads.h"

namespace awq {
namespace {

constexpr int64_t kRouteTaskTokens = 16;        // their activations stay in L2
constexpr int64_t kRouteTaskWeights = 1 << 16;  // so that even one token's logits are shared among threads

// Orders experts by logit, with a NaN first, and then by lower index. No two have the same rank.
AWQ_INLINE int64_t rank_of(float logit, int64_t expert) {
    const int64_t size = magnitude_bits(logit);
    return (size > kInfinity ? kMagnitudeMask : logit < 0 ? -size : size) * (int64_t{1} << 32) - expert;
}

inline void choose_experts(const Route& r, const float* logits, int32_t* indices, float* weights) {
    int64_t last_rank = INT64_MAX;
    for (int64_t choice = 0; choice < r.top_k; ++choice) {
        int64_t best_rank = INT64_MIN;
        for (int64_t expert = 0; expert < r.experts; ++expert) {
            const int64_t rank = rank_of(logits[expert], expert);
            if (rank < last_rank && rank > best_rank) best_rank = rank, indices[choice] = static_cast<int32_t>(expert);
        }
        last_rank = best_rank;
    }
    const float largest = logits[indices[0]];
    float total = 0;
    for (int64_t i = 0; i < (r.normalize ? r.top_k : r.experts); ++i) {
        total += decay(logits[r.normalize ? indices[i] : i] - largest);
    }
    for (int64_t i = 0; i < r.top_k; ++i) weights[i] = decay(logits[indices[i]] - largest) / total;
}

template <class Isa>
Status route(const Route& r, int threads) {
    const Scratch<char> logits(r.tokens * r.experts * size_of(r.dtype));  // rounded, as a linear layer's would be
    if (!logits) return Status::kOutOfMemory;
    const int64_t padded = round_up(r.hidden, Isa::kLanes), block = lesser(r.tokens, kRouteTaskTokens);
    const int64_t run = ceil_div(kRouteTaskWeights, r.hidden), runs = ceil_div(r.experts, run);

    const auto multiply = [&](int64_t task, float* x) {
        const int64_t first_token = task / runs * block, tokens = lesser(block, r.tokens - first_token);
        for (int64_t token = 0; token < tokens; ++token) {
            read_floats(r.dtype, r.x, (first_token + token) * r.hidden, r.hidden, padded, x + token * padded);
        }
        for (int64_t expert = task % runs * run, end = lesser(expert + run, r.experts); expert < end; ++expert) {
            const float* row = view_floats(r.dtype, r.router, expert * r.hidden, r.hidden, padded, x + block * padded);
            float bias = 0;
            if (r.bias) read_floats(r.dtype, r.bias, expert, 1, 1, &bias);
            for (int64_t token = 0; token < tokens; ++token) {
                const float logit = dot<Isa>(row, x + token * padded, padded) + bias;
                write_floats(r.dtype, logits.data(), (first_token + token) * r.experts + expert, 1, &logit);
            }
        }
    };
    const Status status = parallel_for(ceil_div(r.tokens, block) * runs, threads, (block + 1) * padded, multiply);
    if (status != Status::kOk) return status;

    return for_each_row(r.tokens, r.experts * r.top_k, threads, r.experts, [&](int64_t token, float* buffer) {
        const float* row = view_floats(r.dtype, logits.data(), token * r.experts, r.experts, r.experts, buffer);
        choose_experts(r, row, r.indices + token * r.top_k, r.weights + token * r.top_k);
    });
}

template <class Isa>
Status add_shared_expert(const SharedExpert& s, int threads) {
    const int64_t width = s.hidden, padded = round_up(width, Isa::kLanes);
    return for_each_row(s.tokens, width, threads, 2 * padded, [&](int64_t token, float* buffer) {
        const auto row = [&](const void* tensor, int64_t index, int part) {
            return view_floats(s.dtype, tensor, index * width, width, padded, buffer + part * padded);
        };
        const float share = sigmoid(dot<Isa>(row(s.x, token, 0), row(s.gate, 0, 1), padded));
        const float *routed = row(s.routed, token, 0), *shared = row(s.shared, token, 1);
        for (int64_t i = 0; i < width; ++i) buffer[i] = routed[i] + share * shared[i];
        write_floats(s.dtype, s.y, token * width, width, buffer);
    });
}

}  // namespace
}  // namespace awq
