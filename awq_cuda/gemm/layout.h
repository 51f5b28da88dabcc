// The one layout of a 4-bit weight that serves every kernel. awq/ops/w4a16/cuda.py writes it.
//
//   weight   [band][tile][strip]      a band is 32 outputs, a tile 128 inputs, and a strip 16 of the band's outputs
//   strip    codes, then scales
//   codes    [half][lane][step]       words; a half is 64 inputs and a step 16, the depth of one mma
//   scales   [group][output]          words: the scale in fp32, with the zero point in its low byte
//
// Weights are the A operand of the tensor cores and tokens the narrow side, so few tokens waste little work.
// A word of codes is one lane's A fragment for one step: nibbles r and r + 4 make its register r. The lane's two
// fragment rows stand for neighbouring outputs, 2 * (lane / 4) and the next, so it can store them as a pair.
// Outputs and inputs are padded to whole bands and tiles, with a scale of zero.
#pragma once

#include "common/integers.h"

namespace awq::gemm {

constexpr int kStripRows = 16;
constexpr int kBandStrips = 2;
constexpr int kBandRows = kStripRows * kBandStrips;

constexpr int kStepInputs = 16;
constexpr int kHalfSteps = 4;
constexpr int kHalfInputs = kStepInputs * kHalfSteps;
constexpr int kTileHalves = 2;
constexpr int kTileSteps = kHalfSteps * kTileHalves;
constexpr int kTileInputs = kHalfInputs * kTileHalves;

constexpr int kHalfCodeBytes = kWarpSize * kVectorBytes;
constexpr int kStripCodeBytes = kTileHalves * kHalfCodeBytes;
constexpr int kGroupScaleBytes = kStripRows * 4;

constexpr int kMinGroup = 32;

// `group` is 32, 64 or 128 inputs.
AWQ_HOST_DEVICE constexpr int strip_bytes(int group) {
  return kStripCodeBytes + kTileInputs / group * kGroupScaleBytes;
}
AWQ_HOST_DEVICE constexpr int band_bytes(int group) { return kBandStrips * strip_bytes(group); }

// In shared memory, activations lie in boxes of [token][one half's inputs]. Vector v of token t is at v ^ t % 8.
constexpr int kBoxRowBytes = kHalfInputs * kValueBytes;

// A block of sums is one mma's result: a strip's outputs by 8 tokens, four floats a lane.
constexpr int kBlockTokens = 8;
constexpr int kSumBlockBytes = kWarpSize * kVectorBytes;

}  // namespace awq::gemm
