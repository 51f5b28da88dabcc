// Cuts a matmul into tasks that share nothing: each is a block of tokens by a strip of outputs.
#pragma once

#include "common/compiler.h"
#include "kernels.h"

namespace awq {
namespace {

constexpr int64_t kMinThreadedBytes = 48 << 10;  // less weight is done before a second thread has started
constexpr int64_t kTileBytes = 16 << 10;         // of unpacked weights: half of a 32 KB L1
constexpr int64_t kMaxBlockTokens = 192;
constexpr int64_t kMaxStripOutputs = 512;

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
        blocks = ceil_div(tokens, block_tokens);
        // Wide strips read the activations less often, but each thread should get as many tasks as the next.
        strips = ceil_div(tiles * width, kMaxStripOutputs);
        strips = lesser(tiles, round_up(blocks * strips, threads) / blocks);
        strip_outputs = ceil_div(tiles, strips) * width;
    }

    int64_t tasks() const { return blocks * strips; }

    Task task(int64_t number) const {
        const int64_t first_token = number / strips * block_tokens, strip = number % strips;
        const int64_t first_tile = tiles * strip / strips, end_tile = tiles * (strip + 1) / strips;
        return {first_token, lesser(block_tokens, tokens - first_token), first_tile, end_tile - first_tile};
    }

    int64_t tokens;
    int64_t tiles;  // across the outputs
    int64_t block_tokens;
    int64_t blocks;
    int64_t strips;
    int64_t strip_outputs;  // at most
};

}  // namespace
}  // namespace awq
