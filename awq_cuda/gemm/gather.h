// An embedding: rows of a quantized weight, dequantized.
#pragma once

#include "common/device.h"

namespace awq::gemm {

struct Gather {
  const int64_t* rows;  // [tokens]; one that the weight doesn't have gives NaN
  const void* weight;   // see layout.h
  void* y;              // [tokens][inputs]
  int tokens, outputs, inputs;
  int bits, group;  // see Packing
  bool bfloat16;
};

cudaError_t launch(const Gather& gather, const Device& device, cudaStream_t stream);

}  // namespace awq::gemm
