// Chooses a kernel from the shape and the card.
#include <algorithm>

#include "integer/integer.h"

namespace awq::integer {
namespace {

void add_plans(std::vector<Plan>& plans, const Problem& problem, const Device& device, const Kernel& kernel) {
  const int tiles = ceil_div(problem.outputs, kernel.rows) * ceil_div(problem.tokens, kernel.tokens);
  gemm::for_each_stream_k(tiles, problem.k_tiles(), device.sm_count * kernel.blocks_per_sm,
                          [&](const gemm::StreamK& work, int blocks) { plans.push_back({&kernel, work, blocks}); });
}

// The plans of the card's fastest instruction.
std::vector<Plan> candidates(const Problem& problem, const Device& device) {
  std::vector<Plan> plans;
  if (device.has_wgmma) {
    for (const Kernel& kernel : wgmma_kernels()) add_plans(plans, problem, device, kernel);
  } else {
    add_plans(plans, problem, device, mma_kernel());
  }
  return plans;
}

// The clocks of the busiest SM. In each round it waits for the tensor cores or for L2. The constants are a fit to
// timings of all plans on an H200.
double estimate(const Device& device, const Plan& plan) {
  constexpr double kWgmmaProductsPerClock = 3530, kProductsPerMma = 16 * 8 * 32, kTensorCores = 4;
  constexpr double kBytesPerClock = 54, kRound = 138, kSegment = 1980, kSegmentPerSum = 0.037;
  constexpr double kHandover = 2230, kHandoverPerSum = 0.124;
  const Kernel& kernel = *plan.kernel;
  const gemm::StreamK& work = plan.work;
  const double sums = kernel.rows * kernel.tokens, resident = ceil_div(plan.blocks, device.sm_count);
  const double products_per_clock =
      device.has_wgmma ? kWgmmaProductsPerClock : kTensorCores * kProductsPerMma / device.mma_clocks;
  const double bytes = kernel.rows / gemm::kPanelRows * kPanelBytes + kernel.tokens * gemm::kTileInputs;
  const double round = std::max(sums * gemm::kTileInputs / products_per_clock, kRound + bytes / kBytesPerClock);
  return resident * work.most_rounds(plan.blocks) * round +
         work.most_segments(plan.blocks) * (kSegment + kSegmentPerSum * sums) +
         (work.sharers ? kHandover + kHandoverPerSum * (1 + work.most_senders()) * sums : 0);
}

}  // namespace

Plan choose_plan(const Problem& problem, const Device& device) {
  return gemm::cheapest(candidates(problem, device), [&](const Plan& plan) { return estimate(device, plan); });
}

std::vector<Plan> all_plans(const Problem& problem, const Device& device) {
  std::vector<Plan> plans = candidates(problem, device);
  if (device.has_wgmma) add_plans(plans, problem, device, mma_kernel());  // so that Hopper tests older cards' kernel
  return plans;
}

}  // namespace awq::integer
