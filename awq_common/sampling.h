// Drawing a token, as both extensions do it. Nothing is sorted.
//
// The tokens race: each has its weight over exponential noise, and the largest ratio wins as often as it should. The
// noise is a hash of the seed, the position and the token, so it depends on nothing else in the batch.
//
// The filters keep the best so many tokens. Top-k finds its cut by bisection. Top-p and min-p never find theirs:
// they check the winner, and if they bar it, the tokens that rank above it race again with the same noise.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#include "host_device.h"

namespace awq {

// How one row of logits is sampled. awq/ops/sampling/rows.py packs it, and describes the fields.
struct SamplingRow {
    uint64_t seed;
    float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
    int32_t top_k, prompt_length;
    int32_t text_start, text_length, bias_start, bias_end, mask, unused;
};

// A score above its token's complement. A better score, and then a lower token, has the higher rank.
using Rank = uint64_t;

namespace {

constexpr int32_t kNoToken = -1;           // where no score is finite, or one is NaN or infinitely large
constexpr int32_t kInPrompt = 1 << 30;     // a flag beside the number of times that a token is in the answer
constexpr float kWeightUnits = 0x1p40f;    // weights are summed as integers, which any order sums alike
constexpr float kLargestFloat = 0x1.fffffep127f;

// Rises with the score, and is highest for a NaN.
AWQ_HOST_DEVICE inline uint32_t order_of(float score) {
    uint32_t bits;
    score += 0.f;  // minus zero is zero
    memcpy(&bits, &score, sizeof(bits));
    return score != score ? ~0u : bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 1u << 31);
}

AWQ_HOST_DEVICE inline Rank rank_of(float score, int32_t token) {
    return Rank{order_of(score)} << 32 | ~static_cast<uint32_t>(token);
}

AWQ_HOST_DEVICE inline int32_t token_of(Rank rank) { return static_cast<int32_t>(~rank); }

AWQ_HOST_DEVICE inline float score_of(Rank rank) {
    const uint32_t order = static_cast<uint32_t>(rank >> 32), bits = order >> 31 ? order ^ 1u << 31 : ~order;
    float score;
    memcpy(&score, &bits, sizeof(score));
    return score;
}

AWQ_HOST_DEVICE inline bool is_finite(Rank rank) { return fabsf(score_of(rank)) <= kLargestFloat; }

AWQ_HOST_DEVICE inline bool has_penalties(const SamplingRow& row) {
    return row.repetition_penalty != 1 || row.presence_penalty != 0 || row.frequency_penalty != 0;
}

AWQ_HOST_DEVICE inline bool is_greedy(const SamplingRow& row) { return !(row.temperature > 0) || row.top_k == 1; }

// For a token that the text has. `seen` may have kInPrompt.
AWQ_HOST_DEVICE inline float penalized(const SamplingRow& row, float score, int32_t seen) {
    const int32_t answered = seen & ~kInPrompt;
    score = score < 0 ? score * row.repetition_penalty : score / row.repetition_penalty;
    return score - (answered ? row.presence_penalty + row.frequency_penalty * static_cast<float>(answered) : 0.f);
}

AWQ_HOST_DEVICE inline bool allows(const uint32_t* mask, int32_t token) { return mask[token / 32] >> token % 32 & 1; }

// The hash "lowbias32", whose constants are Chris Wellons's.
AWQ_HOST_DEVICE inline uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

// A token's probability, over that of the best.
AWQ_HOST_DEVICE inline float weight_of(const SamplingRow& row, Rank rank, Rank best) {
    return expf((score_of(rank) - score_of(best)) * fminf(1 / row.temperature, kLargestFloat));
}

// The state of a race among some of the tokens.
struct Heat {
    uint64_t weight = 0;  // of all, in kWeightUnits
    float ratio = -1;     // the leader's
    Rank leader = 0;

    AWQ_HOST_DEVICE void enter(float other_ratio, Rank other) {
        if (other_ratio > ratio || (other_ratio == ratio && other > leader)) ratio = other_ratio, leader = other;
    }
};

// `Candidates` are a row's tokens, which several threads may share:
//   for_each(floor, visit)   calls visit(rank) for those of this thread's that reach the floor
//   total(value)             an int or a Heat, joined over the threads

// The highest floor that at least k candidates reach, or one that exactly k do.
template <class Candidates>
AWQ_HOST_DEVICE Rank floor_of_best(const Candidates& candidates, int32_t k) {
    Rank floor = 0;
    for (Rank bit = Rank{1} << 63; bit; bit >>= 1) {
        int32_t own = 0;
        candidates.for_each(floor | bit, [&](Rank) { ++own; });
        const int32_t count = candidates.total(own);
        if (count >= k) floor |= bit;
        if (count == k) break;
    }
    return floor;
}

// Among the candidates from `floor` up. `best` is the highest rank, whose score is finite.
template <class Candidates>
AWQ_HOST_DEVICE Heat race(const Candidates& candidates, const SamplingRow& row, Rank floor, Rank best) {
    const uint32_t first_key = mix(static_cast<uint32_t>(row.seed) ^ mix(static_cast<uint32_t>(row.text_length)));
    const uint32_t second_key = mix(static_cast<uint32_t>(row.seed >> 32) + first_key);
    Heat heat;
    candidates.for_each(floor, [&](Rank rank) {
        const float weight = weight_of(row, rank, best);
        if (row.top_p < 1) heat.weight += static_cast<uint64_t>(weight * kWeightUnits);
        const uint32_t hash = mix(mix(static_cast<uint32_t>(token_of(rank)) ^ first_key) + second_key);
        const float uniform = (static_cast<float>(hash) + 0.5f) * 0x1p-32f;
        // The noise is at least `uniform`, so most tokens lose before their logarithm is taken.
        if (weight > 0 && weight >= heat.ratio * uniform) heat.enter(weight / -log1pf(-uniform), rank);
    });
    return candidates.total(heat);
}

// The race among the tokens that top-k keeps.
template <class Candidates>
AWQ_HOST_DEVICE Heat first_race(const Candidates& candidates, const SamplingRow& row, Rank best) {
    return race(candidates, row, row.top_k > 0 ? floor_of_best(candidates, row.top_k) : 0, best);
}

// The token that the first race gives, once top-p and min-p have had their say.
template <class Candidates>
AWQ_HOST_DEVICE int32_t settle(const Candidates& candidates, const SamplingRow& row, Rank best, const Heat& first) {
    const float kept = row.top_p * static_cast<float>(first.weight);
    Rank winner = first.leader;
    while (winner && winner != best) {
        const bool is_likely = weight_of(row, winner, best) >= row.min_p;
        if (is_likely && row.top_p >= 1) break;
        const Heat above = race(candidates, row, winner + 1, best);
        if (is_likely && static_cast<float>(above.weight) < kept) break;
        winner = above.leader;
    }
    return token_of(winner ? winner : best);
}

}  // namespace
}  // namespace awq
