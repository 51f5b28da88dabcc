// From packed weights to the integer tensor cores' A fragments, and from their sums to floats.
#pragma once

#include "common/tokens.cuh"
#include "gemm/operands.cuh"
#include "integer/integer.h"

namespace awq::integer {

// A byte of a packed weight holds one input of a lane's two rows. Each format says how to part them.
struct Bytes {
  static constexpr int kBits = 8;
  static constexpr int kHalfFragments = 2;

  static __device__ __forceinline__ void unpack(uint32_t (&a)[4], const gemm::Codes<kWeightBits>& codes, int fragment) {
#pragma unroll
    for (int r = 0; r < 4; ++r) a[r] = (codes.words[2 * fragment + r / 2] >> r % 2 * 4) & kLowNibbleOfEachByte;
  }
};

struct Nibbles {
  static constexpr int kBits = 4;
  static constexpr int kHalfFragments = 1;

  static __device__ __forceinline__ void unpack(uint32_t (&a)[4], const gemm::Codes<kWeightBits>& codes, int) {
#pragma unroll
    for (int r = 0; r < 4; r += 2) {
      a[r] = low_nibbles(codes.words[r], codes.words[r + 1]);
      a[r + 1] = high_nibbles(codes.words[r], codes.words[r + 1]);
    }
  }
};

// The scales and zero points of a lane's two rows, in the subpanel that starts at output `first_row`.
class RowScales {
 public:
  __device__ __forceinline__ RowScales(const Problem& problem, int first_row, int lane) {
    const int panel = min(first_row / gemm::kPanelRows, problem.panels() - 1);  // any will do for sums that are dropped
    const char* subpanel = static_cast<const char*>(problem.weight) + int64_t(panel) * problem.k_tiles() * kPanelBytes +
                           first_row / gemm::kSubpanelRows % gemm::kSubpanelsPerPanel * kSubpanelBytes;
    const uint2 words = reinterpret_cast<const uint2*>(subpanel + kCodeBytes)[lane / 4];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t word = row ? words.y : words.x;
      zero_[row] = int(word & gemm::kZeroPointMask);
      scale_[row] = __uint_as_float(word & ~gemm::kZeroPointMask);
    }
  }

  // A subpanel's sums, whose tokens' scales start at `tokens`. The product is rounded before any bias joins it, so that
  // every kernel gives the same bits.
  template <int kBlocks>
  __device__ __forceinline__ void apply(float (&values)[kBlocks][4], const int (&sums)[kBlocks][4],
                                        const TokenScale* tokens, int lane) const {
    const TokenPair* pairs = reinterpret_cast<const TokenPair*>(tokens) + lane % 4;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const TokenPair pair = pairs[block * gemm::kBlockTokens / 2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const TokenScale& token = pair.tokens[i % 2];
        const int sum = sums[block][i] - zero_[i / 2] * token.code_sum;
        values[block][i] = __fmul_rn(float(sum) * token.scale, scale_[i / 2]);
      }
    }
  }

 private:
  struct alignas(kVectorBytes) TokenPair {
    TokenScale tokens[2];
  };

  int zero_[2];
  float scale_[2];
};

}  // namespace awq::integer
