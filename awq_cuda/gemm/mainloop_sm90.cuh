// The mainloop of a W4A16 matmul on wgmma: the producer's and the consumers' loops over one CTA tile's K.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/operands.cuh"
#include "gemm/pipeline_sm90.cuh"

namespace awq::gemm {

// Loads a CTA tile's weights, one K tile a stage. Panels past the last are left as they are: they reach only sums that
// are dropped.
template <int kGroup, int kPanels>
__device__ __forceinline__ void stream_weights(Pipeline& pipeline, const Problem& problem, int first_panel,
                                               int first_k_tile, int end_k_tile, uint64_t policy) {
  constexpr int kBytes = panel_bytes(kGroup);
  const int panels = min(kPanels, problem.panels() - first_panel);
  const int64_t panel_stride = int64_t(problem.k_tiles()) * kBytes;
  const char* from = static_cast<const char*>(problem.weight) + first_panel * panel_stride;
#pragma unroll 1
  for (int k_tile = first_k_tile; k_tile < end_k_tile; ++k_tile, pipeline.advance()) {
    fill_weights<kGroup, kPanels>(pipeline, from + k_tile * kBytes, panel_stride, panels, 1, 1, policy);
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

// Adds the next `k_tiles` stages to one warp's sums. The warp has one subpanel, a quarter of its warpgroup's wgmma.
// `start(a, half)` calls `start_half`. One half is always in flight, so a stage is released only once the next one's
// first half has been started.
template <typename T, int kGroup, int kBlocks, typename StartHalf>
__device__ __forceinline__ void accumulate(float (&sums)[kBlocks][4], Pipeline& pipeline, int k_tiles, int warp,
                                           int lane, StartHalf start) {
  Pipeline previous = pipeline;
  pin(sums);
  int k_tile = 0;
#pragma unroll 1
  do {
    pipeline.consumer_wait();
    const SharedAddress subpanel = pipeline.weights() + warp * subpanel_bytes(kGroup);
    const Codes codes[kTileHalves] = {load_codes(subpanel, 0, lane), load_codes(subpanel, 1, lane)};
    Dequantizer<T> dequantizers[kTileInputs / kGroup];
#pragma unroll
    for (int group = 0; group < kTileInputs / kGroup; ++group)
      dequantizers[group] = Dequantizer<T>(subpanel, group, lane);
#pragma unroll
    for (int half = 0; half < kTileHalves; ++half) {
      uint32_t a[kHalfSteps][4];
#pragma unroll
      for (int step = 0; step < kHalfSteps; ++step) {
        dequantizers[(half * kHalfInputs + step * kStepInputs) / kGroup].dequantize(a[step], codes[half].step[step]);
      }
      start(a, half);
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
