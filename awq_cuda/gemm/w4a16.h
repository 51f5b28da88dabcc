// y = x * w' + bias, for 4-bit weights and fp16 or bf16 activations.
#pragma once

#include <vector>

#include "common/device.h"
#include "gemm/layout.h"

namespace awq::gemm {

// Within these limits, only offsets into x, y and the weight need 64 bits.
constexpr int kMaxFeatures = 1 << 22;
constexpr int kMaxTokens = 1 << 30;

struct Problem {
  const void* x;       // [tokens][inputs], 16-byte aligned
  const void* weight;  // see layout.h
  const void* bias;    // [outputs], or null
  void* y;             // [tokens][outputs], 16-byte aligned
  int tokens;
  int outputs;  // a multiple of 8
  int inputs;   // a multiple of 8
  int group;    // 32, 64 or 128
  bool bfloat16;

  AWQ_HOST_DEVICE int tiles() const { return ceil_div(inputs, kTileInputs); }
  AWQ_HOST_DEVICE int bands() const { return ceil_div(outputs, kBandRows); }

  // Shared memory for one tile of inputs of a patch.
  AWQ_HOST_DEVICE int tile_bytes(int patch_rows, int patch_tokens) const {
    return patch_rows / kBandRows * band_bytes(group) + patch_tokens * kTileInputs * kValueBytes;
  }
};

struct Kernel;

struct Plan {
  const Kernel* kernel;
  int clusters;
  int splits;  // blocks in a cluster; they divide the inputs
  int stages;  // depth of the pipeline through shared memory
  int stage_tiles;
  int shared_bytes;
  bool staged_output;  // whether y leaves through shared memory, while the next patch is computed
};

// A compiled kernel. Its blocks compute patches of y, of up to `rows` outputs by `tokens` tokens.
struct Kernel {
  const char* family;
  int rows;
  int tokens;
  int consumer_warps;
  int stage_tiles;    // the most that a stage may hold
  int sum_bytes;      // shared memory for adding up partial sums
  int blocks_per_sm;  // as its registers allow
  cudaError_t (*launch)(const Problem&, const Plan&, const Device&, cudaStream_t);
};

constexpr int kMinStages = 2;
constexpr int kMaxMmaStages = 4;
constexpr int kMaxRingStages = 32;
constexpr int kBarrierBytes = 1024;  // at the start of a Hopper kernel's shared memory
constexpr int kDecodeSplits = 2;
constexpr int kRoomForSmallKernels = 3 * 1024;  // shared memory for the likes of a norm, waiting between two matmuls

const std::vector<Kernel>& decode_kernels();  // Hopper, few tokens; by rising tokens
const std::vector<Kernel>& wgmma_kernels();   // Hopper, the rest
const std::vector<Kernel>& mma_kernels();     // every card; by falling tokens, then rows

// The plan that should be fastest. It depends on the shape and the card alone, so results repeat.
Plan choose_plan(const Problem& problem, const Device& device);

// Every plan that this card can run the problem with, for tests and tuning.
std::vector<Plan> all_plans(const Problem& problem, const Device& device);

}  // namespace awq::gemm
