// The plans of the matmul on mma.sync. Its cost model counts an SM's clocks, and takes all that differs from card to
// card out of the Device.
#include <algorithm>
#include <cmath>

#include "gemm/shape_sm80.h"
#include "gemm/w4a16.h"

namespace awq::gemm {
namespace {

// Each way to run `token_tiles` on a kernel. With `persistent`, blocks may share CTA tiles.
void add_plans(std::vector<Plan>& plans, const Problem& problem, const Device& device, const Kernel& kernel,
               int token_tiles, bool persistent) {
  const MmaShape shape = {kernel.tokens};
  for (int stage_k_tiles = 1; stage_k_tiles <= shape.most_k_tiles(); stage_k_tiles *= 2) {
    const int panels = kMmaWarps / stage_k_tiles, stage_bytes = shape.stage_bytes(stage_k_tiles, problem.packing());
    const int tiles = ceil_div(problem.panels(), panels) * token_tiles;
    const int rounds = ceil_div(problem.k_tiles(), stage_k_tiles);
    for (int blocks_per_sm = 1; blocks_per_sm <= kernel.blocks_per_sm; ++blocks_per_sm) {
      const int stages = std::min(device.shared_budget(blocks_per_sm) / stage_bytes, kMaxMmaStages);
      if (stages < least_mma_stages(device.code_architecture)) break;
      const int shared_bytes = std::max(stages * stage_bytes, kernel.sum_bytes);
      const int most_blocks = device.sm_count * blocks_per_sm;
      for_each_stream_k(tiles, rounds, most_blocks, [&](const StreamK& work, int blocks) {
        if (work.sharers > 0 && !persistent) return;
        plans.push_back(
            {&kernel, panels * kPanelRows, work, blocks, 1, blocks_per_sm, stages, stage_k_tiles, shared_bytes});
      });
    }
  }
}

// The constants are a fit to timings of all plans, for 25 shapes. None depends on the number of SMs.
double estimate(const Device& device, const Plan& plan, double weight_bytes) {
  constexpr double kMemoryLatency = 1560, kBusSlowdown = 1.11;
  constexpr double kSegment = 1700, kSegmentPerBlock = 208;
  constexpr double kHandover = 2480, kPerSender = 127, kPerSentBlock = 140;

  const MmaShape shape = {plan.kernel->tokens};
  const StreamK& work = plan.work;
  const int resident = ceil_div(plan.clusters, device.sm_count);
  const double round = mma_round_clocks(device, shape.tokens, plan.stage_k_tiles, resident);
  const double compute =
      work.most_rounds(plan.clusters) * std::max(resident * round, kMemoryLatency / std::max(plan.stages - 1., 0.5)) +
      work.most_segments(plan.clusters) * (kSegment + kSegmentPerBlock * shape.blocks());
  const double sender = kPerSender + kPerSentBlock * shape.blocks() / plan.stage_k_tiles;
  return overlapped(compute, kBusSlowdown * weight_bytes / device.bytes_per_clock) +
         (work.sharers ? kHandover + work.most_senders() * sender : 0);
}

}  // namespace

const std::vector<Kernel>& mma_kernels() {
  static const std::vector<Kernel> kernels = [] {
    std::vector<Kernel> all;
    for (const int tokens : kMmaTokens) {
      const MmaShape shape = {tokens};
      all.push_back({"mma", kMmaWarps * kPanelRows, tokens, kMmaWarps, shape.most_k_tiles(), shape.sum_bytes(),
                     kSubpanelsPerPanel * shape.blocks(), shape.blocks_per_sm(), launch_mma});
    }
    return all;
  }();
  return kernels;
}

// A scheduler's two warps wait for its tensor core, or else for their turns to issue.
double mma_round_clocks(const Device& device, int tokens, int stage_k_tiles, int resident) {
  constexpr double kIssue = 933, kIssuePerBlock = 236, kWithTwiceTheWarps = 0.89, kPerCopiedByte = 0.0026;
  constexpr int kMmaPerBlock = 2 * kSubpanelsPerPanel * kTileSteps;
  const MmaShape shape = {tokens};
  const double issue = (kIssue + kIssuePerBlock * shape.blocks()) * (resident > 1 ? kWithTwiceTheWarps : 1) +
                       kPerCopiedByte * stage_k_tiles * kTileHalves * shape.x_tile_bytes();
  return std::max(issue, kMmaPerBlock * shape.blocks() * device.mma_clocks);
}

std::vector<Plan> mma_plans(const Problem& problem, const Device& device) {
  std::vector<Plan> plans;
  for (const Kernel& kernel : mma_kernels()) {
    add_plans(plans, problem, device, kernel, ceil_div(problem.tokens, kernel.tokens), true);
  }
  return plans;
}

Plan choose_mma_plan(const Problem& problem, const Device& device) {
  return cheapest(mma_plans(problem, device),
                  [&](const Plan& plan) { return estimate(device, plan, double(problem.weight_bytes())); });
}

Plan choose_grouped_mma_plan(const Problem& problem, const Device& device, const Kernel& kernel, int runs,
                             int weights) {
  std::vector<Plan> plans;
  add_plans(plans, problem, device, kernel, runs, false);
  return cheapest(plans,
                  [&](const Plan& plan) { return estimate(device, plan, double(problem.weight_bytes()) * weights); });
}

}  // namespace awq::gemm
