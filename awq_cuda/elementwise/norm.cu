// RMSNorm with the residual add. A block takes one token, and holds its row in registers.
#include "common/launch.cuh"
#include "common/warp.cuh"
#include "elementwise/elementwise.h"
#include "elementwise/vector.cuh"

namespace awq::elementwise {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kPassFeatures = kThreads * kVectorValues;

__device__ __forceinline__ float block_sum(float value) {
  extern __shared__ float warp_sums[];
  value = warp_sum(value);
  if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) total += warp_sums[warp];
  return total;
}

template <typename T>
__device__ __forceinline__ Vector load_weights(const Norm& norm, int v) {
  if (!norm.wide_weight) return widen<T>(static_cast<const uint4*>(norm.weight)[v]);
  const float4* const wide = static_cast<const float4*>(norm.weight) + 2 * v;
  const float4 low = wide[0], high = wide[1];
  return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

template <typename T, int kPasses>
__global__ void __launch_bounds__(kThreads) rms_norm(const __grid_constant__ Norm norm) {
  const int vectors = norm.features / kVectorValues;
  const int64_t row = int64_t(blockIdx.x) * vectors;
  let_next_kernel_start();
  for (int v = threadIdx.x; v < vectors && blockIdx.x == 0; v += kThreads) {
    prefetch(static_cast<const uint4*>(norm.weight) + (v << norm.wide_weight));
  }
  wait_for_previous_kernel();

  uint4 held[kPasses], added[kPasses];
  const uint4* residual = static_cast<const uint4*>(norm.residual);
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int v = pass * kThreads + threadIdx.x;
    held[pass] = v < vectors ? static_cast<const uint4*>(norm.x)[row + v] : uint4{};
    added[pass] = v < vectors && residual ? residual[row + v] : uint4{};
  }

  float squares = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int v = pass * kThreads + threadIdx.x;
    if (v < vectors && residual) {
      Vector sum = widen<T>(held[pass]);
      const Vector other = widen<T>(added[pass]);
#pragma unroll
      for (int i = 0; i < kVectorValues; ++i) sum.values[i] += other.values[i];
      static_cast<uint4*>(norm.sum)[row + v] = held[pass] = narrow<T>(sum);
    }
    const Vector vector = widen<T>(held[pass]);
#pragma unroll
    for (const float value : vector.values) squares = fmaf(value, value, squares);
  }
  const float scale = rsqrtf(block_sum(squares) / norm.features + norm.eps);

#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int v = pass * kThreads + threadIdx.x;
    if (v >= vectors) continue;
    const Vector weights = load_weights<T>(norm, v);
    Vector vector = widen<T>(held[pass]);
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) vector.values[i] *= scale * weights.values[i];
    static_cast<uint4*>(norm.y)[row + v] = narrow<T>(vector);
  }
}

}  // namespace

cudaError_t launch(const Norm& norm, const Device& device, cudaStream_t stream) {
  constexpr int kFewPasses = 2, kMostPasses = kMaxNormFeatures / kPassFeatures;
  const Launch launch(device, dim3(norm.tokens), kThreads, kWarps * sizeof(float), stream);
  return with_type(norm.bfloat16, [&](auto type) {
    using T = decltype(type);
    if (norm.features <= kFewPasses * kPassFeatures) return launch.run<rms_norm<T, kFewPasses>>(norm);
    return launch.run<rms_norm<T, kMostPasses>>(norm);
  });
}

}  // namespace awq::elementwise
