// The kernels between a decoder's matmuls. Values are fp16 or bf16 in memory, and fp32 in between.
#pragma once

#include "common/cache.h"
#include "common/device.h"

namespace awq::elementwise {

constexpr int kMaxNormFeatures = 16384;
constexpr int kMaxRotaryHeadSize = 256;

// Rows of `features` values, a multiple of 8; all pointers are 16-byte aligned.
struct Norm {
  const void* x;
  const void* residual;  // or null; the sum of x and this is what is normalized
  void* sum;             // with a residual, whose place it may take
  const void* weight;    // fp32, or of x's type
  void* y;
  int tokens, features;
  float eps;
  bool wide_weight, bfloat16;
};

enum class Activation { kSilu, kGeluTanh, kClampedSwiglu, kRelu2 };  // only experts have the last two

struct Gate {
  const void* gate_up;  // [tokens][2][features], 16-byte aligned, with features a multiple of 8
  void* y;              // [tokens][features]
  int tokens, features;
  Activation activation;
  bool bfloat16;
};

struct Rotary {
  const void* qkv;  // [tokens][heads + 2 * key_heads][head_size]
  const int *positions, *slots;
  const float* cos_sin;                // [table_rows][rotated / 2 cosines, then the sines]
  const float *query_norm, *key_norm;  // [head_size], or null
  void* q;                             // [tokens][heads][head_size]
  Cache keys, values;
  int tokens, heads, key_heads, head_size, rotated, table_rows, cache_slots;
  float eps;
  bool interleaved, bfloat16;
};

cudaError_t launch(const Norm& norm, const Device& device, cudaStream_t stream);
cudaError_t launch(const Gate& gate, const Device& device, cudaStream_t stream);
cudaError_t launch(const Rotary& rotary, const Device& device, cudaStream_t stream);

}  // namespace awq::elementwise
