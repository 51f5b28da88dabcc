// The W4A8 and W4A4 matmul. One pass transforms and rounds the tokens, and a second multiplies their codes.
//
// The sums are exact, so how the work is cut up never changes a result. The zero points come off at the end:
// sum((q - zero) x) = sum(q x) - zero sum(x).
#pragma once

#include "gemm/integer_products.h"
#include "gemm/output.h"
#include "gemm/tiling.h"
#include "transform/rounding.h"

namespace awq {
namespace {

struct TokenSummary {
    float scale;
    int32_t sum;  // of its codes
    int64_t run;  // see integer_products.h
};

// A call's tokens, once rounded, and then tokens of zeros up to a whole tile.
struct RoundedTokens {
    int8_t* codes;  // [tokens, stride], with zeros after each token
    TokenSummary* summaries;
    int64_t stride;
};

template <class Isa>
class Integer {
public:
    static Status run(const Matmul& m, const RoundedTokens& x, int threads) {
        if (m.tokens * m.outputs * m.inputs / 2 < kMinThreadedBytes) threads = 1;
        const Integer plan(m, x, threads);
        return parallel_for<int32_t>(plan.tiling_.tasks(), threads, plan.scratch_words(),
                                     [&](int64_t task, int32_t* scratch) { plan.run_task(task, scratch); });
    }

private:
    using Products = IntegerProducts<Isa>;
    static constexpr int kRows = Products::kRows;
    static constexpr int kWidth = Products::kWidth;
    static constexpr int kDepth = kTileBytes / kWidth;  // inputs in a tile, and so in a slice
    static_assert(kDepth % kUsualRun == 0);
    static constexpr int kTileWords = kDepth / kQuad * kWidth;

    Integer(const Matmul& m, const RoundedTokens& x, int threads)
        : m_(m), x_(x), layout_(m), tiling_(m, kRows, kWidth, threads) {}

    int64_t scratch_words() const { return kTileWords + round_up(tiling_.block_tokens, kRows) * tiling_.block_outputs; }

    // How many of a block's tokens go in tiles. One outside costs twice as much, so a tile is worth more than half full.
    static int64_t tiled(int64_t tokens) { return (tokens + (kRows - 1) / 2) / kRows * kRows; }

    // A tile that reaches past the last panel repeats it, for sums that nobody reads.
    const int32_t* panel(int64_t index) const {
        return m_.weight + lesser(index, layout_.panels - 1) * layout_.panel_words;
    }

    void run_task(int64_t number, int32_t* scratch) const {
        const Tiling::Task task = tiling_.task(number);
        int32_t* const quads = scratch;
        int32_t* const sums = quads + kTileWords;  // [tiles, tokens up to a whole tile, kWidth]
        const int64_t tile_sums = round_up(task.tokens, kRows) * kWidth;
        std::memset(sums, 0, task.tiles * tile_sums * sizeof(int32_t));
        // Too few tokens for a tile need no slices, and so read the weight as one stream.
        const int64_t slice = tiled(task.tokens) ? kDepth : layout_.padded_inputs;
        for (int64_t input = 0; input < m_.inputs; input += slice) {
            const int64_t depth = lesser(slice, layout_.padded_inputs - input);
            for (int64_t tile = 0; tile < task.tiles; ++tile) {
                add_slice(task, task.first_tile + tile, input, depth, quads, sums + tile * tile_sums);
            }
        }
        write(task, sums, tile_sums);
    }

    void add_slice(const Tiling::Task& task, int64_t tile, int64_t input, int64_t depth, int32_t* quads,
                   int32_t* sums) const {
        const int64_t stride = x_.stride, tiled_tokens = tiled(task.tokens);
        const int8_t* const x = x_.codes + task.first_token * stride + input;
        const TokenSummary* const summaries = x_.summaries + task.first_token;
        const int64_t next_tile_bytes = Isa::kTilePanels * layout_.panel_words * int64_t{sizeof(int32_t)};
        for (int part = 0; part < Isa::kTilePanels; ++part) {
            const int32_t* const lines = panel(tile * Isa::kTilePanels + part) + layout_.codes_at(0, input / kChunk);
            if (tiled_tokens) Products::unpack(lines, depth, next_tile_bytes, quads + part * kPanel);
            for (int64_t token = tiled_tokens; token < task.tokens; ++token) {
                int32_t* const panel_sums = sums + token * kWidth + part * kPanel;
                Products::add_token(x + token * stride, lines, depth, summaries[token].run, panel_sums);
            }
        }
        for (int64_t token = 0; token < tiled_tokens; token += kRows) {
            int64_t run = depth;
            for (int row = 0; row < kRows; ++row) run = lesser(run, summaries[token + row].run);
            Products::add_tile(x + token * stride, stride, quads, depth, run, sums + token * kWidth);
        }
    }

    void write(const Tiling::Task& task, const int32_t* sums, int64_t tile_sums) const {
        int32_t headers[kMaxBlockOutputs];
        for (int64_t i = 0; i < task.tiles * Isa::kTilePanels; ++i) {
            std::memcpy(headers + i * kPanel, panel(task.first_tile * Isa::kTilePanels + i), kPanel * sizeof(int32_t));
        }
        for (int64_t token = 0; token < task.tokens; ++token) {
            const TokenSummary summary = x_.summaries[task.first_token + token];
            float row[kMaxBlockOutputs];
            for (int64_t tile = 0; tile < task.tiles; ++tile) {
                const int32_t* const totals = sums + tile * tile_sums + token * kWidth;
                AWQ_VECTORIZE
                for (int i = 0; i < kWidth; ++i) {
                    const int32_t header = headers[tile * kWidth + i];
                    const float sum = static_cast<float>(totals[i] - (header & kZeroPointMask) * summary.sum);
                    row[tile * kWidth + i] = sum * summary.scale * bit_cast<float>(header & ~kZeroPointMask);
                }
            }
            write_outputs<kMaxBlockOutputs>(m_, task.first_token + token, task.first_tile * kWidth,
                                            task.tiles * kWidth, row);
        }
    }

    const Matmul& m_;
    const RoundedTokens& x_;
    Layout layout_;
    Tiling tiling_;
};

// Of codes [count], a whole number of usual runs.
template <class Isa>
TokenSummary summarize(const int8_t* codes, int64_t count, int64_t bits, float scale) {
    int32_t sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += codes[i];
    const int64_t run = Isa::kShortDots ? run_for_any(bits) : count;
    return {scale, sum, run < kUsualRun && fits_usual_run(codes, count) ? kUsualRun : run};
}

template <class Isa>
Status integer_matmul(const IntegerMatmul& a, int threads) {
    const int64_t inputs = a.sizes.left * a.sizes.right, padded_inputs = round_up(inputs, kUsualRun);
    const int64_t stride = padded_inputs + kCacheLine;  // an odd number of lines, so that tokens use all cache sets
    const int64_t padded_tokens = round_up(a.tokens, IntegerProducts<Isa>::kRows);
    const Scratch<int8_t> codes(padded_tokens * stride);
    const Scratch<TokenSummary> summaries(padded_tokens);
    if (!codes || !summaries) return Status::kOutOfMemory;
    const RoundedTokens x{codes.data(), summaries.data(), stride};
    std::memset(x.codes + a.tokens * stride, 0, (padded_tokens - a.tokens) * stride);
    for (int64_t token = a.tokens; token < padded_tokens; ++token) x.summaries[token] = {0, 0, padded_inputs};

    const Kronecker<Isa> transform(a.factors, a.sizes);
    const Status status = transform.for_each_token(a.x, a.dtype, a.tokens, threads, [&](int64_t token, float* values) {
        int8_t* const row = x.codes + token * stride;
        const float scale = round_token(values, inputs, a.clip, a.bits, row);
        std::memset(row + inputs, 0, padded_inputs - inputs);
        x.summaries[token] = summarize<Isa>(row, padded_inputs, a.bits, scale);
    });
    if (status != Status::kOk) return status;
    const Matmul m{a.x, a.weight, a.bias, a.y, a.tokens, a.outputs, inputs, kIntegerBits, inputs, a.dtype};
    return Integer<Isa>::run(m, x, threads);
}

}  // namespace
}  // namespace awq
