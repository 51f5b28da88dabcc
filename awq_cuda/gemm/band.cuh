// One warp's share of a matmul with few tokens: a tile of a band, on mma.sync.
#pragma once

#include "gemm/operands.cuh"

namespace awq::gemm {

// Scaling a group's few sums is cheaper than scaling its weights.
template <typename T, int kGroup, int kBlocks>
__device__ __forceinline__ void multiply_band(float (&sums)[kBandStrips][kBlocks][4], SharedAddress band,
                                              SharedAddress boxes, int lane) {
  constexpr int kBoxBytes = kBlocks * kBlockTokens * kBoxRowBytes;
  constexpr int kGroupSteps = kGroup / kStepInputs;
  Codes codes[kBandStrips];
  uint32_t b[kBlocks][2 * kMatrixSteps];
#pragma unroll
  for (int first = 0; first < kTileSteps; first += kGroupSteps) {
    const Scaling<T> scalings[kBandStrips] = {{band, first / kGroupSteps, lane},
                                              {band + strip_bytes(kGroup), first / kGroupSteps, lane}};
    float unscaled[kBandStrips][kBlocks][4] = {};
#pragma unroll
    for (int step = first; step < first + kGroupSteps; ++step) {
      const int half = step / kHalfSteps, in_half = step % kHalfSteps, in_b = step % kMatrixSteps;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (in_b == 0) load_activations(b[block], boxes + half * kBoxBytes, block, in_half, lane);
      }
#pragma unroll
      for (int s = 0; s < kBandStrips; ++s) {
        if (in_half == 0) codes[s] = load_codes(band + s * strip_bytes(kGroup), half, lane);
        uint32_t a[4];
        scalings[s].centre(a, codes[s].step[in_half]);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          mma<T>(unscaled[s][block], a, b[block][2 * in_b], b[block][2 * in_b + 1]);
        }
      }
    }
#pragma unroll
    for (int s = 0; s < kBandStrips; ++s) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) scalings[s].add_scaled(sums[s][block], unscaled[s][block]);
    }
  }
}

}  // namespace awq::gemm
