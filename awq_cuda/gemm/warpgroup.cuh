// The parts of a persistent matmul on wgmma: the order of its patches, and the loops over one patch's inputs.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/operands.cuh"
#include "gemm/ring.cuh"

namespace awq::gemm {

// Calls `visit(row_patch, token_patch)` for this block's patches, which the grid's y deals out. They go through all
// rows for one run of tokens at a time, so that those tokens stay in L2.
template <int kPatchTokens, typename Visit>
__device__ __forceinline__ void for_own_patches(int row_patches, int token_patches, Visit visit) {
  constexpr int kRunTokens = 1024, kRunPatches = kRunTokens / kPatchTokens;
  for (int index = blockIdx.y; index < row_patches * token_patches; index += gridDim.y) {
    const int run_start = index / (kRunPatches * row_patches) * kRunPatches;
    const int run_length = min(kRunPatches, token_patches - run_start), in_run = index - run_start * row_patches;
    visit(in_run / run_length, run_start + in_run % run_length);
  }
}

// Sends a patch's weights through the ring, a tile a stage. Bands past the last are left as they are: they reach only
// sums that are dropped.
template <int kGroup, int kBands>
__device__ __forceinline__ void stream_weights(Ring& ring, const Problem& problem, int first_band, int first_tile,
                                               int end_tile, uint64_t policy) {
  constexpr int kBytes = band_bytes(kGroup);
  const int bands = min(kBands, problem.bands() - first_band);
  const int64_t band_stride = int64_t(problem.tiles()) * kBytes;
  const char* from = static_cast<const char*>(problem.weight) + first_band * band_stride;
#pragma unroll 1
  for (int tile = first_tile; tile < end_tile; ++tile, ring.advance()) {
    fill_weights<kGroup, kBands>(ring, from + tile * kBytes, band_stride, bands, 1, 1, policy);
  }
}

template <typename T, int kBlocks>
__device__ __forceinline__ void start_half(float (&sums)[kBlocks][4], uint32_t (&a)[kHalfSteps][4], SharedAddress boxes,
                                           int half) {
  constexpr int kBoxBytes = kBlocks * kBlockTokens * kBoxRowBytes;
  const uint64_t operand = swizzled_operand(boxes);
  pin(a);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kHalfSteps; ++step) {
    wgmma<T>(sums, a[step], advance_operand(operand, half * kBoxBytes + step * kStepInputs * kValueBytes));
  }
  wgmma_commit();
}

// Adds the next `tiles` stages to one warp's sums. The warp has one strip, which is a quarter of its warpgroup's wgmma.
// `start(a, half)` calls `start_half`. One half is always running, so a stage is released only once the next one's
// first half has been started.
template <typename T, int kGroup, int kBlocks, typename StartHalf>
__device__ __forceinline__ void accumulate(float (&sums)[kBlocks][4], Ring& ring, int tiles, int warp, int lane,
                                           StartHalf start) {
  Ring previous = ring;
  pin(sums);
  int tile = 0;
#pragma unroll 1
  do {
    ring.wait_until_filled();
    const SharedAddress strip = ring.weights() + warp * strip_bytes(kGroup);
    const Codes codes[kTileHalves] = {load_codes(strip, 0, lane), load_codes(strip, 1, lane)};
    Scaling<T> scalings[kTileInputs / kGroup];
#pragma unroll
    for (int group = 0; group < kTileInputs / kGroup; ++group) scalings[group] = Scaling<T>(strip, group, lane);
#pragma unroll
    for (int half = 0; half < kTileHalves; ++half) {
      uint32_t a[kHalfSteps][4];
#pragma unroll
      for (int step = 0; step < kHalfSteps; ++step) {
        scalings[(half * kHalfInputs + step * kStepInputs) / kGroup].dequantize(a[step], codes[half].step[step]);
      }
      start(a, half);
      wgmma_wait<1>();
      if (half == 0 && tile > 0) previous.release();
    }
    previous = ring;
    ring.advance();
  } while (++tile < tiles);
  wgmma_wait<0>();
  pin(sums);
  previous.release();
}

}  // namespace awq::gemm
