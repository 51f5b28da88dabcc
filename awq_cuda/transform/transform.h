// Each token, as a matrix X [rows][columns], becomes left * X * right', and may be rounded to integers in the same
// pass.
#pragma once

#include "common/device.h"
#include "common/integers.h"

namespace awq::transform {

constexpr int kTile = 16;  // the side of an mma's A operand
constexpr int kMaxRows = 256;
constexpr int kMaxColumns = 128;

enum class Result {
  kValues,         // 16-bit, times `scale`
  kRoundedValues,  // 16-bit: each code times its token's scale
  kBytes,          // codes and scales, as common/tokens.cuh lays them out
  kNibbles,        // the same at two codes a byte, for a multiple of 32 features
};

struct Problem {
  const void* x;        // [tokens][rows][columns], 16-byte aligned
  const void* factors;  // left, then right, in x's type, with zeros up to whole tiles; constants, as weights are
  void* y;              // 16-byte aligned
  void* token_scales;   // with codes only
  int tokens;
  int rows;
  int columns;  // 16, 32, 64 or 128
  Result result;
  float scale;  // when rounding, a token's scale over its largest magnitude
  int highest_code;
  bool bfloat16;
};

cudaError_t launch(const Problem& problem, const Device& device, cudaStream_t stream);

}  // namespace awq::transform
