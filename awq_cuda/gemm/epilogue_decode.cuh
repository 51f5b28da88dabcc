// The epilogue of the decode matmul on Hopper, with the fusions of fused.h.
#pragma once

#include "elementwise/activation.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/fused.h"

namespace awq::gemm {

// What a block's warps work out together before their mainloop, in shared memory.
template <int kMostWarps>
struct NormNotes {
  float factors[kMaxFusedTokens];  // of x's tokens
  float largest[kMostWarps];       // of each warp's share of y's norm weight

  __device__ __forceinline__ void find_largest(const FusedProblem& problem, int warp, int warps, int lane) {
    float own = 0;
#pragma unroll 4
    for (int i = warp * kWarpSize + lane; i < problem.outputs / 4; i += warps * kWarpSize) {
      const float4 four = __ldcg(reinterpret_cast<const float4*>(problem.norm) + i);
      own = fmaxf(fmaxf(own, fmaxf(fabsf(four.x), fabsf(four.y))), fmaxf(fabsf(four.z), fabsf(four.w)));
    }
    own = warp_max(own);
    if (lane == 0) largest[warp] = own;
  }

  __device__ __forceinline__ float weight_scale(int warps) const {
    float all = 0;
#pragma unroll
    for (int warp = 0; warp < kMostWarps; ++warp) all = fmaxf(all, warp < warps ? largest[warp] : 0.f);
    return all > 0 ? reciprocal_fast(all) : 1.f;
  }

  // Half a warp takes a token.
  __device__ __forceinline__ void find_factors(const FusedProblem& problem, int warp, int warps, int lane) {
    constexpr int kLanes = kWarpSize / 2, kAtOnce = 4;
    const int vectors = problem.inputs / kSubpanelRows / 4;
#pragma unroll 1
    for (int first = 2 * warp; first < problem.tokens; first += 2 * warps) {
      const int token = first + lane / kLanes, end = token < problem.tokens ? vectors : 0;
      const uint4* const squares = reinterpret_cast<const uint4*>(problem.x_squares) + token * vectors;
      float sum[4] = {};
#pragma unroll 1
      for (int v = lane % kLanes; v < end; v += kAtOnce * kLanes) {
        uint4 parts[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) parts[i] = load_if(v + i * kLanes < end, squares + v + i * kLanes);
#pragma unroll
        for (const uint4& part : parts) add_partial_sums(sum, bit_cast<float4>(part));
      }
      const float total = warp_sum<kLanes>(sum[0] + sum[1] + (sum[2] + sum[3]));
      if (lane % kLanes == 0) factors[token] = rsqrtf(total);
    }
  }
};

// One lane's two outputs, in the subpanel that starts at `first_row`. As in an accumulator, sums[i] and sums[2 + i] are
// those of its i-th token in a block.
template <typename T>
class DecodeEpilogue {
 public:
  __device__ __forceinline__ DecodeEpilogue(const FusedProblem& problem, int first_row, int lane)
      : problem_(problem), row_(first_row + lane / 4 * 2), lane_(lane) {}

  // Brings the constants as far as L1, while the mainloop runs.
  __device__ __forceinline__ void prefetch_constants() const {
    if (problem_.bias && has_row()) prefetch_to_l1(bias(0)), prefetch_to_l1(bias(up_offset()));
    if (problem_.residual) prefetch_to_l1(problem_.norm + row_);
  }

  __device__ __forceinline__ void load_constants() {
    const auto both = [](const T* pair) { return float2{Pair<T>::widen(pair[0]), Pair<T>::widen(pair[1])}; };
    if (problem_.bias && has_row()) bias_ = both(bias(0)), up_bias_ = both(bias(up_offset()));
    if (problem_.residual) norm_ = *reinterpret_cast<const float2*>(problem_.norm + row_);
  }

  __device__ __forceinline__ void load_residual(int block, float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t pair = is_inside(block, i) ? *pair_in(problem_.residual, problem_.outputs, block, i) : 0;
      sums[i] = widen_pair<T>(pair).x, sums[2 + i] = widen_pair<T>(pair).y;
    }
  }

  // `factors` are the tokens', or null.
  __device__ __forceinline__ void store(int block, const float (&sums)[4], const float* factors) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) put(problem_.y, problem_.outputs, block, i, result(sums, bias_, factors, block, i));
  }

  __device__ __forceinline__ void store_gated(int block, const float (&gates)[4], const float (&ups)[4],
                                              const float* factors) const {
    const auto activated = [&](float gate) { return elementwise::activate(gate, problem_.activation); };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 gate = result(gates, bias_, factors, block, i), up = result(ups, up_bias_, factors, block, i);
      put(problem_.y, up_offset(), block, i, {activated(gate.x) * up.x, activated(gate.y) * up.y});
    }
  }

  // The sums hold the old residual too. `scale` is that of the norm's weight.
  __device__ __forceinline__ void store_normed(int block, const float (&sums)[4], float scale) const {
    const float to_mean = __fdividef(scale * scale, problem_.outputs);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 sum = result(sums, bias_, nullptr, block, i), kept = widen_pair<T>(round_pair<T>(sum.x, sum.y));
      put(problem_.residual, problem_.outputs, block, i, sum);
      put(problem_.y, problem_.outputs, block, i, {kept.x * (norm_.x * scale), kept.y * (norm_.y * scale)});
      float squares = kept.x * kept.x + kept.y * kept.y + 2 * problem_.eps;
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2)
        squares += __shfl_xor_sync(kAllLanes, squares, distance);
      if (lane_ < 4 && is_inside(block, i)) {
        problem_.y_squares[(token(block, i) * problem_.outputs + row_) / kSubpanelRows] = squares * to_mean;
      }
    }
  }

 private:
  __device__ __forceinline__ int up_offset() const { return problem_.gated ? problem_.outputs / 2 : 0; }
  __device__ __forceinline__ int token(int block, int i) const { return block * kBlockTokens + lane_ % 4 * 2 + i; }
  __device__ __forceinline__ bool has_row() const { return row_ < problem_.outputs; }
  __device__ __forceinline__ bool is_inside(int block, int i) const {
    return has_row() && token(block, i) < problem_.tokens;
  }
  __device__ __forceinline__ const T* bias(int offset) const {
    return static_cast<const T*>(problem_.bias) + row_ + offset;
  }

  __device__ __forceinline__ float2 result(const float (&sums)[4], float2 bias, const float* factors, int block,
                                           int i) const {
    const float factor = factors && token(block, i) < problem_.tokens ? factors[token(block, i)] : 1.f;
    return {fmaf(sums[i], factor, bias.x), fmaf(sums[2 + i], factor, bias.y)};
  }

  __device__ __forceinline__ uint32_t* pair_in(void* matrix, int columns, int block, int i) const {
    return reinterpret_cast<uint32_t*>(static_cast<T*>(matrix) + (token(block, i) * columns + row_));
  }

  __device__ __forceinline__ void put(void* matrix, int columns, int block, int i, float2 pair) const {
    if (is_inside(block, i)) *pair_in(matrix, columns, block, i) = round_pair<T>(pair.x, pair.y);
  }

  const FusedProblem& problem_;
  const int row_, lane_;
  float2 bias_ = {0.f, 0.f}, up_bias_ = {0.f, 0.f}, norm_ = {0.f, 0.f};
};

}  // namespace awq::gemm
