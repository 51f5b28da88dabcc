// The kernel for many tokens, where the aim is to keep the FMA units busy.
//
// It is a blocked fp32 matmul that dequantizes where a dense one would copy. A task is a block of tokens by a block of
// outputs. For each slice of the inputs, the tokens' activations wait in L2, one tile of weights after another is
// dequantized into L1, and a few tokens at a time are multiplied with it in registers. Tasks share nothing.
#pragma once

#include "common/threads.h"
#include "gemm/output.h"
#include "gemm/tiling.h"

namespace awq {
namespace {

constexpr int64_t kTileFloats = kTileBytes / sizeof(float);

template <class Isa>
class Tiled {
public:
    static Status run(const Matmul& m, int threads) {
        if (m.tokens * m.outputs * m.inputs < kMinThreadedProducts) threads = 1;
        const Tiled plan(m, threads);
        return parallel_for(plan.tiling_.tasks(), threads, plan.scratch_floats(),
                            [&](int64_t task, float* scratch) { plan.run_task(task, scratch); });
    }

private:
    using Floats = typename Isa::Floats;
    using Words = typename Isa::Words;
    static constexpr int kWidth = Isa::kTilePanels * kPanel;  // outputs in a tile
    static constexpr int kDepth = kTileFloats / kWidth;       // inputs in a tile, and so in a slice
    static constexpr int kVectors = kWidth / Isa::kLanes;
    static constexpr int kRows = Isa::kTileTokens;

    Tiled(const Matmul& m, int threads) : m_(m), layout_(m), tiling_(m, kRows, kWidth, threads) {}

    int64_t scratch_floats() const { return kTileFloats + tiling_.block_tokens * (kDepth + tiling_.block_outputs); }

    void run_task(int64_t number, float* scratch) const {
        const Tiling::Task task = tiling_.task(number);
        const int64_t tokens = task.tokens, tiles = task.tiles;
        float* const weights = scratch;           // [kDepth, kWidth]
        float* const x = weights + kTileFloats;   // [tokens, kDepth]
        float* const sums = x + tokens * kDepth;  // [tiles, tokens, kWidth]
        std::memset(sums, 0, tiles * tokens * kWidth * sizeof(float));

        for (int64_t input = 0; input < m_.inputs; input += kDepth) {
            const int64_t depth = lesser(kDepth, layout_.padded_inputs - input);
            for (int64_t token = 0; token < tokens; ++token) {
                const int64_t offset = (task.first_token + token) * m_.inputs + input;
                read_floats(m_.dtype, m_.x, offset, lesser(depth, m_.inputs - input), depth, x + token * kDepth);
            }
            for (int64_t tile = 0; tile < tiles; ++tile) {
                with_bits(m_.bits, [&](auto bits) {
                    this->template dequantize_tile<decltype(bits)::value>(task.first_tile + tile, input, depth,
                                                                          weights);
                });
                float* const tile_sums = sums + tile * tokens * kWidth;
                in_passes<kRows>(tokens, [&](auto rows, int64_t token) {
                    multiply<decltype(rows)::value>(x + token * kDepth, weights, depth, tile_sums + token * kWidth);
                });
            }
        }
        write_tiles<kWidth>(m_, task, sums);
    }

    // Exact: a code times a scale of at most 16 bits fits fp32.
    template <int Bits>
    AWQ_NOINLINE void dequantize_tile(int64_t tile, int64_t input, int64_t depth, float* weights) const {
        const auto dequantize = [&](int64_t chunk, int output, const int32_t* scales, const int32_t* codes) {
            const Floats scale = load_scales<Isa>(scales);
            const Floats offset = Isa::fnma(load_zero_points<Isa>(scales), scale, Floats{});
            dequantize_quads<Bits>(codes, scale, offset, weights + chunk * kChunk * kWidth + output);
        };
        for_each_chunk<Isa>(m_, layout_, tile, input, depth / kChunk, dequantize);
    }

    template <int Bits, int Quad = 0>
    static AWQ_INLINE void dequantize_quads(const int32_t* codes, Floats scale, Floats offset, float* weights) {
        const Words bytes = load_quad<Isa, Bits, Quad>(codes);
        AWQ_UNROLL
        for (int i = 0; i < kQuad; ++i) {
            const Floats code = Isa::to_floats(Isa::mask(Isa::shift_right(bytes, i * kLaneBits), 0xFF));
            Isa::store(weights + (Quad * kQuad + i) * kWidth, Isa::fma(code, scale, offset));
        }
        if constexpr (Quad + 1 < kChunkQuads) dequantize_quads<Bits, Quad + 1>(codes, scale, offset, weights);
    }

    // sums [Rows, kWidth] += x [Rows, depth] * weights [depth, kWidth]
    template <int Rows>
    static AWQ_NOINLINE void multiply(const float* x, const float* weights, int64_t depth, float* sums) {
        constexpr int kStep = 4;  // inputs in one turn of the loop
        constexpr int kStepBytes = Rows * kStep * sizeof(float);
        Floats totals[Rows][kVectors] = {};
        AWQ_UNROLL
        for (int i = 0; i < Rows * kWidth; i += kPanel) prefetch(sums + i, 0);
        const float* next_rows = x + Rows * kDepth;
        for (const float* end = x + depth; x != end; next_rows += Rows * kStep) {
            AWQ_UNROLL
            for (int bytes = 0; bytes < kStepBytes; bytes += kCacheLine) prefetch(next_rows, bytes);
            AWQ_UNROLL
            for (int i = 0; i < kStep; ++i, ++x, weights += kWidth) {
                AWQ_UNROLL
                for (int row = 0; row < Rows; ++row) {
                    const Floats activation = Isa::splat(x[row * kDepth]);
                    AWQ_UNROLL
                    for (int v = 0; v < kVectors; ++v) {
                        totals[row][v] = Isa::fma(activation, Isa::load(weights + v * Isa::kLanes), totals[row][v]);
                    }
                }
            }
        }
        AWQ_UNROLL
        for (int row = 0; row < Rows; ++row) {
            AWQ_UNROLL
            for (int v = 0; v < kVectors; ++v) {
                float* sum = sums + row * kWidth + v * Isa::kLanes;
                Isa::store(sum, Isa::add(Isa::load(sum), totals[row][v]));
            }
        }
    }

    const Matmul& m_;
    Layout layout_;
    Tiling tiling_;
};

}  // namespace
}  // namespace awq
