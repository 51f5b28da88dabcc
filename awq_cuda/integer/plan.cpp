// Chooses a kernel from the shape and the card.
#include <algorithm>

#include "integer/integer.h"

namespace awq::integer {
namespace {

// The clocks that the busiest SM spends on each K tile of inputs: on the tensor cores, or waiting for L2.
double estimate(const Problem& problem, const Device& device, const Kernel& kernel) {
  constexpr double kProductsPerClock = 4096, kBytesPerClock = 47;  // of one SM, as measured on an H100
  const int64_t cta_tiles = int64_t(ceil_div(problem.outputs, kernel.rows)) * ceil_div(problem.tokens, kernel.tokens);
  const double products = double(kernel.rows) * kernel.tokens * gemm::kTileInputs;
  const double bytes = kernel.rows / gemm::kPanelRows * kPanelBytes + kernel.tokens * gemm::kTileInputs;
  const double rounds = double(ceil_div<int64_t>(cta_tiles, device.sm_count));
  return rounds * std::max(products / kProductsPerClock, bytes / kBytesPerClock);
}

}  // namespace

const Kernel& choose_kernel(const Problem& problem, const Device& device) {
  if (!device.has_wgmma) return mma_kernel();
  return *std::min_element(wgmma_kernels().begin(), wgmma_kernels().end(), [&](const Kernel& a, const Kernel& b) {
    return estimate(problem, device, a) < estimate(problem, device, b);
  });
}

std::vector<Kernel> all_kernels(const Device& device) {
  std::vector<Kernel> kernels = device.has_wgmma ? wgmma_kernels() : std::vector<Kernel>{};
  kernels.push_back(mma_kernel());
  return kernels;
}

}  // namespace awq::integer
