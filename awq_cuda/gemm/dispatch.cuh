// From a problem's run-time properties to template arguments.
#pragma once

#include "common/numeric.cuh"
#include "gemm/w4a16.h"

namespace awq::gemm {

// Calls `function` with a value of the activations' type, and the group size as an integral_constant.
template <typename Function>
cudaError_t with_type_and_group(const Problem& problem, Function function) {
  return with_type(problem.bfloat16, [&](auto type) {
    if (problem.group == 32) return function(type, std::integral_constant<int, 32>{});
    if (problem.group == 64) return function(type, std::integral_constant<int, 64>{});
    return function(type, std::integral_constant<int, 128>{});
  });
}

}  // namespace awq::gemm
