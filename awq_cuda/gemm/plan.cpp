// Chooses a kernel and its launch from the shape and the card.
#include <algorithm>
#include <cmath>
#include <tuple>

#include "gemm/fused.h"

namespace awq::gemm {
namespace {

constexpr int kEnoughStages = 3;  // one being read, one about to be, and one on its way

int cta_tiles(const Problem& problem, const Kernel& kernel) {
  return ceil_div(problem.outputs, kernel.rows) * ceil_div(problem.tokens, kernel.tokens);
}

// The grid covers the card exactly, with blocks of half an SM. It does so once, which leaves the other halves to
// the next kernel, if the warps can still divide the inputs; or else an even number of times.
Plan decode_plan(const Problem& problem, const Device& device, const Kernel& kernel, int panel_multiple = 1) {
  const int cover = device.cluster_capacity[kDecodeSplits], most_panels = kernel.consumer_warps;
  const int covers =
      2 * problem.panels() <= cover * most_panels ? 1 : 2 * ceil_div(problem.panels(), 2 * cover * most_panels);
  const int panels = round_up(ceil_div(problem.panels(), covers * cover), panel_multiple);
  const int budget = device.half_budget();
  const auto stages = [&](int stage_k_tiles) {
    const int inbox_bytes = kernel.sum_bytes / kernel.consumer_warps * panels * stage_k_tiles;
    const int stage_bytes = stage_k_tiles * problem.k_tile_bytes(panels * kPanelRows, kernel.tokens);
    return std::min((budget - kBarrierBytes - inbox_bytes) / stage_bytes, kMaxPipelineStages);
  };
  int stage_k_tiles = std::min(kernel.stage_k_tiles, most_panels / panels);
  while (stage_k_tiles > 1 && stages(stage_k_tiles) < kEnoughStages) stage_k_tiles /= 2;
  return {&kernel,
          panels * kPanelRows,
          {},
          covers * cover,
          kDecodeSplits,
          kernel.blocks_per_sm,
          stages(stage_k_tiles),
          stage_k_tiles,
          budget};
}

// Each way to run a wgmma kernel.
void add_wgmma_plans(std::vector<Plan>& plans, const Problem& problem, const Device& device, const Kernel& kernel) {
  constexpr int kMinSplitKTiles = 2;
  const int tiles = cta_tiles(problem, kernel), k_tiles = problem.k_tiles();
  const int stage_bytes = problem.k_tile_bytes(kernel.rows, kernel.tokens);
  const int output_bytes = kernel.rows * kernel.tokens * kValueBytes;
  for (int blocks_per_sm = 1; blocks_per_sm <= kernel.blocks_per_sm; ++blocks_per_sm) {
    const int budget = blocks_per_sm > 1 ? device.half_budget() : device.shared_budget(1);
    const int pipeline_bytes = budget - kBarrierBytes;
    const auto offer = [&](const StreamK& work, int clusters, int splits = 1) {
      const bool staged = clusters < work.whole_tiles() && pipeline_bytes - output_bytes >= kEnoughStages * stage_bytes;
      const int stages = std::min((pipeline_bytes - (staged ? output_bytes : 0)) / stage_bytes, kMaxPipelineStages);
      if (stages < kEnoughStages) return;
      plans.push_back({&kernel, kernel.rows, work, clusters, splits, blocks_per_sm, stages, 1, budget, staged});
    };
    for_each_stream_k(tiles, k_tiles, device.sm_count * blocks_per_sm, offer);
    for (int splits = 2; splits <= kMaxClusterSize && kernel.sum_bytes <= pipeline_bytes; ++splits) {
      if (tiles > device.cluster_capacity[splits] * blocks_per_sm || k_tiles < kMinSplitKTiles * splits) break;
      offer({tiles, k_tiles}, tiles, splits);
    }
  }
}

// Of one fragment, beside a 4-bit one: the ratio of their instructions.
double dequantizing_cost(const Problem& problem) {
  return problem.bits == 3 || problem.bits == 5 || problem.bits == 6 ? 1.15 : 1;
}

// The clocks of a wgmma plan. The constants are a fit to timings of all plans on an H100 and an H200; only the order of
// the results matters.
double estimate(const Problem& problem, const Device& device, const Plan& plan) {
  constexpr double kStart = 4220, kOverlappedStart = 3210, kSegment = 1490;
  // One wgmma, on the tensor cores; and to dequantize and issue it, with a latency that more warps hide.
  constexpr double kTensor = 10.8, kTensorPerToken = 0.528, kIssue = 30.5, kIssuePerToken = 0.229,
                   kLatencyByWarps = 118;
  constexpr double kThreeWarpgroupsSlowdown = 1.02;
  constexpr double kCluster = 1300, kClusterPerSplit = 55, kClusterPerSum = 0.227;
  constexpr double kHandover = 2900, kHandoverPerSum = 0.123;
  constexpr double kFirstReadShare = 0.203, kCopyPerByte = 0.0193;
  constexpr double kWgmmaRows = 64;

  const Kernel& kernel = *plan.kernel;
  const StreamK& work = plan.work;
  const int capacity = device.cluster_capacity[plan.splits], resident = ceil_div(plan.clusters, capacity);
  const double sums = kernel.rows * kernel.tokens * resident;

  const double sm_rounds = work.sharers ? resident * work.most_rounds(plan.clusters)
                                        : double(ceil_div(work.tiles, capacity)) * ceil_div(work.rounds, plan.splits);
  const double issue = kIssue * dequantizing_cost(problem) + kIssuePerToken * kernel.tokens +
                       kLatencyByWarps / (kernel.consumer_warps * resident);
  const double slowdown = kernel.rows > 2 * kWgmmaRows ? kThreeWarpgroupsSlowdown : 1;
  const double round =
      kernel.rows / kWgmmaRows * kTileSteps * std::max(kTensor + kTensorPerToken * kernel.tokens, issue) * slowdown;
  const double joining = plan.splits > 1 ? kCluster + kClusterPerSplit * plan.splits + kClusterPerSum * sums
                         : work.sharers  ? kHandover + kHandoverPerSum * (1 + work.most_senders()) * sums
                                         : 0;
  const double compute = sm_rounds * round + work.most_segments(plan.clusters) * kSegment + joining;

  const double copied_bytes = double(work.tiles) * work.rounds * problem.k_tile_bytes(kernel.rows, kernel.tokens);
  const double memory = kFirstReadShare * double(problem.weight_bytes()) / device.bytes_per_clock +
                        kCopyPerByte * copied_bytes / device.sm_count;
  return (plan.blocks_per_sm > 1 ? kOverlappedStart : kStart) + overlapped(compute, memory);
}

std::vector<Plan> wgmma_plans(const Problem& problem, const Device& device) {
  std::vector<Plan> plans;
  for (const Kernel& kernel : wgmma_kernels()) add_wgmma_plans(plans, problem, device, kernel);
  return plans;
}

Plan choose_wgmma_plan(const Problem& problem, const Device& device) {
  return cheapest(wgmma_plans(problem, device), [&](const Plan& plan) { return estimate(problem, device, plan); });
}

// The search costs about as much as a launch, and a model repeats a handful of shapes.
Plan remembered_plan(const Problem& problem, const Device& device) {
  constexpr int kRemembered = 16;
  using Key = std::tuple<int, int, int, int, int, int>;
  thread_local std::pair<Key, Plan> recent[kRemembered];
  thread_local int oldest = 0;

  const Key key = {problem.tokens, problem.outputs, problem.inputs, problem.bits, problem.group, device.index};
  for (const auto& [known, plan] : recent) {
    if (known == key) return plan;
  }
  oldest = (oldest + 1) % kRemembered;
  recent[oldest] = {key, (device.has_wgmma ? choose_wgmma_plan : choose_mma_plan)(problem, device)};
  return recent[oldest].second;
}

}  // namespace

Plan choose_plan(const Problem& problem, const Device& device) {
  if (!device.has_wgmma) return remembered_plan(problem, device);
  for (const Kernel& kernel : decode_kernels()) {
    if (problem.tokens <= kernel.tokens) return decode_plan(problem, device, kernel);
  }
  return remembered_plan(problem, device);
}

Plan fused_plan(const FusedProblem& problem, const Device& device) {
  return decode_plan(problem, device, decode_kernels()[problem.tokens > kBlockTokens], problem.gated ? 2 : 1);
}

std::vector<Plan> all_plans(const Problem& problem, const Device& device) {
  if (!device.has_wgmma) return mma_plans(problem, device);
  std::vector<Plan> plans = wgmma_plans(problem, device);
  for (const Kernel& kernel : decode_kernels()) {
    if (problem.tokens <= kernel.tokens) plans.push_back(decode_plan(problem, device, kernel));
  }
  return plans;
}

}  // namespace awq::gemm
