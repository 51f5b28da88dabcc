// How the eight warps of a matmul on mma.sync divide a CTA tile.
//
// A round is one stage of the pipeline. It holds eight pieces of weights, where a piece is one K tile of one panel.
// Each warp copies a piece and multiplies it by all of the CTA tile's tokens, so no weight is dequantized twice. The
// plan arranges the pieces, and only the tokens are known when compiling:
//
//    8 panels by 1 K tile     4 by 2        2 by 4             Tall CTA tiles read the activations less often.
//         +---+             +---+---+   +---+---+---+---+      Short ones spread a small weight over more SMs,
//         | 0 |             | 0 | 4 |   | 0 | 2 | 4 | 6 |      and the warps of a panel then add up their sums.
//         | 1 |             | 1 | 5 |   | 1 | 3 | 5 | 7 |
//         | : |             | : | : |   +---+---+---+---+      1 by 8 is the last.
#pragma once

#include "gemm/w4a16.h"

namespace awq::gemm {

constexpr int kMmaWarps = 8, kMmaThreads = kMmaWarps * kWarpSize;
constexpr int kMaxMmaStages = 4;
constexpr int kMmaTokens[] = {8, 16, 32, 48, 64, 128};

// Turing's copies block, so a second stage is no must there, and the widest weights leave no room for one.
AWQ_HOST_DEVICE constexpr int least_mma_stages(int architecture) { return architecture < 80 ? 1 : 2; }

struct MmaShape {
  int tokens;

  AWQ_HOST_DEVICE constexpr int blocks() const { return tokens / kBlockTokens; }
  AWQ_HOST_DEVICE constexpr int blocks_per_sm() const { return tokens <= 16 ? 2 : 1; }  // as registers allow
  // Of a round. Its activations then take 32 KB at most.
  AWQ_HOST_DEVICE constexpr int most_k_tiles() const { return tokens == kBlockTokens ? kMmaWarps : 128 / tokens; }
  // Shared memory for adding up the warps' sums.
  AWQ_HOST_DEVICE constexpr int sum_bytes() const {
    return most_k_tiles() > 1 ? kMmaWarps * kSubpanelsPerPanel * blocks() * kSumBlockBytes : 0;
  }

  // A stage is an x tile for each half of its K tiles, then each warp's piece.
  AWQ_HOST_DEVICE constexpr int x_tile_bytes() const { return tokens * kSwizzleBytes; }
  AWQ_HOST_DEVICE constexpr int stage_bytes(int stage_k_tiles, Packing packing) const {
    return stage_k_tiles * kTileHalves * x_tile_bytes() + kMmaWarps * packing.panel_bytes();
  }
};

}  // namespace awq::gemm
