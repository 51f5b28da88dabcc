// Chooses a kernel and its launch from the shape and the card.
#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>

#include "gemm/w4a16.h"

namespace awq::gemm {
namespace {

constexpr int kEnoughStages = 3;  // one being read, one about to be, and one on its way

int64_t cta_tiles(const Problem& problem, const Kernel& kernel) {
  return int64_t(ceil_div(problem.outputs, kernel.rows)) * ceil_div(problem.tokens, kernel.tokens);
}

Plan mma_plan(const Problem& problem, const Device& device, const Kernel& kernel) {
  const int blocks = int(cta_tiles(problem, kernel));
  const int budget = device.shared_budget(blocks > device.sm_count ? kernel.blocks_per_sm : 1);
  const int stage_bytes = kernel.stage_k_tiles * problem.k_tile_bytes(kernel.rows, kernel.tokens);
  const int stages = std::clamp(budget / stage_bytes, kMinStages, kMaxMmaStages);
  return {&kernel, blocks, 1, stages, kernel.stage_k_tiles, std::max(stages * stage_bytes, kernel.sum_bytes), false};
}

bool fits(const Plan& plan, const Device& device) { return plan.shared_bytes <= device.shared_bytes_per_block; }

// The largest CTA tile that fits, is not mostly padding and still gives most SMs one, or else the smallest.
Plan choose_mma_plan(const Problem& problem, const Device& device) {
  constexpr double kBusyShare = 0.7;
  for (const Kernel& kernel : mma_kernels()) {
    const bool snug = kernel.tokens < 2 * problem.tokens || kernel.tokens == kBlockTokens;
    const Plan plan = mma_plan(problem, device, kernel);
    if (snug && fits(plan, device) && plan.clusters >= kBusyShare * device.sm_count) return plan;
  }
  return mma_plan(problem, device, mma_kernels().back());
}

// The grid covers the card exactly, with blocks of half an SM. It does so once, which leaves the other halves to
// the next kernel, if the warps can still divide the inputs; or else an even number of times.
Plan decode_plan(const Problem& problem, const Device& device, const Kernel& kernel) {
  const int cover = device.cluster_capacity[kDecodeSplits], most_panels = kernel.consumer_warps;
  const int covers =
      2 * problem.panels() <= cover * most_panels ? 1 : 2 * ceil_div(problem.panels(), 2 * cover * most_panels);
  const int panels = ceil_div(problem.panels(), covers * cover);
  const int budget = device.shared_budget(kernel.blocks_per_sm) - kRoomForSmallKernels;
  const auto stages = [&](int stage_k_tiles) {
    const int inbox_bytes = kernel.sum_bytes / kernel.consumer_warps * panels * stage_k_tiles;
    const int stage_bytes = stage_k_tiles * problem.k_tile_bytes(panels * kPanelRows, kernel.tokens);
    return std::min((budget - kBarrierBytes - inbox_bytes) / stage_bytes, kMaxPipelineStages);
  };
  int stage_k_tiles = std::min(kernel.stage_k_tiles, most_panels / panels);
  while (stage_k_tiles > 1 && stages(stage_k_tiles) < kEnoughStages) stage_k_tiles /= 2;
  return {&kernel, covers * cover, kDecodeSplits, stages(stage_k_tiles), stage_k_tiles, budget, false};
}

// Calls `visit(plan, blocks_per_sm)` for each way to run a wgmma kernel.
template <typename Visit>
void for_each_wgmma_plan(const Problem& problem, const Device& device, const Kernel& kernel, Visit visit) {
  constexpr int kMinSplitKTiles = 2;
  const int64_t all_cta_tiles = cta_tiles(problem, kernel);
  const int stage_bytes = problem.k_tile_bytes(kernel.rows, kernel.tokens);
  const int output_bytes = kernel.rows * kernel.tokens * kValueBytes;
  for (int blocks_per_sm = 1; blocks_per_sm <= kernel.blocks_per_sm; ++blocks_per_sm) {
    const int budget = device.shared_budget(blocks_per_sm), pipeline_bytes = budget - kBarrierBytes;
    for (int splits = 1; splits <= kMaxClusterSize; ++splits) {
      const int clusters = int(std::min<int64_t>(all_cta_tiles, device.cluster_capacity[splits] * blocks_per_sm));
      const bool persistent = clusters < all_cta_tiles;
      if (splits > 1 &&
          (persistent || problem.k_tiles() < kMinSplitKTiles * splits || kernel.sum_bytes > pipeline_bytes))
        break;
      const bool staged = persistent && pipeline_bytes - output_bytes >= kEnoughStages * stage_bytes;
      const int stages = std::min((pipeline_bytes - (staged ? output_bytes : 0)) / stage_bytes, kMaxPipelineStages);
      visit(Plan{&kernel, clusters, splits, stages, 1, budget, staged}, blocks_per_sm);
    }
  }
}

// Of one fragment, beside a 4-bit one: the ratio of their instructions.
double dequantizing_cost(const Problem& problem) {
  if (problem.bits == 8 && problem.bfloat16) return 1.6;
  return problem.bits == 3 || problem.bits == 5 || problem.bits == 6 ? 1.15 : 1;
}

// The time of a wgmma plan in microseconds. The constants are a fit to timings of all plans on an H200; only the
// order of the results matters.
double estimate(const Problem& problem, const Device& device, const Plan& plan, int blocks_per_sm) {
  constexpr double kStart = 1.51, kOverlappedStart = 1.36;
  // One wgmma, on the tensor cores; and to dequantize and issue it, with a latency that more warps hide.
  constexpr double kTensorPerToken = 0.285e-3, kIssue = 12.9e-3, kIssuePerToken = 0.16e-3, kLatencyByWarps = 30e-3;
  constexpr double kCtaTile = 0.24, kStorePerSum = 0.049e-3, kStagePerSum = 0.01e-3;
  constexpr double kSplit = 0.88, kSplitPerSum = 0.083e-3;
  constexpr double kShallowPipelineSlowdown = 1.03;
  constexpr double kFirstReadPerByte = 0.092e-6, kCopyPerByte = 0.048e-6;
  constexpr double kWgmmaRows = 64;

  const Kernel& kernel = *plan.kernel;
  const int64_t all_cta_tiles = cta_tiles(problem, kernel);
  const double per_sm = double(ceil_div<int64_t>(all_cta_tiles, device.cluster_capacity[plan.splits]));
  const double at_once = std::min<double>(per_sm, blocks_per_sm), sums = kernel.rows * kernel.tokens;

  const double wgmmas = kernel.rows / kWgmmaRows * ceil_div(problem.k_tiles(), plan.splits) * kTileSteps;
  const double issue = kIssue * dequantizing_cost(problem) + kIssuePerToken * kernel.tokens +
                       kLatencyByWarps / (kernel.consumer_warps * at_once);
  const double slowdown = plan.stages <= kEnoughStages ? kShallowPipelineSlowdown : 1;
  const double cta_tile = wgmmas * std::max(kTensorPerToken * kernel.tokens, issue) * slowdown + kCtaTile / at_once;
  const double stores = sums * (kStorePerSum + (per_sm - 1) * (plan.staged_output ? kStagePerSum : kStorePerSum));
  const double compute = per_sm * cta_tile + stores + (plan.splits > 1 ? kSplit + kSplitPerSum * sums * per_sm : 0);

  const double copied_bytes =
      double(all_cta_tiles) * problem.k_tiles() * problem.k_tile_bytes(kernel.rows, kernel.tokens);
  const double memory = kFirstReadPerByte * double(problem.weight_bytes()) + kCopyPerByte * copied_bytes;
  return (blocks_per_sm > 1 ? kOverlappedStart : kStart) + std::hypot(compute, memory);
}

Plan choose_wgmma_plan(const Problem& problem, const Device& device) {
  Plan best = {};
  double least = std::numeric_limits<double>::infinity();
  for (const Kernel& kernel : wgmma_kernels()) {
    for_each_wgmma_plan(problem, device, kernel, [&](const Plan& plan, int blocks_per_sm) {
      const double time = estimate(problem, device, plan, blocks_per_sm);
      if (time < least) best = plan, least = time;
    });
  }
  return best;
}

// The search costs about as much as a launch, and a model repeats a handful of shapes.
Plan remembered_wgmma_plan(const Problem& problem, const Device& device) {
  constexpr int kRemembered = 16;
  using Key = std::tuple<int, int, int, int, int, bool, int>;
  thread_local std::pair<Key, Plan> recent[kRemembered];
  thread_local int oldest = 0;

  const Key key = {problem.tokens, problem.outputs,  problem.inputs, problem.bits,
                   problem.group,  problem.bfloat16, device.index};
  for (const auto& [known, plan] : recent) {
    if (known == key) return plan;
  }
  oldest = (oldest + 1) % kRemembered;
  recent[oldest] = {key, choose_wgmma_plan(problem, device)};
  return recent[oldest].second;
}

}  // namespace

Plan choose_plan(const Problem& problem, const Device& device) {
  if (!device.has_wgmma) return choose_mma_plan(problem, device);
  for (const Kernel& kernel : decode_kernels()) {
    if (problem.tokens <= kernel.tokens) return decode_plan(problem, device, kernel);
  }
  return remembered_wgmma_plan(problem, device);
}

std::vector<Plan> all_plans(const Problem& problem, const Device& device) {
  std::vector<Plan> plans;
  for (const Kernel& kernel : mma_kernels()) {
    if (const Plan plan = mma_plan(problem, device, kernel); fits(plan, device)) plans.push_back(plan);
  }
  if (!device.has_wgmma) return plans;
  for (const Kernel& kernel : decode_kernels()) {
    if (problem.tokens <= kernel.tokens) plans.push_back(decode_plan(problem, device, kernel));
  }
  for (const Kernel& kernel : wgmma_kernels()) {
    for_each_wgmma_plan(problem, device, kernel, [&](const Plan& plan, int) { plans.push_back(plan); });
  }
  return plans;
}

}  // namespace awq::gemm
