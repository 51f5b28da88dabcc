// The epilogue of the persistent matmuls on Hopper, which stores y through shared memory and TMA.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/mainloop_sm90.cuh"

namespace awq::gemm {

constexpr int kConsumerBarrier = 1, kFirstWarpgroupBarrier = 2;  // named barriers; __syncthreads has 0

// Every SM ends a CTA tile at about the same time, and L2 takes a while over that burst. So a warpgroup leaves its
// results in the pipeline's spare bytes, swizzled as an x tile is, and TMA waits for L2 in place of the warps.
template <typename S>
class TmaEpilogue {
 public:
  __device__ __forceinline__ TmaEpilogue(const Pipeline& pipeline, int warp, int lane)
      : spare_(pipeline.spare()), warp_(warp), lane_(lane) {}

  // Comes before each `send`. The warpgroup meets here.
  __device__ __forceinline__ void wait_until_free() const {
    wait_until_sent();
    sync_warps(kFirstWarpgroupBarrier + warpgroup(), kWarpgroupWarps);
  }

  template <typename T>
  __device__ __forceinline__ void send(const float (&sums)[S::kBlocks][4], const Epilogue<T>& epilogue,
                                       const TensorMap& y, int first_token, int first_row) const {
    const int byte = (warp_ % kWarpgroupWarps * kSubpanelRows + lane_ / 4 * 2) * kValueBytes;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const SharedAddress to = y_tile() + swizzled_offset(lane_ % 4 * 2 + i, byte / kVectorBytes) + byte % kVectorBytes;
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        store_shared(to + block * kBlockTokens * kSwizzleBytes, epilogue.rounded(sums[block], i));
      }
    }
    fence_proxy_async();
    sync_warps(kFirstWarpgroupBarrier + warpgroup(), kWarpgroupWarps);
    if (leads_warpgroup()) tma_store(y, first_token, first_row, y_tile());
  }

  __device__ __forceinline__ void wait_until_sent() const {
    if (leads_warpgroup()) tma_store_wait();
  }

 private:
  __device__ __forceinline__ int warpgroup() const { return warp_ / kWarpgroupWarps; }
  __device__ __forceinline__ bool leads_warpgroup() const { return warp_ % kWarpgroupWarps == 0 && lane_ == 0; }
  __device__ __forceinline__ SharedAddress y_tile() const { return spare_ + warpgroup() * S::kXTileBytes; }

  const SharedAddress spare_;
  const int warp_, lane_;
};

}  // namespace awq::gemm
