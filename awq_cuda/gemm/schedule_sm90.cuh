// The persistent tile scheduler of the matmuls on wgmma. A CTA tile is the part of y that one block computes at a time.
#pragma once

#include "common/launch.cuh"
#include "gemm/mainloop_sm90.cuh"

namespace awq::gemm {

template <int kRows_, int kTokens_>
struct CtaTileShape {
  static constexpr int kRows = kRows_, kTokens = kTokens_;
  static constexpr int kPanels = kRows / kPanelRows, kConsumerWarps = kRows / kSubpanelRows;
  static constexpr int kBlocks = kTokens / kBlockTokens;
  static constexpr int kXTileBytes = kTokens * kSwizzleBytes, kOutputBytes = kRows * kTokens * kValueBytes;
  static constexpr int kThreads = (kConsumerWarps + kProducerWarps) * kWarpSize;
  static_assert(kConsumerWarps % kWarpgroupWarps == 0);
};

// Calls `visit(row_tile, token_tile)` for this block's CTA tiles, which the grid's y deals out. The raster goes through
// all rows for one run of tokens at a time, so that those tokens stay in L2.
template <int kCtaTokens, typename Visit>
__device__ __forceinline__ void rasterize(int row_tiles, int token_tiles, Visit visit) {
  constexpr int kRunTokens = 1024, kRunTiles = kRunTokens / kCtaTokens;
  for (int index = blockIdx.y; index < row_tiles * token_tiles; index += gridDim.y) {
    const int run_start = index / (kRunTiles * row_tiles) * kRunTiles;
    const int run_length = min(kRunTiles, token_tiles - run_start), in_run = index - run_start * row_tiles;
    visit(in_run / run_length, run_start + in_run % run_length);
  }
}

// This block's CTA tiles, and its share of their K.
template <typename S>
struct TileScheduler : SplitK {
  struct CtaTile {
    int first_panel, first_token;
  };

  __device__ __forceinline__ explicit TileScheduler(const Problem& problem)
      : SplitK(problem), row_tiles(ceil_div(problem.outputs, S::kRows)),
        token_tiles(ceil_div(problem.tokens, S::kTokens)) {}

  template <typename Visit>
  __device__ __forceinline__ void for_each_cta_tile(Visit visit) const {
    rasterize<S::kTokens>(row_tiles, token_tiles, [&](int row_tile, int token_tile) {
      visit(CtaTile{row_tile * S::kPanels, token_tile * S::kTokens});
    });
  }

  int row_tiles, token_tiles;
};

template <typename S, typename P>
__device__ __forceinline__ void produce_weights(const Problem& problem, const TileScheduler<S>& scheduler,
                                                Pipeline pipeline) {
  const uint64_t policy = cache_policy(scheduler.token_tiles == 1);
  scheduler.for_each_cta_tile([&](auto cta_tile) {
    stream_weights<P, S::kPanels>(pipeline, problem, cta_tile.first_panel, scheduler.first_k_tile, scheduler.end_k_tile,
                                  policy);
  });
}

}  // namespace awq::gemm
