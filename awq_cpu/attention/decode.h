// Attention for a few queries a sequence, where the aim is to read the cache once, on every thread.
//
// A task is one token, one key head with the query heads that share it, and one part of the keys. Vectors run along
// the head. The parts depend on the number of keys alone, and are joined in order, so the threads don't show.
#pragma once

#include "attention/common.h"

namespace awq {
namespace {

template <class Isa>
class DecodeAttention {
public:
    static Status run(const Attention& a, const Span* spans, int threads) {
        const DecodeAttention plan(a, spans);
        const int64_t tasks = a.tokens * a.heads.keys * plan.most_parts_;
        const Scratch<float> partials(tasks * plan.group_ * plan.partial_floats());
        if (!partials) return Status::kOutOfMemory;
        const auto run_task = [&](int64_t task, float* scratch) { plan.run_task(task, partials.data(), scratch); };
        const Status status = parallel_for(tasks, threads_for(a, spans, threads), plan.scratch_floats(), run_task);
        if (status != Status::kOk) return status;
        return for_each_row(a.tokens * a.heads.queries, plan.most_parts_ * plan.size_, threads, plan.size_,
                            [&](int64_t row, float* y) { plan.join(row, partials.data(), y); });
    }

private:
    using Floats = typename Isa::Floats;
    static constexpr int64_t kBlockKeys = 32;  // their keys and values stay in L1 for the whole group
    static constexpr int64_t kMinPartKeys = 128;
    static constexpr int64_t kMaxParts = 16;
    // A query's partial result is its weighted sum of values, followed by these.
    enum { kLargestScore, kTotalWeight };

    DecodeAttention(const Attention& a, const Span* spans)
        : a_(a), spans_(spans), group_(group_of(a)), size_(round_up(a.heads.size, Isa::kLanes)) {
        for (int64_t token = 0; token < a.tokens; ++token) most_parts_ = greater(most_parts_, parts_of(spans[token]));
    }

    static int64_t parts_of(const Span& span) { return clamp((span.end - span.first) / kMinPartKeys, 1, kMaxParts); }
    int64_t partial_floats() const { return size_ + Isa::kLanes; }
    int64_t scratch_floats() const { return (group_ + 2 * kBlockKeys) * size_ + group_ * partial_floats(); }

    void run_task(int64_t task, float* partials, float* scratch) const {
        const Heads& h = a_.heads;
        const int64_t part = task % most_parts_, head = task / most_parts_ % h.keys;
        const int64_t token = task / most_parts_ / h.keys;
        const Span& span = spans_[token];
        const int64_t parts = parts_of(span), part_keys = round_up(ceil_div(span.end - span.first, parts), kBlockKeys);
        if (part >= parts) return;
        float* const queries = scratch;                      // [group, size]
        float* const buffer = queries + group_ * size_;      // [2, kBlockKeys, size]
        float* const own = buffer + 2 * kBlockKeys * size_;  // [group, partial]; in `partials`, lines would be shared
        std::memset(own, 0, group_ * partial_floats() * sizeof(float));
        for (int64_t g = 0; g < group_; ++g) {
            const int64_t offset = (token * h.queries + head * group_ + g) * h.size;
            read_floats(a_.dtype, a_.q, offset, h.size, size_, queries + g * size_);
            own[g * partial_floats() + size_ + kLargestScore] = kLowest;
        }

        const int64_t end = lesser(span.first + (part + 1) * part_keys, span.end);
        for (int64_t first = span.first + part * part_keys, count = 0; first < end; first += count) {
            count = run_from(a_, first, lesser(kBlockKeys, end - first));
            const int64_t slot = slot_of(a_, first), next = slot_of(a_, first + count);
            const Rows keys = view_rows(a_, keys_of(a_), head, slot, count, size_, buffer);
            const Rows values = view_rows(a_, values_of(a_), head, slot, count, size_, buffer + kBlockKeys * size_);
            for (int64_t g = 0; g < group_; ++g) {
                float scores[kBlockKeys] = {};
                for (int64_t key = 0; key < count; ++key) {
                    // Spread over the whole block's work, so that the bus is never idle.
                    if (key * group_ / kBlockKeys == g) prefetch_slot(head, next + key);
                    scores[key] = dot<Isa>(queries + g * size_, keys.data + key * keys.stride, size_);
                }
                add_block(scores, values, count, own + g * partial_floats());
            }
        }
        std::memcpy(partials + task * group_ * partial_floats(), own, group_ * partial_floats() * sizeof(float));
    }

    AWQ_INLINE void prefetch_slot(int64_t head, int64_t slot) const {
        const Heads& h = a_.heads;
        const int64_t unit = a_.grids.bits ? 1 : size_of(a_.dtype);  // of the strides, in bytes
        const int64_t bytes = a_.grids.bits ? h.size * a_.grids.bits / 8 : h.size * unit;
        prefetch_run(a_.keys, offset_in(h.key_strides, slot, head) * unit, bytes);
        prefetch_run(a_.values, offset_in(h.value_strides, slot, head) * unit, bytes);
    }

    // One step of the online softmax.
    void add_block(float (&scores)[kBlockKeys], Rows values, int64_t count, float* partial) const {
        float* const state = partial + size_;
        scale_scores(a_, scores, kBlockKeys);
        float largest = state[kLargestScore];
        for (int64_t key = 0; key < count; ++key) largest = larger(scores[key], largest);
        for (int key = 0; key < kBlockKeys; ++key) {
            scores[key] = select(key < static_cast<int>(count), decay(scores[key] - largest), 0.f);
        }
        Floats weights{};
        for (int key = 0; key < kBlockKeys; key += Isa::kLanes) weights = Isa::add(weights, Isa::load(scores + key));
        const float fade = decay(state[kLargestScore] - largest);
        state[kLargestScore] = largest;
        state[kTotalWeight] = state[kTotalWeight] * fade + Isa::sum(weights);
        add_values<8>(scores, values, count, fade, 0, partial);
    }

    // sums = fade * sums + weights * values, from `column` on, so many vectors at a time, and then half as many.
    template <int Vectors>
    AWQ_INLINE void add_values(const float* weights, Rows values, int64_t count, float fade, int64_t column,
                               float* sums) const {
        for (; column + Vectors * Isa::kLanes <= size_; column += Vectors * Isa::kLanes) {
            Floats totals[Vectors] = {};
            for (int64_t key = 0; key < count; ++key) {
                const Floats weight = Isa::splat(weights[key]);
                const float* row = values.data + key * values.stride + column;
                AWQ_UNROLL
                for (int v = 0; v < Vectors; ++v) {
                    totals[v] = Isa::fma(weight, Isa::load(row + v * Isa::kLanes), totals[v]);
                }
            }
            AWQ_UNROLL
            for (int v = 0; v < Vectors; ++v) {
                float* sum = sums + column + v * Isa::kLanes;
                Isa::store(sum, Isa::fma(Isa::splat(fade), Isa::load(sum), totals[v]));
            }
        }
        if constexpr (Vectors > 1) add_values<Vectors / 2>(weights, values, count, fade, column, sums);
    }

    // `row` counts the query heads of all tokens.
    void join(int64_t row, const float* partials, float* __restrict y) const {
        const int64_t stride = group_ * partial_floats();
        const float* first = partials + row / group_ * most_parts_ * stride + row % group_ * partial_floats();
        const int64_t parts = parts_of(spans_[row / a_.heads.queries]);
        float largest = kLowest, total = 0;
        for (int64_t part = 0; part < parts; ++part) {
            largest = larger(first[part * stride + size_ + kLargestScore], largest);
        }
        std::memset(y, 0, size_ * sizeof(float));
        for (int64_t part = 0; part < parts; ++part) {
            const float* partial = first + part * stride;
            const float fade = decay(partial[size_ + kLargestScore] - largest);
            total += fade * partial[size_ + kTotalWeight];
            for (int64_t i = 0; i < size_; ++i) y[i] += fade * partial[i];
        }
        const float factor = inverse_total(a_, row % a_.heads.queries, largest, total);
        for (int64_t i = 0; i < size_; ++i) y[i] *= factor;
        write_floats(a_.dtype, a_.y, row * a_.heads.size, a_.heads.size, y);
    }

    const Attention& a_;
    const Span* spans_;
    int64_t group_;
    int64_t size_;  // of a head, padded to whole vectors
    int64_t most_parts_ = 1;
};

}  // namespace
}  // namespace awq
