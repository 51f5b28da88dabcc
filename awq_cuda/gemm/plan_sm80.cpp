// The plans of the matmul on mma.sync. Its cost model counts an SM's clocks, and takes all that differs from card to
// card out of the Device.
#include <algorithm>
#include <cmath>

#include "gemm/shape_sm80.h"
#include "gemm/w4a16.h"

namespace awq::gemm {
namespace {

// Calls `visit(plan)` for each way to run `token_tiles` on a kernel. With `persistent`, blocks may share CTA tiles.
template <typename Visit>
void for_each_plan(const Problem& problem, const Device& device, const Kernel& kernel, int token_tiles, bool persistent,
                   Visit visit) {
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
        visit(Plan{&kernel, panels * kPanelRows, work, blocks, 1, blocks_per_sm, stages, stage_k_tiles, shared_bytes});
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

template <typename ForEach>
Plan cheapest(const Device& device, double weight_bytes, ForEach for_each) {
  Plan best = {};
  double least = HUGE_VAL;
  for_each([&](const Plan& plan) {
    const double clocks = estimate(device, plan, weight_bytes);
    if (clocks < least) best = plan, least = clocks;
  });
  return best;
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
    for_each_plan(problem, device, kernel, ceil_div(problem.tokens, kernel.tokens), true,
                  [&](const Plan& plan) { plans.push_back(plan); });
  }
  return plans;
}

Plan choose_mma_plan(const Problem& problem, const Device& device) {
  return cheapest(device, double(problem.weight_bytes()), [&](auto visit) {
    for (const Plan& plan : mma_plans(problem, device)) visit(plan);
  });
}

Plan choose_grouped_mma_plan(const Problem& problem, const Device& device, const Kernel& kernel, int runs,
                             int weights) {
  return cheapest(device, double(problem.weight_bytes()) * weights,
                  [&](auto visit) { for_each_plan(problem, device, kernel, runs, false, visit); });
}

}  // namespace awq::gemm
