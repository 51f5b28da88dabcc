// The persistent tile scheduler of the matmuls on wgmma.
#pragma once

#include "common/launch.cuh"
#include "gemm/handover.cuh"
#include "gemm/mainloop_sm90.cuh"
#include "gemm/raster.cuh"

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

// This block's segments of CTA tiles. A round is one K tile. The grid is (splits, clusters), and the blocks of a
// cluster split each segment once more.
template <typename S>
struct TileScheduler {
  struct CtaTile {
    int first_panel, first_token, first_k_tile, end_k_tile;
    Segment segment;
  };

  static __device__ __forceinline__ int cluster() { return blockIdx.y; }

  template <typename Visit>
  __device__ __forceinline__ void for_each_cta_tile(Visit visit) const {
    work.for_each_segment(cluster(), gridDim.y, [&](const Segment& segment) {
      const auto [row_tile, token_tile] = raster.place<S::kTokens>(segment.tile);
      const SplitK split(segment.first_round, segment.end_round);
      visit(CtaTile{row_tile * S::kPanels, token_tile * S::kTokens, split.first_k_tile, split.end_k_tile, segment});
    });
  }

  // Returns whether a consumer warp's sums are now its CTA tile's totals.
  template <typename Sum>
  static __device__ __forceinline__ bool complete(Sum (&sums)[S::kBlocks][4], const CtaTile& cta_tile, void* scratch,
                                                  int warp) {
    return Handover<Sum, 1, S::kBlocks>(scratch, cluster(), warp, S::kConsumerWarps)
        .complete(reinterpret_cast<Sum(&)[1][S::kBlocks][4]>(sums), cta_tile.segment);
  }

  StreamK work;
  Raster raster;
};

template <typename S, typename P>
__device__ __forceinline__ void produce_weights(const Problem& problem, const TileScheduler<S>& scheduler,
                                                Pipeline pipeline) {
  const uint64_t policy = cache_policy(scheduler.raster.token_tiles == 1);
  scheduler.for_each_cta_tile([&](auto cta_tile) {
    stream_weights<P, S::kPanels>(pipeline, problem, cta_tile.first_panel, cta_tile.first_k_tile, cta_tile.end_k_tile,
                                  policy);
  });
}

}  // namespace awq::gemm
