// Sampling. A thread takes a row, and draws from a shortlist of the tokens that could win.
#pragma once

#include "../../awq_common/pages.h"
#include "../../awq_common/sampling.h"
#include "common/math.h"
#include "common/threads.h"

namespace awq {
namespace {

constexpr float kHopeless = 28;  // a token this many temperatures below the best has no weight, and no noise lifts it

struct Shortlist {
    const Rank* ranks;
    int64_t count;

    template <class Visit>
    void for_each(Rank floor, Visit visit) const {
        for (int64_t i = 0; i < count; ++i) {
            if (ranks[i] >= floor) visit(ranks[i]);
        }
    }

    template <class Value>
    Value total(Value own) const {
        return own;
    }
};

// `seen` [vocabulary] is scratch.
inline void apply_penalties(const Sampling& s, const SamplingRow& row, float* scores, Rank* seen) {
    std::memset(seen, 0, s.vocabulary * sizeof(*seen));
    const int64_t slots = s.page_count * kPageSlots, start = clamp(row.text_start, 0, slots);
    for (int64_t i = 0; i < lesser(row.text_length, slots - start); ++i) {
        const int64_t slot = int64_t{s.pages[(start + i) / kPageSlots]} * kPageSlots + (start + i) % kPageSlots;
        const int32_t token = slot >= 0 && slot < s.text_slots ? s.text[slot] : kNoToken;
        if (token < 0 || token >= s.vocabulary) continue;
        seen[token] = i < row.prompt_length ? seen[token] | kInPrompt : seen[token] + 1;
    }
    for (int64_t token = 0; token < s.vocabulary; ++token) {
        if (seen[token]) scores[token] = penalized(row, scores[token], static_cast<int32_t>(seen[token]));
    }
}

inline void apply_mask_and_biases(const Sampling& s, const SamplingRow& row, float* scores) {
    if (row.mask >= 0 && row.mask < s.mask_count) {
        const uint32_t* mask = s.masks + row.mask * ceil_div(s.vocabulary, 32);
        for (int32_t token = 0; token < s.vocabulary; ++token) {
            if (!allows(mask, token)) scores[token] = minus_infinity();
        }
    }
    for (int64_t i = greater(row.bias_start, 0); i < lesser(row.bias_end, s.biases); ++i) {
        if (s.bias_tokens[i] >= 0 && s.bias_tokens[i] < s.vocabulary) scores[s.bias_tokens[i]] += s.bias_values[i];
    }
}

// In two passes, as the first is then vectorized.
inline Rank best_of(const float* scores, int64_t vocabulary) {
    uint32_t highest = 0;
    for (int64_t token = 0; token < vocabulary; ++token) {
        const uint32_t order = order_of(scores[token]);
        highest = order > highest ? order : highest;
    }
    int32_t token = 0;
    while (order_of(scores[token]) != highest) ++token;
    return rank_of(scores[token], token);
}

// `scores` [2 * vocabulary] and `ranks` [vocabulary] are scratch.
inline int32_t sample_row(const Sampling& s, int64_t index, float* scores, Rank* ranks) {
    SamplingRow row;
    std::memcpy(&row, reinterpret_cast<const char*>(s.settings) + index * sizeof(row), sizeof(row));
    read_floats(s.dtype, s.logits, index * s.vocabulary, s.vocabulary, s.vocabulary, scores);
    if (has_penalties(row)) apply_penalties(s, row, scores, ranks);
    apply_mask_and_biases(s, row, scores);
    const Rank best = best_of(scores, s.vocabulary);
    if (!is_finite(best)) return kNoToken;
    if (is_greedy(row)) return token_of(best);

    float floor = larger(score_of(best) - kHopeless * row.temperature, kLowest);
    if (row.top_k > 0 && row.top_k < s.vocabulary) {
        floor = larger(kth_largest(scores, s.vocabulary, row.top_k, scores + s.vocabulary), floor);
    }
    int64_t count = 0;
    for (int32_t token = 0; token < s.vocabulary; ++token) {
        if (scores[token] >= floor) ranks[count++] = rank_of(scores[token], token);
    }
    const Shortlist candidates{ranks, count};
    return settle(candidates, row, best, first_race(candidates, row, best));
}

inline Status sample(const Sampling& s, int threads) {
    const int64_t workers = lesser(threads, s.rows);
    const Scratch<float> scores(workers * 2 * s.vocabulary);
    const Scratch<Rank> ranks(workers * s.vocabulary);
    if (!scores || !ranks) return Status::kOutOfMemory;
    parallel_for(s.rows, threads, [&](int64_t row, int worker) {
        const int64_t own = worker * s.vocabulary;
        s.tokens[row] = sample_row(s, row, scores.data() + 2 * own, ranks.data() + own);
    });
    return Status::kOk;
}

}  // namespace
}  // namespace awq
