// The decode matmul on Hopper, with the small kernels on either side of it fused in. Each of those would take a
// microsecond or two, nearly all of it waiting.
//
// An RMSNorm needs a whole token, which no block has. So it is deferred: one matmul adds its result to the residual,
// applies the norm's weight, and leaves a sum of squares for each subpanel. The next adds those up, and applies the
// norm's factor to its own sums. In fp16 the weight is divided by its largest value, so that nothing overflows. The
// squares allow for that and for epsilon: the normalized token is `y * rsqrt(sum(y_squares))`.
#pragma once

#include "elementwise/elementwise.h"
#include "gemm/w4a16.h"

namespace awq::gemm {

constexpr int kMaxFusedTokens = 16;
constexpr int kFusedMultiple = 2 * kPanelRows;  // of the inputs with `x_squares`; of the outputs with a gate or a norm

struct FusedProblem : Problem {
  const float* x_squares = nullptr;  // [tokens][inputs / 16], if x is a deferred norm's
  void* residual = nullptr;          // [tokens][outputs]; if given, y is the deferred norm of its new value
  const float* norm = nullptr;       // [outputs], read before the previous kernel has ended
  float* y_squares = nullptr;        // [tokens][outputs / 16]
  float eps = 0;
  elementwise::Activation activation = {};
  bool gated = false;  // if so, y is [tokens][outputs / 2]: the first half's activation times the second half
};

Plan fused_plan(const FusedProblem& problem, const Device& device);
cudaError_t launch(const FusedProblem& problem, const Device& device, cudaStream_t stream);

}  // namespace awq::gemm
