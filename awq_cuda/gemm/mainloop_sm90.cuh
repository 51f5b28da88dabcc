// The mainloop of a W4A16 matmul on wgmma: the producer's and the consumers' loops over one CTA tile's K.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/dispatch.cuh"
#include "gemm/operands.cuh"
#include "gemm/pipeline_sm90.cuh"

namespace awq::gemm {

// Loads a CTA tile's weights, one K tile a stage. Panels past the last are left as they are: they reach only sums that
// are dropped.
template <typename P, int kPanels>
__device__ __forceinline__ void stream_weights(Pipeline& pipeline, const Problem& problem, int first_panel,
                                               int first_k_tile, int end_k_tile, uint64_t policy) {
  const int bytes = P::of(problem).panel_bytes();
  const int panels = min(kPanels, problem.panels() - first_panel);
  const int64_t panel_stride = int64_t(problem.k_tiles()) * bytes;
  const char* const first = static_cast<const char*>(problem.weight) + first_panel * panel_stride;
#pragma unroll 1
  for (int k_tile = first_k_tile; k_tile < end_k_tile; ++k_tile, pipeline.advance()) {
    const auto from = [&](int panel) { return first + k_tile * bytes + panel * panel_stride; };
    fill_weights<kPanels>(pipeline, from, bytes, panels, 1, 1, policy);
  }
}

// Issues the wgmmas of one half of a K tile as one group, with the dequantized weights `a` in registers.
template <typename T, int kBlocks>
__device__ __forceinline__ void start_half(float (&sums)[kBlocks][4], uint32_t (&a)[kHalfSteps][4],
                                           SharedAddress x_tiles, int half) {
  constexpr int kXTileBytes = kBlocks * kBlockTokens * kSwizzleBytes;
  const uint64_t operand = swizzled_operand(x_tiles);
  pin(a);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kHalfSteps; ++step) {
    wgmma<T>(sums, a[step], advance_operand(operand, half * kXTileBytes + step * kStepInputs * kValueBytes));
  }
  wgmma_commit();
}

// A subpanel's K tile in a stage. If the packing is known, all of it is loaded at once, ahead of its use.
template <typename T, typename P>
class SubpanelTile {
 public:
  __device__ __forceinline__ SubpanelTile(Packing, SharedAddress subpanel, int lane)
      : codes_{load_codes<P::kBits>(subpanel, 0, lane), load_codes<P::kBits>(subpanel, 1, lane)} {
#pragma unroll
    for (int group = 0; group < kTileInputs / P::kGroup; ++group) dequantizers_[group] = {subpanel, group, lane};
  }

  __device__ __forceinline__ void dequantize(uint32_t (&a)[1][kHalfSteps][4], int half) const {
#pragma unroll
    for (int step = 0; step < kHalfSteps; ++step) {
      dequantizers_[(half * kHalfInputs + step * kStepInputs) / P::kGroup].dequantize(a[0][step], codes_[half], step);
    }
  }

 private:
  Codes<P::kBits> codes_[kTileHalves];
  Dequantizer<T, P::kBits> dequantizers_[kTileInputs / P::kGroup];
};

template <typename T, int kBits>
struct SubpanelTile<T, KnownPacking<kBits, kAny>> {
  __device__ __forceinline__ void dequantize(uint32_t (&a)[1][kHalfSteps][4], int half) const {
    dequantize_half<T, kBits>(a, packing, subpanel, half, lane, [](int) {});
  }

  Packing packing;
  SharedAddress subpanel;
  int lane;
};

// Adds the next `k_tiles` stages to one warp's sums. The warp has one subpanel, a quarter of its warpgroup's wgmma.
// `start(a, half)` calls `start_half`. One half is always in flight, so a stage is released only once the next one's
// first half has been started.
template <typename T, typename P, int kBlocks, typename StartHalf>
__device__ __forceinline__ void accumulate(float (&sums)[kBlocks][4], Pipeline& pipeline, Packing packing, int k_tiles,
                                           int warp, int lane, StartHalf start) {
  Pipeline previous = pipeline;
  pin(sums);
  int k_tile = 0;
#pragma unroll 1
  do {
    pipeline.consumer_wait();
    const SubpanelTile<T, P> tile{packing, pipeline.weights() + warp * packing.subpanel_bytes(), lane};
#pragma unroll
    for (int half = 0; half < kTileHalves; ++half) {
      uint32_t a[1][kHalfSteps][4];
      tile.dequantize(a, half);
      start(a[0], half);
      wgmma_wait<1>();
      if (half == 0 && k_tile > 0) previous.consumer_release();
    }
    previous = pipeline;
    pipeline.advance();
  } while (++k_tile < k_tiles);
  wgmma_wait<0>();
  pin(sums);
  previous.consumer_release();
}

}  // namespace awq::gemm
