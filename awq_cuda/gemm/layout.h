// The one layout of a quantized weight that serves every kernel. awq/ops/w4a16/cuda.py writes it.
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
//    |<-- half 0: `bits` words a lane -->|<- half 1 ->|<-- 64 bytes for each of 1, 2 or 4 groups -->|
//    | lane 0 | lane 1 |  ...  | lane 31 |    ...     | output 0 | output 1 | ... | output 15 | ... |
//                                                     | fp32 scale, whose low byte is the zero point
//
// A lane's words come in runs of 4, then of 2, then of 1, and all lanes have their run before the next run starts. So
// each run is one aligned load. With 6 bits, a half is 32 x 4 words and then 32 x 2.
//
// Weights are the A operand of the tensor cores and tokens the narrow side, so few tokens waste little work. A lane's
// words hold its A fragments for the half's four steps, as awq_common/code_lanes.h says: code 4 * step + r of the
// words' low and high 16 bits makes register r. The lane's two fragment rows stand for neighbouring outputs, 2 * (lane
// / 4) and the next, so it can store them as a pair. Outputs and inputs are padded to whole panels and K tiles, with a
// scale of zero.
#pragma once

#include <cstdint>

#include "../../awq_common/code_lanes.h"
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

constexpr int kWordBytes = 4;
constexpr int kLaneBits = 16;  // of a word, as code_lanes.h counts them
constexpr int kGroupScaleBytes = kSubpanelRows * kWordBytes;
constexpr uint32_t kZeroPointMask = 0xFF;

constexpr int kMinGroup = 32;
constexpr int kMaxBits = 8;

// All that the layout depends on. Sizes are those of one K tile.
struct Packing {
  int bits;   // 2, 3, 4, 5, 6 or 8
  int group;  // 32, 64 or 128 inputs

  AWQ_HOST_DEVICE constexpr int half_bytes() const { return bits * kWarpSize * kWordBytes; }
  AWQ_HOST_DEVICE constexpr int code_bytes() const { return kTileHalves * half_bytes(); }
  AWQ_HOST_DEVICE constexpr int groups() const { return group == kMinGroup ? 4 : group == kHalfInputs ? 2 : 1; }
  AWQ_HOST_DEVICE constexpr int subpanel_bytes() const { return code_bytes() + groups() * kGroupScaleBytes; }
  AWQ_HOST_DEVICE constexpr int panel_bytes() const { return kSubpanelsPerPanel * subpanel_bytes(); }

  // The length of the run that holds a lane's word, and that word's offset within a half.
  AWQ_HOST_DEVICE constexpr int run_of(int word) const { return word < bits / 4 * 4 ? 4 : word < bits / 2 * 2 ? 2 : 1; }
  AWQ_HOST_DEVICE constexpr int word_offset(int word, int lane) const {
    const int run = run_of(word), in_run = word % run;
    return ((word - in_run) * kWarpSize + lane * run + in_run) * kWordBytes;
  }
};

// An x tile is [token][one half's inputs] in shared memory, with TMA's 128-byte swizzle: the 16-byte vector v of token
// t is at v ^ t % 8, so that ldmatrix meets no bank conflicts.
constexpr int kSwizzleBytes = kHalfInputs * kValueBytes;

// A block of sums is one mma's accumulator fragment: a subpanel's outputs by 8 tokens, four floats a lane.
constexpr int kBlockTokens = 8;
constexpr int kSumBlockBytes = kWarpSize * kVectorBytes;

}  // namespace awq::gemm
