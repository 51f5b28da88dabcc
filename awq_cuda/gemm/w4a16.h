// y = x * w' + bias, for weights of 2 to 8 bits and fp16 or bf16 activations.
#pragma once

#include <cmath>
#include <vector>

#include "common/device.h"
#include "gemm/layout.h"
#include "gemm/stream_k.h"

namespace awq::gemm {

// Within these limits, only offsets into x, y and the weight need 64 bits.
constexpr int kMaxFeatures = 1 << 22;
constexpr int kMaxTokens = 1 << 30;
constexpr int64_t kMaxResults = int64_t(1) << 37;  // tokens x outputs, so that CTA tiles are counted by an int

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
  void* scratch = nullptr;  // as many bytes as the plan needs, with anything in them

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

struct Plan;

// A compiled kernel. Its blocks compute CTA tiles of y, of up to `rows` outputs by `tokens` tokens.
struct Kernel {
  const char* family;
  int rows;
  int tokens;
  int consumer_warps;
  int stage_k_tiles;    // the most that a stage may hold
  int sum_bytes;        // shared memory for adding up partial sums
  int warp_sum_blocks;  // that one warp hands over
  int blocks_per_sm;    // as its registers allow
  cudaError_t (*launch)(const Problem&, const Plan&, const Device&, cudaStream_t);
};

struct Plan {
  const Kernel* kernel;
  int rows;  // of a CTA tile
  StreamK work;
  int clusters;
  int splits;  // blocks in a cluster, which split K
  int blocks_per_sm;
  int stages;  // depth of the pipeline through shared memory
  int stage_k_tiles;
  int shared_bytes;
  bool staged_output = false;  // whether TMA stores y from shared memory, while the next CTA tile is computed

  int scratch_bytes() const { return work.scratch_bytes(kernel->consumer_warps, kernel->warp_sum_blocks); }
};

constexpr int kMaxPipelineStages = 32;
constexpr int kBarrierBytes = 1024;  // at the start of a Hopper kernel's shared memory
constexpr int kDecodeSplits = 2;

const std::vector<Kernel>& decode_kernels();  // Hopper, few tokens; by rising tokens
const std::vector<Kernel>& wgmma_kernels();   // Hopper, the rest
const std::vector<Kernel>& mma_kernels();     // other cards; by rising tokens
cudaError_t launch_mma(const Problem& problem, const Plan& plan, const Device& device, cudaStream_t stream);

// For cost models: the time of two kinds of work that overlap, though not perfectly.
inline double overlapped(double a, double b) { return std::cbrt(a * a * a + b * b * b); }

// The first of the plans with the least estimate.
template <typename AnyPlan, typename Estimate>
AnyPlan cheapest(const std::vector<AnyPlan>& plans, Estimate estimate) {
  AnyPlan best = {};
  double least = HUGE_VAL;
  for (const AnyPlan& plan : plans) {
    if (const double clocks = estimate(plan); clocks < least) best = plan, least = clocks;
  }
  return best;
}

// One round of one block on mma.sync, with `resident` blocks on its SM. See shape_sm80.h.
double mma_round_clocks(const Device& device, int tokens, int stage_k_tiles, int resident);
std::vector<Plan> mma_plans(const Problem& problem, const Device& device);
Plan choose_mma_plan(const Problem& problem, const Device& device);
// For `runs` matmuls of this shape in one launch, which read so many different weights.
Plan choose_grouped_mma_plan(const Problem& problem, const Device& device, const Kernel& kernel, int runs, int weights);

// The plan that should be fastest. It depends on the shape and the card alone, so results repeat.
Plan choose_plan(const Problem& problem, const Device& device);

// Every plan that this card can run the problem with, for tests and tuning.
std::vector<Plan> all_plans(const Problem& problem, const Device& device);

}  // namespace awq::gemm
