// y = x * w' + bias, for 4-bit weights with one scale and zero point a row, and tokens of 8-bit or 4-bit codes.
//
// The codes are multiplied as they are, into exact int32 sums. Zero points and scales come in with the epilogue.
#pragma once

#include "gemm/w4a16.h"

namespace awq::integer {

constexpr int kMaxInputs = 1 << 16;        // so that sums of products of codes stay well inside int32
constexpr int kInputsMultiple = 32;        // so that a row of nibbles is whole vectors
constexpr int kGroup = gemm::kTileInputs;  // a row's one scale is repeated in each K tile
constexpr int kSpareTokenScales = 256;
constexpr int kWeightBits = 4;
constexpr int kCodeBytes = gemm::Packing{kWeightBits, kGroup}.code_bytes();
constexpr int kSubpanelBytes = gemm::Packing{kWeightBits, kGroup}.subpanel_bytes();
constexpr int kPanelBytes = gemm::kSubpanelsPerPanel * kSubpanelBytes;

// From Hopper on, int4 instructions are emulated.
AWQ_HOST_DEVICE constexpr bool has_int4_tensor_cores(int architecture) { return architecture < 90; }

// `x` and `token_scales` are laid out as common/tokens.cuh says.
struct Problem : gemm::Problem {
  const void* token_scales;  // 16-byte aligned, with room for kSpareTokenScales more, read for dropped sums
  bool nibbles;              // only for code that has int4 tensor cores
};

struct Plan;

// A compiled kernel. Its blocks compute CTA tiles of y, of up to `rows` outputs by `tokens` tokens.
struct Kernel {
  const char* family;
  int rows;
  int tokens;
  int consumer_warps;
  int blocks_per_sm;
  cudaError_t (*launch)(const Problem&, const Plan&, const Device&, cudaStream_t);
};

// Persistent blocks divide the CTA tiles as gemm/stream_k.h says. A round is one K tile.
struct Plan {
  const Kernel* kernel;
  gemm::StreamK work;
  int blocks;

  int scratch_bytes() const {
    const int sum_blocks = kernel->rows / gemm::kSubpanelRows * kernel->tokens / gemm::kBlockTokens;
    return work.scratch_bytes(kernel->consumer_warps, sum_blocks / kernel->consumer_warps);
  }
};

const std::vector<Kernel>& wgmma_kernels();  // Hopper
const Kernel& mma_kernel();                  // every card

// The one that should be fastest. All give the same bits.
Plan choose_plan(const Problem& problem, const Device& device);

// Every plan that this card can run the problem with, for tests and tuning.
std::vector<Plan> all_plans(const Problem& problem, const Device& device);

}  // namespace awq::integer
