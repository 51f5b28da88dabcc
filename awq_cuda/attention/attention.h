// Attention over packed sequences. A sequence's queries stand at the positions of its last keys.
#pragma once

#include "../../awq_common/pages.h"
#include "common/cache.h"
#include "common/device.h"

namespace awq::attention {

constexpr int kMaxHeadSize = 256;
constexpr int kMaxSplits = 32;

// Every head of q, the keys, the values and the output starts on a 16-byte boundary.
struct Problem {
  const uint16_t* q;  // [tokens][heads][head_size]
  uint16_t* out;      // the same
  Cache keys, values;
  Cache key_grids, value_grids;  // unless `bits` is 16
  const int* query_starts;       // [sequences + 1]
  const int *key_starts, *key_lengths;
  const int* pages;    // [page_count], or null; with them, `key_starts` are virtual slots at which pages start
  const float* sinks;  // [heads], or null: one more score in each softmax, which has no value
  float* partial;      // with splits: outputs [tokens][heads][splits][head_size], then their log2 weights
  int tokens, sequences, heads, key_heads, head_size, cache_slots;
  int bits;  // 16; or 8 or 4, with heads of a multiple of 32
  int page_count;
  int max_queries;  // chooses the kernel; a longer sequence is still right
  int window;       // or 0
  int splits;       // blocks that divide a sequence's keys; from `choose_splits`
  float scale, softcap;
  bool causal, bfloat16;

  AWQ_HOST_DEVICE int group() const { return heads / key_heads; }
  AWQ_HOST_DEVICE int virtual_slots() const { return pages ? page_count * kPageSlots : cache_slots; }
  AWQ_HOST_DEVICE float* log_weights() const { return partial + int64_t(tokens) * heads * splits * head_size; }
};

// rotated_q = H(q * key_scales). H((k - key_offsets) / key_scales) and v go to the cache. See `rotate` for H.
struct Append {
  const void *q, *k, *v;                  // [tokens][heads or key_heads][head_size]
  const int* slots;                       // [tokens]; one outside the cache is not written
  const float *key_offsets, *key_scales;  // [key_heads][head_size]
  uint16_t* rotated_q;
  Cache keys, values, key_grids, value_grids;
  int tokens, heads, key_heads, head_size, cache_slots, bits;
  bool bfloat16;
};

cudaError_t launch(const Append& append, const Device& device, cudaStream_t stream);

// Depends on the sizes of the tensors, not on the lengths in them, so one CUDA graph serves every step.
int choose_splits(const Problem& problem, const Device& device);

cudaError_t launch(const Problem& problem, const Device& device, cudaStream_t stream);

}  // namespace awq::attention
