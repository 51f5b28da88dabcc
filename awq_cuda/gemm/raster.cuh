// The order of a matmul's CTA tiles. A CTA tile is the part of y that one block computes at a time.
#pragma once

#include "gemm/w4a16.h"

namespace awq::gemm {

// It goes through all rows for one run of tokens at a time, so that those tokens stay in L2.
struct Raster {
  struct Place {
    int row_tile, token_tile;
  };

  static Raster of(const Problem& problem, int cta_rows, int cta_tokens) {
    return {ceil_div(problem.outputs, cta_rows), ceil_div(problem.tokens, cta_tokens)};
  }

  template <int kCtaTokens>
  __device__ __forceinline__ Place place(int tile) const {
    constexpr int kRunTokens = 1024, kRunTiles = kRunTokens / kCtaTokens;
    if (token_tiles == 1) return {tile, 0};  // a short launch would feel the divisions
    const int run_start = tile / (kRunTiles * row_tiles) * kRunTiles;
    const int run_length = min(kRunTiles, token_tiles - run_start), in_run = tile - run_start * row_tiles;
    return {in_run / run_length, run_start + in_run % run_length};
  }

  int row_tiles, token_tiles;
};

}  // namespace awq::gemm
