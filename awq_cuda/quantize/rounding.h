// The sequential heart of the quantizer: rounding with the GPTQ update, for a few input channels at a time.
#pragma once

#include <cstdint>

#include "common/device.h"

namespace awq::quantize {

constexpr int kMaxPanelChannels = 16;

// For k from the last channel to the first, in each column of each problem:
//   aim[k] += feedback[k][k + 1:] . error[k + 1:]
//   aim[k] and error[k] both lose the level nearest aim[k]
struct Panel {
  float* aim;             // [problems][channels][columns], with `problem_stride` values between problems
  float* error;           // laid out as aim
  const float* feedback;  // [problems][channels][channels], with the two strides below
  const float* table;     // [max_code + 1] rising levels, or null if they are the codes themselves
  int problems, channels, columns, max_code;
  int64_t problem_stride, feedback_problem_stride, feedback_row_stride;
};

cudaError_t launch(const Panel& panel, const Device& device, cudaStream_t stream);

}  // namespace awq::quantize
