// y = x * w' + bias, for weights of 2 to 8 bits and fp16 or bf16 activations.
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
  int outputs;      // a multiple of 8
  int inputs;       // a multiple of 8
  int bits, group;  // see Packing
  bool bfloat16;

  AWQ_HOST_DEVICE Packing packing() const { return {bits, group}; }
  AWQ_HOST_DEVICE int k_tiles() const { return ceil_div(inputs, kTileInputs); }
  AWQ_HOST_DEVICE int panels() const { return ceil_div(outputs, kPanelRows); }
  AWQ_HOST_DEVICE int64_t panel_stride() const { return int64_t(k_tiles()) * packing().panel_bytes(); }
  AWQ_HOST_DEVICE int64_t weight_bytes() const { return panels() * panel_stride(); }

  // Shared memory for one K tile of a CTA tile: its weights and its activations.
  AWQ_HOST_DEVICE int k_tile_bytes(int cta_rows, int cta_tokens) const {
    return cta_rows / kPanelRows * packing().panel_bytes() + cta_tokens * kTileInputs * kValueBytes;
  }
};

struct Kernel;

struct Plan {
  const Kernel* kernel;
  int clusters;
  int splits;  // blocks in a cluster, which split K
  int stages;  // depth of the pipeline through shared memory
  int stage_k_tiles;
  int shared_bytes;
  bool staged_output;  // whether TMA stores y from shared memory, while the next CTA tile is computed
};

// A compiled kernel. Its blocks compute CTA tiles of y, of up to `rows` outputs by `tokens` tokens.
struct Kernel {
  const char* family;
  int rows;
  int tokens;
  int consumer_warps;
  int stage_k_tiles;  // the most that a stage may hold
  int sum_bytes;      // shared memory for adding up partial sums
  int blocks_per_sm;  // as its registers allow
  cudaError_t (*launch)(const Problem&, const Plan&, const Device&, cudaStream_t);
};

constexpr int kMinStages = 2;
constexpr int kMaxMmaStages = 4;
constexpr int kMaxPipelineStages = 32;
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
