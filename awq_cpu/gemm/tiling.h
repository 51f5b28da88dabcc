// Cuts a matmul into tasks that share nothing: each is a block of tokens by a block of outputs.
#pragma once

#include "gemm/layout.h"

namespace awq {
namespace {

constexpr int64_t kMinThreadedBytes = 48 << 10;  // less weight is done before a second thread has started
constexpr int64_t kMinThreadedProducts = 1 << 17;  // and so are fewer products
constexpr int64_t kTileBytes = 16 << 10;         // of unpacked weights: half of a 32 KB L1
constexpr int64_t kMaxBlockTokens = 192;
constexpr int64_t kMaxBlockOutputs = 512;

struct Tiling {
    struct Task {
        int64_t first_token;
        int64_t tokens;
        int64_t first_tile;
        int64_t tiles;
    };

    // For a kernel whose tile of sums is `rows` tokens by `width` outputs.
    Tiling(const Matmul& m, int rows, int width, int threads) : tokens(m.tokens), tiles(ceil_div(m.outputs, width)) {
        block_tokens = lesser(tokens, round_up(ceil_div(tokens, ceil_div(tokens, kMaxBlockTokens)), rows));
        token_blocks = ceil_div(tokens, block_tokens);
        // Wide output blocks read the activations less often, but each thread should get as many tasks as the next.
        output_blocks = ceil_div(tiles * width, kMaxBlockOutputs);
        output_blocks = lesser(tiles, round_up(token_blocks * output_blocks, threads) / token_blocks);
        block_outputs = ceil_div(tiles, output_blocks) * width;
    }

    int64_t tasks() const { return token_blocks * output_blocks; }

    Task task(int64_t number) const {
        const int64_t first_token = number / output_blocks * block_tokens, output_block = number % output_blocks;
        const int64_t first_tile = tiles * output_block / output_blocks;
        const int64_t end_tile = tiles * (output_block + 1) / output_blocks;
        return {first_token, lesser(block_tokens, tokens - first_token), first_tile, end_tile - first_tile};
    }

    int64_t tokens;
    int64_t tiles;  // across the outputs
    int64_t block_tokens;
    int64_t token_blocks;
    int64_t output_blocks;
    int64_t block_outputs;  // at most
};

template <int Rows, class Pass>
AWQ_INLINE void pass_of(int64_t rows, int64_t token, const Pass& pass) {
    if (rows == Rows) return pass(Width<Rows>{}, token);
    if constexpr (Rows > 1) pass_of<Rows - 1>(rows, token, pass);
}

// Calls pass(Width<rows>, first token) for runs of up to `Rows` tokens. The last few get even shares, as a pass with
// one or two tokens would wait on each instruction's latency.
template <int Rows, class Pass>
AWQ_INLINE void in_passes(int64_t tokens, const Pass& pass) {
    for (int64_t token = 0, passes = ceil_div(tokens, Rows); passes > 0; --passes) {
        const int64_t rows = passes > 3 ? Rows : ceil_div(tokens - token, passes);
        pass_of<Rows>(rows, token, pass);
        token += rows;
    }
}

// Calls body(chunk, output, scales, codes) for each vector of a tile's outputs in each of so many chunks from `input`
// on, and asks for the next tile's. Chunks and outputs count from the tile's first.
template <class Isa, class Body>
AWQ_INLINE void for_each_chunk(const Matmul& m, const Layout& layout, int64_t tile, int64_t input, int64_t chunks,
                               const Body& body) {
    const int64_t next_tile_bytes = Isa::kTilePanels * layout.panel_words * int64_t{sizeof(int32_t)};
    for (int part = 0; part < Isa::kTilePanels; ++part) {
        // A tile that reaches past the last panel repeats it, for sums that nobody reads.
        const int32_t* panel =
            m.weight + lesser(tile * Isa::kTilePanels + part, layout.panels - 1) * layout.panel_words;
        int64_t group = input / kChunk / layout.group_chunks, place = input / kChunk % layout.group_chunks;
        for (int64_t chunk = 0; chunk < chunks; ++chunk) {
            const int32_t *scales = panel + layout.scales_at(group), *codes = panel + layout.codes_at(group, place);
            prefetch(scales, next_tile_bytes);
            prefetch_run(codes, next_tile_bytes, m.bits * kCacheLine);
            for (int lane = 0; lane < kPanel; lane += Isa::kLanes) {
                body(chunk, part * kPanel + lane, scales + lane, codes + lane);
            }
            if (++place == layout.group_chunks) place = 0, ++group;
        }
    }
}

}  // namespace
}  // namespace awq
