// RMSNorm: with the residual add, and over all of a token's queries and all of its keys.
#pragma once

#include "common/math.h"
#include "common/threads.h"

namespace awq {
namespace {

// In place. `x` is padded with zeros to whole vectors.
template <class Isa>
void normalize(float* __restrict x, int64_t count, const float* weight, double eps) {
    const float mean_square = dot<Isa>(x, x, round_up(count, Isa::kLanes)) / static_cast<float>(count);
    const float factor = 1 / square_root(mean_square + static_cast<float>(eps));
    for (int64_t i = 0; i < count; ++i) x[i] = x[i] * factor * weight[i];
}

template <class Isa>
Status rms_norm(const Norm& n, int threads) {
    const int64_t width = n.features, padded = round_up(width, Isa::kLanes);
    return for_each_row(n.tokens, width, threads, 2 * padded, [&](int64_t token, float* x) {
        const int64_t offset = token * width;
        read_floats(n.dtype, n.x, offset, width, padded, x);
        if (n.residual) {
            const float* residual = view_floats(n.dtype, n.residual, offset, width, width, x + padded);
            for (int64_t i = 0; i < width; ++i) x[i] += residual[i];
            write_floats(n.dtype, n.residual, offset, width, x);
            read_floats(n.dtype, n.residual, offset, width, width, x);  // the norm is of the sum as it was rounded
        }
        normalize<Isa>(x, width, n.weight, n.eps);
        write_floats(n.dtype, n.y, offset, width, x);
    });
}

template <class Isa>
Status norm_queries_and_keys(const QueryKeyNorm& n, int threads) {
    const int64_t width = n.query_features + 2 * n.key_features;
    const float limit = n.limit > 0 ? static_cast<float>(n.limit) : -minus_infinity();
    return for_each_row(n.tokens, width, threads, round_up(width, Isa::kLanes), [&](int64_t token, float* x) {
        const auto run_part = [&](int64_t first, int64_t count, const float* weight) {
            read_floats(n.dtype, n.qkv, token * width + first, count, round_up(count, Isa::kLanes), x);
            if (weight) normalize<Isa>(x, count, weight, n.eps);
            for (int64_t i = 0; i < count; ++i) x[i] = x[i] > limit ? limit : x[i] < -limit ? -limit : x[i];
            write_floats(n.dtype, n.y, token * width + first, count, x);
        };
        run_part(0, n.query_features, n.query_weight);
        run_part(n.query_features, n.key_features, n.key_weight);
        run_part(n.query_features + n.key_features, n.key_features, nullptr);
    });
}

}  // namespace
}  // namespace awq
