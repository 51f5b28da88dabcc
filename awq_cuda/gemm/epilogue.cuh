// The epilogue: adds the bias to the accumulators, rounds them, and stores them from registers to y.
#pragma once

#include "common/warp.cuh"
#include "gemm/w4a16.h"

namespace awq::gemm {

// One lane's two columns of y, in the subpanel that starts at output `first_row`. Eight lanes fill a 32-byte sector.
template <typename T>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const Problem& problem, int first_row, int first_token, int lane)
      : stride_(problem.outputs) {
    const int row = first_row + lane / 4 * 2, token = first_token + lane % 4 * 2;
    tokens_left_ = row < problem.outputs ? problem.tokens - token : 0;
    y_ = static_cast<T*>(problem.y) + int64_t(token) * stride_ + row;
    if (problem.bias && row < problem.outputs) {
      const T* bias = static_cast<const T*>(problem.bias) + row;
      bias_ = {Pair<T>::widen(bias[0]), Pair<T>::widen(bias[1])};
    }
  }

  // The two columns for the first or second of this lane's tokens in a block.
  __device__ __forceinline__ uint32_t rounded(const float (&sums)[4], int token) const {
    return round_pair<T>(sums[token] + bias_.x, sums[2 + token] + bias_.y);
  }

  __device__ __forceinline__ void store(int block, const float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = block * kBlockTokens + i;
      if (token < tokens_left_) *reinterpret_cast<uint32_t*>(y_ + int64_t(token) * stride_) = rounded(sums, i);
    }
  }

  template <int kBlocks>
  __device__ __forceinline__ void store(const float (&sums)[kBlocks][4]) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) store(block, sums[block]);
  }

 private:
  T* y_;
  int stride_, tokens_left_;
  float2 bias_ = {0.f, 0.f};
};

__device__ __forceinline__ void store_partial_sums(SharedAddress address, const float (&sums)[4]) {
  store_shared(address, bit_cast<uint4>(make_float4(sums[0], sums[1], sums[2], sums[3])));
}

__device__ __forceinline__ float4 load_partial_sums(SharedAddress address) {
  return bit_cast<float4>(load_shared_uint4(address));
}

__device__ __forceinline__ void add_partial_sums(float (&sums)[4], float4 part) {
  sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
}

}  // namespace awq::gemm
