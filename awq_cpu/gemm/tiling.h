// Cuts a matmul into tasks that share nothing: each is a block of tokens by a block of outputs.
#pragma once

#include "common/compiler.h"
#include "kernels.h"

namespace awq {
namespace {

constexpr int64_t kMinThreadedBytes = 48 << 10;  // less weight is done before a second thread has started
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

}  // namespace
}  // namespace awq
