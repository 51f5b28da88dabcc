// y = x * w' + bias, for 4-bit weights and fp16 or bf16 activations.
#pragma once

#include <vector>

#include "common/device.h"
#include "gemm/layout.h"

namespace awq::gemm {

constexpr int kMaxFeatures = 1 << 24;
constexpr int kMaxTokens = 1 << 30;

struct Problem {
  const void* x;       // [tokens][inputs], 16-byte aligned
  const void* weight;  // see layout.h
  const void* bias;    // [outputs], or null
  void* y;             // [tokens][outputs]
  int tokens;
  int outputs;  // even
  int inputs;   // a multiple of 8
  int group;    // 32, 64 or 128
  bool bfloat16;

  AWQ_HOST_DEVICE int tiles() const { return ceil_div(inputs, kTileInputs); }
  AWQ_HOST_DEVICE int panels() const { return ceil_div(outputs, kPanelRows); }
};

struct Kernel;

struct Plan {
  const Kernel* kernel;
  int splits;  // blocks of a cluster that share one patch's inputs
  int stages;  // depth of the pipeline through shared memory
  int blocks;
};

// A compiled kernel. Its blocks compute patches of y, each `rows` outputs by `tokens` tokens.
struct Kernel {
  bool wgmma;
  int rows;
  int tokens;
  int stage_tiles;  // tiles of inputs in one stage
  int sum_bytes;    // shared memory for adding up partial sums; it reuses the stages
  int threads;
  cudaError_t (*launch)(const Problem&, const Plan&, const Device&, cudaStream_t);

  int stage_bytes(int group) const {
    return stage_tiles * (rows / kStripRows * strip_bytes(group) + tokens * kTileInputs * kValueBytes);
  }
  int64_t patches(const Problem& problem) const {
    return int64_t(ceil_div(problem.outputs, rows)) * ceil_div(problem.tokens, tokens);
  }
};

constexpr int kMinStages = 2;
constexpr int kMaxMmaStages = 4;
constexpr int kMaxWgmmaStages = 32;
constexpr int kWgmmaBarrierBytes = 1024;

const std::vector<Kernel>& mma_kernels();
const std::vector<Kernel>& wgmma_kernels();

// Every plan that this card can run the problem with.
std::vector<Plan> all_plans(const Problem& problem, const Device& device);

// The one that should be fastest. It depends on the shape and the card alone, so results repeat.
Plan choose_plan(const Problem& problem, const Device& device);

}  // namespace awq::gemm
