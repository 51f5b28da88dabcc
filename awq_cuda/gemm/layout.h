// The one layout of a 4-bit weight that serves every kernel. awq/ops/w4a16/cuda.py writes it.
//
// The weight [N outputs][K inputs] is cut as below, and stored as [panel][k_tile][subpanel]. So a panel is contiguous,
// one bulk copy brings any run of its K tiles with their scales, and two weights with the same K join end to end.
//
//                  K tile 0       K tile 1                 A panel is 32 outputs.
//               +--------------+--------------+--          A subpanel is 16 of them: the M of one mma.
//    panel 0    |  subpanel 0  |      2       |  4 ...     A K tile is 128 inputs.
//               |      1       |      3       |  5 ...     A half is 64 of them: one 128-byte swizzled row of x.
//               +--------------+--------------+--          A step is 16 of those: the K of one mma.
//    panel 1    |     ...
//
// One K tile of a subpanel, in 32-bit words:
//
//    |<--------- half 0: 512 bytes -------->|<- half 1 ->|<-- 64 bytes for each of 1, 2 or 4 groups -->|
//    | lane 0      | lane 1 | ... | lane 31 |    ...    | output 0 | output 1 | ... | output 15 | ... |
//    | step 0 .. 3 |                                    | fp32 scale, whose low byte is the zero point
//
// Weights are the A operand of the tensor cores and tokens the narrow side, so few tokens waste little work.
// A word of codes is one lane's A fragment for one step: nibbles r and r + 4 make its register r. The lane's two
// fragment rows stand for neighbouring outputs, 2 * (lane / 4) and the next, so it can store them as a pair.
// Outputs and inputs are padded to whole panels and K tiles, with a scale of zero.
#pragma once

#include "common/integers.h"

namespace awq::gemm {

constexpr int kSubpanelRows = 16;
constexpr int kSubpanelsPerPanel = 2;
constexpr int kPanelRows = kSubpanelRows * kSubpanelsPerPanel;

constexpr int kStepInputs = 16;
constexpr int kHalfSteps = 4;
constexpr int kHalfInputs = kStepInputs * kHalfSteps;
constexpr int kTileHalves = 2;
constexpr int kTileSteps = kHalfSteps * kTileHalves;
constexpr int kTileInputs = kHalfInputs * kTileHalves;

constexpr int kHalfCodeBytes = kWarpSize * kVectorBytes;
constexpr int kSubpanelCodeBytes = kTileHalves * kHalfCodeBytes;
constexpr int kGroupScaleBytes = kSubpanelRows * 4;

constexpr int kMinGroup = 32;

// `group` is 32, 64 or 128 inputs.
AWQ_HOST_DEVICE constexpr int subpanel_bytes(int group) {
  return kSubpanelCodeBytes + kTileInputs / group * kGroupScaleBytes;
}
AWQ_HOST_DEVICE constexpr int panel_bytes(int group) { return kSubpanelsPerPanel * subpanel_bytes(group); }

// An x tile is [token][one half's inputs] in shared memory, with TMA's 128-byte swizzle: the 16-byte vector v of token
// t is at v ^ t % 8, so that ldmatrix meets no bank conflicts.
constexpr int kSwizzleBytes = kHalfInputs * kValueBytes;

// A block of sums is one mma's accumulator fragment: a subpanel's outputs by 8 tokens, four floats a lane.
constexpr int kBlockTokens = 8;
constexpr int kSumBlockBytes = kWarpSize * kVectorBytes;

}  // namespace awq::gemm
