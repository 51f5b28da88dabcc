// Attention for many queries, where the aim is to keep the FMA units busy.
//
// A task is one key head and a tile of the queries that use it. Each lane of a vector keeps to one query, so both
// products broadcast single values from the cache as it lies, and the online softmax never crosses lanes.
#pragma once

#include "attention/common.h"
#include "gemm/layout.h"

namespace awq {
namespace {

template <class Isa>
class PrefillAttention {
public:
    static constexpr int kWidth = Isa::kTilePanels * kPanel;  // queries in a tile

    static Status run(const Attention& a, const Span* spans, int threads) {
        const PrefillAttention plan{a, spans};
        const int64_t group = group_of(a), queries = a.tokens * group, tiles = ceil_div(queries, kWidth);
        const int64_t scratch_floats = (2 * kWidth + kBlockKeys) * a.heads.size + kBlockKeys * kWidth;
        const auto run_task = [&](int64_t task, float* scratch) {
            const int64_t tile = tiles - 1 - task % tiles;  // the last see the most keys, and so start first
            const int64_t end = lesser((tile + 1) * kWidth, queries);
            for (int64_t first = tile * kWidth, next = first; first < end; first = next) {
                while (next < end && spans[next / group].sequence == spans[first / group].sequence) ++next;
                plan.attend(task / tiles, first, next - first, scratch);
            }
        };
        return parallel_for(a.heads.keys * tiles, threads_for(a, spans, threads), scratch_floats, run_task);
    }

private:
    using Floats = typename Isa::Floats;
    static constexpr int kVectors = kWidth / Isa::kLanes;
    static constexpr int kRows = Isa::kTileTokens;
    static constexpr int64_t kBlockKeys = kPageSlots;

    struct Softmax {
        float largest[kWidth];
        float total[kWidth];
        float fade[kWidth];  // of all that came before the latest block
    };

    // A matrix in the cache, or its transpose.
    struct Matrix {
        const float* data;
        int64_t row_stride;
        int64_t column_stride;
    };

    PrefillAttention(const Attention& a, const Span* spans) : a_(a), spans_(spans) {}

    const Span& span_of(int64_t query) const { return spans_[query / group_of(a_)]; }

    // In q and y. A key head's queries are numbered token by token.
    int64_t offset_of(int64_t head, int64_t query) const {
        const int64_t group = group_of(a_);
        return (query / group * a_.heads.queries + head * group + query % group) * a_.heads.size;
    }

    // For up to kWidth queries of one sequence. Neither end of their spans ever moves back.
    void attend(int64_t head, int64_t first, int64_t count, float* scratch) const {
        const Heads& h = a_.heads;
        float* const queries = scratch;                      // [size, kWidth]
        float* const sums = queries + h.size * kWidth;       // [size, kWidth]
        float* const scores = sums + h.size * kWidth;        // [kBlockKeys, kWidth]
        float* const buffer = scores + kBlockKeys * kWidth;  // [kBlockKeys, size]
        std::memset(queries, 0, 2 * h.size * kWidth * sizeof(float));
        for (int64_t lane = 0; lane < count; ++lane) {
            const float* query = view_floats(a_.dtype, a_.q, offset_of(head, first + lane), h.size, h.size, buffer);
            for (int64_t i = 0; i < h.size; ++i) queries[i * kWidth + lane] = query[i];
        }

        Softmax softmax{};
        for (float& largest : softmax.largest) largest = kLowest;
        const Span &earliest = span_of(first), &latest = span_of(first + count - 1);
        for (int64_t slot = earliest.first, keys = 0; slot < latest.end; slot += keys) {
            keys = run_from(a_, slot, lesser(kBlockKeys, latest.end - slot));
            const Rows k = view_rows(a_, keys_of(a_), head, slot_of(a_, slot), keys, h.size, buffer);
            multiply<kRows>({k.data, k.stride, 1}, keys, h.size, queries, nullptr, scores);
            scale_scores(a_, scores, keys * kWidth);
            if (slot < latest.first || slot + keys > earliest.end) hide(first, count, slot, keys, scores);
            weigh(scores, keys, softmax);
            const Rows v = view_rows(a_, values_of(a_), head, slot_of(a_, slot), keys, h.size, buffer);
            multiply<kRows>({v.data, 1, v.stride}, h.size, keys, scores, softmax.fade, sums);
        }

        for (int64_t lane = 0; lane < count; ++lane) {
            const int64_t query_head = head * group_of(a_) + (first + lane) % group_of(a_);
            const float factor = inverse_total(a_, query_head, softmax.largest[lane], softmax.total[lane]);
            for (int64_t i = 0; i < h.size; ++i) buffer[i] = sums[i * kWidth + lane] * factor;
            write_floats(a_.dtype, a_.y, offset_of(head, first + lane), h.size, buffer);
        }
    }

    // Takes from each query the keys outside its span.
    void hide(int64_t first, int64_t count, int64_t slot, int64_t keys, float* scores) const {
        for (int64_t lane = 0; lane < count; ++lane) {
            const Span& span = span_of(first + lane);
            const int64_t from = lesser(span.first - slot, keys), to = greater(span.end - slot, 0);
            for (int64_t key = 0; key < from; ++key) scores[key * kWidth + lane] = minus_infinity();
            for (int64_t key = to; key < keys; ++key) scores[key * kWidth + lane] = minus_infinity();
        }
    }

    // Turns a block's scores into weights.
    static AWQ_NOINLINE void weigh(float* __restrict scores, int64_t keys, Softmax& __restrict softmax) {
        Floats largest[kVectors];
        for (int v = 0; v < kVectors; ++v) largest[v] = Isa::load(softmax.largest + v * Isa::kLanes);
        for (const float* row = scores; row != scores + keys * kWidth; row += kWidth) {
            for (int v = 0; v < kVectors; ++v) largest[v] = Isa::max(Isa::load(row + v * Isa::kLanes), largest[v]);
        }
        for (int lane = 0; lane < kWidth; ++lane) softmax.fade[lane] = softmax.largest[lane];
        for (int v = 0; v < kVectors; ++v) Isa::store(softmax.largest + v * Isa::kLanes, largest[v]);
        for (int lane = 0; lane < kWidth; ++lane) {
            softmax.fade[lane] = decay(softmax.fade[lane] - softmax.largest[lane]);
            softmax.total[lane] *= softmax.fade[lane];
        }
        for (float* row = scores; row != scores + keys * kWidth; row += kWidth) {
            for (int lane = 0; lane < kWidth; ++lane) {
                row[lane] = decay(row[lane] - softmax.largest[lane]);
                softmax.total[lane] += row[lane];
            }
        }
    }

    // out [rows, kWidth] = left [rows, depth] * right [depth, kWidth], plus out * fade [kWidth] if there is one.
    template <int Rows>
    static AWQ_NOINLINE void multiply(Matrix left, int64_t rows, int64_t depth, const float* right, const float* fade,
                                      float* out) {
        int64_t done = 0;
        for (; done + Rows <= rows; done += Rows, out += Rows * kWidth) {
            Floats totals[Rows][kVectors] = {};
            for (int64_t i = 0; i < depth; ++i) {
                const float* column = left.data + done * left.row_stride + i * left.column_stride;
                AWQ_UNROLL
                for (int row = 0; row < Rows; ++row) {
                    const Floats factor = Isa::splat(column[row * left.row_stride]);
                    AWQ_UNROLL
                    for (int v = 0; v < kVectors; ++v) {
                        const Floats lanes = Isa::load(right + i * kWidth + v * Isa::kLanes);
                        totals[row][v] = Isa::fma(factor, lanes, totals[row][v]);
                    }
                }
            }
            AWQ_UNROLL
            for (int row = 0; row < Rows; ++row) {
                AWQ_UNROLL
                for (int v = 0; v < kVectors; ++v) {
                    float* sum = out + row * kWidth + v * Isa::kLanes;
                    const Floats total = totals[row][v];
                    Isa::store(sum, fade ? Isa::fma(Isa::load(sum), Isa::load(fade + v * Isa::kLanes), total) : total);
                }
            }
        }
        if constexpr (Rows > 1) {
            if (done == rows) return;
            left.data += done * left.row_stride;
            multiply<Rows * 2 / 3>(left, rows - done, depth, right, fade, out);
        }
    }

    const Attention& a_;
    const Span* spans_;
};

}  // namespace
}  // namespace awq
