// The router: its logits for a few tokens, and the choice of experts from logits.
#include "common/launch.cuh"
#include "common/warp.cuh"
#include "elementwise/vector.cuh"
#include "moe/moe.h"

namespace awq::moe {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;

// A block takes one expert of one token. It is small, so that it can wait beside a matmul with its weights in L2.
template <typename T>
__global__ void __launch_bounds__(kThreads) router_logits(const __grid_constant__ Logits problem) {
  constexpr int kAtOnce = 4;  // vectors whose reads a thread has in flight together
  extern __shared__ float warp_logits[];
  const int vectors = problem.features / kVectorValues;
  const uint4* router = static_cast<const uint4*>(problem.router) + int64_t(blockIdx.x) * vectors;
  const uint4* x = static_cast<const uint4*>(problem.x) + int64_t(blockIdx.y) * vectors;
  let_next_kernel_start();
  for (int v = threadIdx.x; v < vectors && blockIdx.y == 0; v += kThreads) prefetch(router + v);
  wait_for_previous_kernel();

  float sums[kAtOnce] = {};
#pragma unroll 1
  for (int first = threadIdx.x; first < vectors; first += kAtOnce * kThreads) {
    uint4 weights[kAtOnce], inputs[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int v = first + i * kThreads;
      weights[i] = load_if(v < vectors, router + v), inputs[i] = load_if(v < vectors, x + v);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const elementwise::Vector a = elementwise::widen<T>(weights[i]), b = elementwise::widen<T>(inputs[i]);
#pragma unroll
      for (int j = 0; j < kVectorValues; ++j) sums[i] = fmaf(a.values[j], b.values[j], sums[i]);
    }
  }
  const float sum = warp_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
  if (threadIdx.x % kWarpSize == 0) warp_logits[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  float logit = problem.bias ? Pair<T>::widen(static_cast<const T*>(problem.bias)[blockIdx.x]) : 0.f;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) logit += warp_logits[warp];
  static_cast<uint16_t*>(problem.logits)[blockIdx.y * problem.experts + blockIdx.x] =
      uint16_t(round_pair<T>(logit, 0.f));
}

// A 16-bit logit and its expert in one word, which is the larger for the better choice. No key is 0.
template <typename T>
struct Key {
  static constexpr uint32_t kSign = 0x8000, kHalfWord = 0xFFFF;

  static __device__ __forceinline__ uint32_t of(uint32_t logit, int expert) {
    const uint32_t rising = logit > kSign ? logit ^ kHalfWord : logit | kSign;  // -0 ties with 0
    return rising << 16 | (kHalfWord - expert);
  }
  static __device__ __forceinline__ int expert(uint32_t key) { return kHalfWord - (key & kHalfWord); }
  static __device__ __forceinline__ float logit(uint32_t key) {
    const uint32_t rising = key >> 16;
    return Pair<T>::widen(bit_cast<T>(uint16_t(rising ^ (rising & kSign ? kSign : kHalfWord))));
  }
};

// A warp takes one token, and lane j keeps its j-th choice.
template <typename T, int kLaneExperts>
__global__ void __launch_bounds__(kThreads) choose_experts(const __grid_constant__ Choice problem) {
  const int token = blockIdx.x * kWarps + threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token >= problem.tokens) return;

  const uint16_t* logits = static_cast<const uint16_t*>(problem.logits) + int64_t(token) * problem.experts;
  uint32_t keys[kLaneExperts];
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    const int expert = i * kWarpSize + lane;
    keys[i] = expert < problem.experts ? Key<T>::of(logits[expert], expert) : 0;
  }
  uint32_t own = 0, last = 0;  // less 1, the first bound wraps around to the largest
  for (int choice = 0; choice < problem.chosen; ++choice) {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t key : keys) best = max(best, key <= last - 1 ? key : 0);
    last = warp_max_unsigned(best);
    if (lane == choice) own = last;
  }

  const float largest = Key<T>::logit(__shfl_sync(kAllLanes, own, 0));
  const auto odds = [&](uint32_t key) { return key ? expf(Key<T>::logit(key) - largest) : 0.f; };
  float total = problem.normalize ? odds(own) : 0.f;
  if (!problem.normalize) {
#pragma unroll
    for (const uint32_t key : keys) total += odds(key);
  }
  total = warp_sum(total);
  if (lane >= problem.chosen) return;
  const int64_t slot = int64_t(token) * problem.chosen + lane;
  problem.indices[slot] = Key<T>::expert(own);
  problem.weights[slot] = odds(own) / total;
}

}  // namespace

cudaError_t launch(const Logits& logits, const Device& device, cudaStream_t stream) {
  const Launch launch(device, dim3(logits.experts, logits.tokens), kThreads, kWarps * sizeof(float), stream);
  return with_type(logits.bfloat16, [&](auto type) { return launch.run<router_logits<decltype(type)>>(logits); });
}

cudaError_t launch(const Choice& choice, const Device& device, cudaStream_t stream) {
  constexpr int kFewExperts = 128;
  const Launch launch(device, dim3(ceil_div(choice.tokens, kWarps)), kThreads, 0, stream);
  return with_type(choice.bfloat16, [&](auto type) {
    using T = decltype(type);
    return choice.experts <= kFewExperts ? launch.run<choose_experts<T, kFewExperts / kWarpSize>>(choice)
                                         : launch.run<choose_experts<T, kMaxExperts / kWarpSize>>(choice);
  });
}

}  // namespace awq::moe
