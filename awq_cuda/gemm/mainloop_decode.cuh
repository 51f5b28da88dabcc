// The body of the decode kernels' mainloop: one warp multiplies a K tile of a panel by a few tokens, on mma.sync.
#pragma once

#include "gemm/operands.cuh"

namespace awq::gemm {

// Scaling a group's few sums is cheaper than scaling its weights.
template <typename T, typename P, int kBlocks>
__device__ __forceinline__ void multiply_panel(float (&sums)[kSubpanelsPerPanel][kBlocks][4], SharedAddress panel,
                                               SharedAddress x_tiles, int lane) {
  constexpr int kXTileBytes = kBlocks * kBlockTokens * kSwizzleBytes;
  constexpr int kGroupSteps = P::kGroup / kStepInputs;
  constexpr int kSubpanelBytes = Packing{P::kBits, P::kGroup}.subpanel_bytes();
  Codes<P::kBits> codes[kSubpanelsPerPanel];
  uint32_t b[kBlocks][2 * kMatrixSteps];
#pragma unroll
  for (int first = 0; first < kTileSteps; first += kGroupSteps) {
    const Dequantizer<T, P::kBits> dequantizers[kSubpanelsPerPanel] = {
        {panel, first / kGroupSteps, lane}, {panel + kSubpanelBytes, first / kGroupSteps, lane}};
    float unscaled[kSubpanelsPerPanel][kBlocks][4] = {};
#pragma unroll
    for (int step = first; step < first + kGroupSteps; ++step) {
      const int half = step / kHalfSteps, in_half = step % kHalfSteps, in_b = step % kMatrixSteps;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (in_b == 0) load_activations(b[block], x_tiles + half * kXTileBytes, block, in_half, lane);
      }
#pragma unroll
      for (int s = 0; s < kSubpanelsPerPanel; ++s) {
        if (in_half == 0) codes[s] = load_codes<P::kBits>(panel + s * kSubpanelBytes, half, lane);
        uint32_t a[4];
        dequantizers[s].subtract_zero(a, codes[s], in_half);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          mma<T>(unscaled[s][block], a, b[block][2 * in_b], b[block][2 * in_b + 1]);
        }
      }
    }
#pragma unroll
    for (int s = 0; s < kSubpanelsPerPanel; ++s) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) dequantizers[s].add_scaled(sums[s][block], unscaled[s][block]);
    }
  }
}

}  // namespace awq::gemm
