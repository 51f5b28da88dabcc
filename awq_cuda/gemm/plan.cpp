#include <algorithm>

#include "gemm/w4a16.h"

namespace awq::gemm {

std::vector<Plan> all_plans(const Problem&, const Device&) { return {}; }

Plan choose_plan(const Problem& problem, const Device& device) {
  const Kernel& kernel = mma_kernels()[problem.tokens <= 8 ? 0 : 5];
  return {&kernel, 1, 2, int(kernel.patches(problem))};
}

}  // namespace awq::gemm
