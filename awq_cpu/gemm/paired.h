// The kernel for several tokens that may be rounded (fixed_point.h), on processors that multiply pairs of int16 faster
// than fp32.
//
// It is blocked as tiled.h is. A tile of weights becomes pairs of `code - zero` in L1, each block's products are summed
// exactly in int32, and only that sum is scaled and added in fp32.
#pragma once

#include "common/threads.h"
#include "gemm/fixed_point.h"
#include "gemm/output.h"
#include "gemm/tiling.h"

namespace awq {
namespace {

template <class Isa>
class Paired {
public:
    static Status run(const Matmul& m, int threads) {
        if (m.tokens * m.outputs * m.inputs < kMinThreadedProducts) threads = 1;
        const Scratch<Row> x(ceil_div(m.inputs, kDepth) * m.tokens);
        if (!x) return Status::kOutOfMemory;
        const Paired plan(m, x.data(), threads);
        const Status status = for_each_row(m.tokens, m.inputs, threads, kDepth,
                                           [&](int64_t token, float* values) { plan.round_token(token, values); });
        if (status != Status::kOk) return status;
        return parallel_for(plan.tiling_.tasks(), threads, plan.tiling_.block_tokens * plan.tiling_.block_outputs,
                            [&](int64_t task, float* sums) { plan.run_task(task, sums); });
    }

private:
    using Floats = typename Isa::Floats;
    using Words = typename Isa::Words;
    static constexpr int kWidth = Isa::kTilePanels * kPanel;              // outputs in a tile
    static constexpr int kDepth = kTileBytes / sizeof(int16_t) / kWidth;  // inputs in a tile, and so in a slice
    static constexpr int kVectors = kWidth / Isa::kLanes;
    static constexpr int kRows = Isa::kTileTokens;
    static constexpr int32_t kEvenBytes = 0x00FF00FF;

    // One token's part of a slice. Steps and scales are by block, of which a slice has at most one for each chunk.
    struct Row {
        int16_t codes[kDepth];
        float steps[kDepth / kChunk];
    };

    struct alignas(kCacheLine) Tile {
        int32_t pairs[kDepth / 2][kWidth];
        float scales[kDepth / kChunk][kWidth];
    };

    Paired(const Matmul& m, Row* x, int threads) : m_(m), x_(x), layout_(m), tiling_(m, kRows, kWidth, threads) {
        // No block may straddle two groups or two slices.
        while (layout_.groups > 1 && layout_.group_chunks % block_chunks_ != 0) block_chunks_ /= 2;
    }

    int64_t depth_at(int64_t input) const { return lesser(kDepth, layout_.padded_inputs - input); }

    Row* rows_at(int64_t input) const { return x_ + input / kDepth * m_.tokens; }

    void round_token(int64_t token, float* values) const {
        const int64_t size = block_chunks_ * kChunk;
        for (int64_t input = 0; input < m_.inputs; input += kDepth) {
            const int64_t depth = depth_at(input);
            read_floats(m_.dtype, m_.x, token * m_.inputs + input, lesser(depth, m_.inputs - input), depth, values);
            Row& row = rows_at(input)[token];
            for (int64_t start = 0, block = 0; start < depth; start += size, ++block) {
                row.steps[block] = to_fixed_pairs(values + start, lesser(size, depth - start), row.codes + start);
            }
        }
    }

    // `sums` is [tiles, tokens, kWidth].
    void run_task(int64_t number, float* sums) const {
        const Tiling::Task task = tiling_.task(number);
        std::memset(sums, 0, task.tiles * task.tokens * kWidth * sizeof(float));
        Tile weights;
        for (int64_t input = 0; input < m_.inputs; input += kDepth) {
            const Row* const x = rows_at(input) + task.first_token;
            const int64_t chunks = depth_at(input) / kChunk;
            for (int64_t tile = 0; tile < task.tiles; ++tile) {
                with_bits(m_.bits, [&](auto bits) {
                    this->template unpack_tile<decltype(bits)::value>(task.first_tile + tile, input, chunks, weights);
                });
                float* const tile_sums = sums + tile * task.tokens * kWidth;
                in_passes<kRows>(task.tokens, [&](auto rows, int64_t token) {
                    this->template multiply<decltype(rows)::value>(x + token, weights, chunks,
                                                                   tile_sums + token * kWidth);
                });
            }
        }
        write_tiles<kWidth>(m_, task, sums);
    }

    template <int Bits>
    AWQ_NOINLINE void unpack_tile(int64_t tile, int64_t input, int64_t chunks, Tile& weights) const {
        const auto unpack = [&](int64_t chunk, int output, const int32_t* scales, const int32_t* codes) {
            Isa::store(&weights.scales[chunk / block_chunks_][output], load_scales<Isa>(scales));
            const Words zeros = Isa::twice(Isa::mask(Isa::load(scales), kZeroPointMask));
            unpack_quads<Bits>(codes, zeros, &weights.pairs[chunk * kChunk / 2][output]);
        };
        for_each_chunk<Isa>(m_, layout_, tile, input, chunks, unpack);
    }

    template <int Bits, int Quad = 0>
    static AWQ_INLINE void unpack_quads(const int32_t* codes, Words zeros, int32_t* pairs) {
        const Words bytes = load_quad<Isa, Bits, Quad>(codes);
        AWQ_UNROLL
        for (int pair = 0; pair < 2; ++pair) {
            const Words both = Isa::mask(Isa::shift_right(bytes, pair * kLaneBits), kEvenBytes);
            Isa::store(pairs + (2 * Quad + pair) * kWidth, Isa::subtract_pairs(both, zeros));
        }
        if constexpr (Quad + 1 < kChunkQuads) unpack_quads<Bits, Quad + 1>(codes, zeros, pairs);
    }

    // sums [Rows, kWidth] += x [Rows] * weights
    template <int Rows>
    AWQ_INLINE void multiply(const Row* x, const Tile& weights, int64_t chunks, float* sums) const {
        prefetch_run(sums, 0, Rows * kWidth * sizeof(float));
        for (int64_t chunk = 0, block = 0; chunk < chunks; chunk += block_chunks_, ++block) {
            const int64_t end = lesser(chunk + block_chunks_, chunks);
            add_block<Rows>(x, weights, block, chunk * kChunk / 2, end * kChunk / 2, sums);
        }
    }

    // A block's sum is at most 128 * 255 * 2^15, which fits int32. Inlined, `sums` would compete for the registers.
    template <int Rows>
    static AWQ_NOINLINE void add_block(const Row* x, const Tile& weights, int64_t block, int64_t pair, int64_t end,
                                       float* sums) {
        constexpr int kStep = 2;  // pairs in one turn of the loop
        constexpr int kStepBytes = Rows * kStep * sizeof(int32_t);
        Words totals[Rows][kVectors] = {};
        const char* codes = reinterpret_cast<const char*>(x->codes + 2 * pair);
        const char* next_rows = reinterpret_cast<const char*>(x + Rows) + pair * Rows * sizeof(int32_t);
        const int32_t* pairs = weights.pairs[pair];
        for (const int32_t* last = pairs + (end - pair) * kWidth; pairs != last; next_rows += kStepBytes) {
            prefetch_run(next_rows, 0, kStepBytes);
            AWQ_UNROLL
            for (int i = 0; i < kStep; ++i, codes += sizeof(int32_t), pairs += kWidth) {
                AWQ_UNROLL
                for (int row = 0; row < Rows; ++row) {
                    const Words inputs = Isa::splat_pair(codes + row * sizeof(Row));
                    AWQ_UNROLL
                    for (int v = 0; v < kVectors; ++v) {
                        totals[row][v] = Isa::dot_pairs(totals[row][v], Isa::load(pairs + v * Isa::kLanes), inputs);
                        AWQ_PIN(totals[row][v]);
                    }
                }
            }
        }
        AWQ_UNROLL
        for (int row = 0; row < Rows; ++row) {
            const Floats step = Isa::splat(x[row].steps[block]);
            AWQ_UNROLL
            for (int v = 0; v < kVectors; ++v) {
                float* const sum = sums + row * kWidth + v * Isa::kLanes;
                const Floats scale = Isa::load(&weights.scales[block][v * Isa::kLanes]);
                Isa::store(sum, Isa::fma(Isa::mul(Isa::to_floats(totals[row][v]), scale), step, Isa::load(sum)));
            }
        }
    }

    const Matmul& m_;
    Row* x_;  // [slices, tokens]
    Layout layout_;
    Tiling tiling_;
    int64_t block_chunks_ = kBlockChunks;
};

}  // namespace
}  // namespace awq
