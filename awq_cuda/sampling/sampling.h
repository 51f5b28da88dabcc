// Each row of logits gives a token, by its own settings. awq_common/sampling.h has the method.
#pragma once

#include "../../awq_common/sampling.h"
#include "common/device.h"

namespace awq::sampling {

constexpr int kSegmentTokens = 128;

// What the first kernel finds of a run of tokens. awq/ops/sampling/cuda.py has both sizes.
struct Segment {
  Rank best, leader;
  float weight, ratio;  // of its own race, in which its best token weighs 1
};

struct Problem {
  const void* logits;  // [rows][vocabulary]
  const SamplingRow* settings;
  const int *text, *pages;  // [text_slots], by the virtual slots of [page_count]
  const int* bias_tokens;   // [biases]
  const float* bias_values;
  const uint32_t* masks;  // [mask_count][vocabulary / 32, rounded up]
  float* scores;          // [rows][vocabulary], scratch
  Segment* segments;      // [rows][vocabulary / kSegmentTokens, rounded up], scratch
  int* tokens;            // [rows]
  int rows, vocabulary, text_slots, page_count, biases, mask_count;
  bool float32, bfloat16;
};

cudaError_t launch(const Problem& problem, const Device& device, cudaStream_t stream);

}  // namespace awq::sampling
