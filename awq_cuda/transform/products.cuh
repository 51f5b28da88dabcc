// The two products of a transform, for a warp tile of 16 rows: left * X, and that times right'.
#pragma once

#include "common/wgmma.cuh"
#include "transform/swizzle.cuh"

namespace awq::transform {

template <int kColumns>
using Sums = float[kColumns / 8][4];

template <int kColumns>
using Fragments = uint32_t[kColumns / kTile][4];

template <int kColumns>
struct Factors {
  LeftMatrix left;
  SwizzledMatrix<kColumns> right;
  const void* unheld_left;  // in global memory, if shared memory has no room for it
};

// Two blocks of sums, once rounded, are an A fragment of the next product.
template <typename T, int kColumns>
__device__ __forceinline__ void round_to_fragments(Fragments<kColumns>& fragments, const Sums<kColumns>& sums) {
#pragma unroll
  for (int tile = 0; tile < kColumns / kTile; ++tile) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const float (&block)[4] = sums[2 * tile + r / 2];
      fragments[tile][r] = round_pair<T>(block[r % 2 * 2], block[r % 2 * 2 + 1]);
    }
  }
}

// On mma.sync. Each warp reads all of the token and of the right factor.
template <typename T, int kColumns>
struct WarpProducts {
  static constexpr int kTiles = kColumns / kTile;

  const Factors<kColumns> factors;
  const unsigned warp_tile, lane;

  __device__ __forceinline__ void mix_rows(Fragments<kColumns>& mixed, SwizzledMatrix<kColumns> token) const {
    Sums<kColumns> sums = {};
#pragma unroll 1
    for (unsigned row = 0; row < token.rows; row += kTile) {
      uint32_t a[4], b[4];
      load_left(a, row);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        load_transposed_matrices(b, token.from(row).at(lane % kTile, 2 * tile + lane / kTile));
        mma<T>(sums[2 * tile], a, b[0], b[1]);
        mma<T>(sums[2 * tile + 1], a, b[2], b[3]);
      }
    }
    round_to_fragments<T, kColumns>(mixed, sums);
  }

  __device__ __forceinline__ void mix_columns(Sums<kColumns>& sums, const Fragments<kColumns>& mixed) const {
#pragma unroll
    for (int step = 0; step < kTiles; ++step) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        uint32_t b[4];
        load_matrices(b, factors.right.from(tile * kTile).at(lane / kTile * 8 + lane % 8, 2 * step + lane / 8 % 2));
        mma<T>(sums[2 * tile], mixed[step], b[0], b[1]);
        mma<T>(sums[2 * tile + 1], mixed[step], b[2], b[3]);
      }
    }
  }

  __device__ __forceinline__ void load_left(uint32_t (&a)[4], unsigned column) const {
    if (!factors.unheld_left) {
      return load_matrices(
          a, factors.left.from(warp_tile * kTile).at(lane % kTile, column / kVectorValues + lane / kTile));
    }
    const int row_words = factors.left.rows / 2;
    const uint32_t* from =
        static_cast<const uint32_t*>(factors.unheld_left) + (warp_tile * kTile + lane / 4) * row_words;
#pragma unroll
    for (int r = 0; r < 4; ++r) a[r] = from[r % 2 * 8 * row_words + column / 2 + r / 2 * 4 + lane % 4];
  }
};

// On wgmma, whose four warps share those reads. A warp past the last row multiplies whatever follows the left factor.
template <typename T, int kColumns>
struct WarpgroupProducts {
  static constexpr int kTileBytes = kTile * kValueBytes, kBlockTiles = kLineValues / kTile;

  const Factors<kColumns> factors;
  const unsigned warp_tile, lane;

  __device__ __forceinline__ void mix_rows(Fragments<kColumns>& mixed, SwizzledMatrix<kColumns> token) const {
    const int first_row = warp_tile / kWarpgroupWarps * kWarpgroupWarps * kTile;
    const uint64_t left = swizzled_operand(factors.left.from(first_row).start);
    const uint64_t rows = swizzled_operand(token.start, token.block_bytes());
    Sums<kColumns> sums;
    wgmma_fence();
    wgmma<T, kTransposedB | kOverwrite>(sums, left, rows);
    wgmma_commit();
#pragma unroll 1
    for (int step = 1; step * kTile < token.rows; ++step) {
      wgmma_fence();
      wgmma<T, kTransposedB>(sums, at_step(left, step, factors.left.block_bytes()),
                             advance_operand(rows, step * kTile * kLineBytes));
      wgmma_commit();
    }
    wgmma_wait<0>();
    pin(sums);
    round_to_fragments<T, kColumns>(mixed, sums);
  }

  __device__ __forceinline__ void mix_columns(Sums<kColumns>& sums, Fragments<kColumns>& mixed) const {
    const uint64_t right = swizzled_operand(factors.right.start);
    pin(mixed);
    wgmma_fence();
    wgmma<T, kOverwrite>(sums, mixed[0], right);
#pragma unroll
    for (int step = 1; step < kColumns / kTile; ++step) {
      wgmma<T>(sums, mixed[step], at_step(right, step, factors.right.block_bytes()));
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
  }

  static __device__ __forceinline__ uint64_t at_step(uint64_t factor, unsigned step, int block_bytes) {
    return advance_operand(factor, step / kBlockTiles * block_bytes + step % kBlockTiles * kTileBytes);
  }
};

}  // namespace awq::transform
