// Rounding one panel. A task takes a strip of columns, whose errors stay in the cache and whose aims in registers.
#pragma once

#include <cstring>

#include "common/math.h"
#include "common/threads.h"

namespace awq {
namespace {

template <int Width>
AWQ_INLINE void nearest_levels(const Panel& p, const float* aim, float* __restrict level) {
    if (!p.table) {
        const float top = float(p.max_code);
        for (int i = 0; i < Width; ++i) level[i] = smaller(larger(aim[i], 0), top);
        for (int i = 0; i < Width; ++i) level[i] = float(nearest_integer(level[i]));
        return;
    }
    for (int i = 0; i < Width; ++i) level[i] = p.table[0];
    for (int64_t code = 1; code <= p.max_code; ++code) {
        const float value = p.table[code], threshold = (p.table[code - 1] + value) / 2;
        for (int i = 0; i < Width; ++i) level[i] = aim[i] > threshold ? value : level[i];
    }
}

// `errors` is room for [channels][Vectors * kLanes] values. Columns past `width` are zeros.
template <class Isa, int Vectors>
void round_strip(const Panel& p, int64_t problem, int64_t column, int64_t width, float* __restrict errors) {
    constexpr int kWidth = Vectors * Isa::kLanes;
    const size_t bytes = size_t(width) * sizeof(float);
    for (int64_t k = p.channels - 1; k >= 0; --k) {
        const int64_t at = problem * p.problem_stride + k * p.columns + column;
        const float* feedback = p.feedback + problem * p.feedback_problem_stride + k * p.feedback_row_stride;
        float aim[kWidth] = {}, error[kWidth] = {}, level[kWidth];
        std::memcpy(aim, p.aim + at, bytes);
        std::memcpy(error, p.error + at, bytes);

        typename Isa::Floats sums[Vectors];
        for (int v = 0; v < Vectors; ++v) sums[v] = Isa::load(aim + v * Isa::kLanes);
        for (int64_t earlier = p.channels - 1; earlier > k; --earlier) {
            const auto share = Isa::splat(feedback[earlier]);
            const float* made = errors + earlier * kWidth;
            for (int v = 0; v < Vectors; ++v) sums[v] = Isa::fma(share, Isa::load(made + v * Isa::kLanes), sums[v]);
        }
        for (int v = 0; v < Vectors; ++v) Isa::store(aim + v * Isa::kLanes, sums[v]);

        nearest_levels<kWidth>(p, aim, level);
        for (int i = 0; i < kWidth; ++i) {
            aim[i] -= level[i];
            errors[k * kWidth + i] = error[i] - level[i];
        }
        std::memcpy(p.aim + at, aim, bytes);
        std::memcpy(p.error + at, errors + k * kWidth, bytes);
    }
}

template <class Isa>
Status round_panel(const Panel& p, int threads) {
    constexpr int kVectors = 8;  // independent sums, enough to hide the latency of an fma
    constexpr int64_t kWidth = kVectors * Isa::kLanes;
    const int64_t strips = ceil_div(p.columns, kWidth);
    return parallel_for(p.problems * strips, threads, p.channels * kWidth, [&](int64_t task, float* errors) {
        const int64_t column = task % strips * kWidth;
        round_strip<Isa, kVectors>(p, task / strips, column, lesser(kWidth, p.columns - column), errors);
    });
}

}  // namespace
}  // namespace awq
