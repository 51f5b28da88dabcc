// The online softmax, on the fragments of 16 rows. A lane has rows lane / 4 and lane / 4 + 8, and of each block of
// 8 columns it has 2 * (lane % 4) and the next.
#pragma once

#include "attention/work.cuh"
#include "common/warp.cuh"

namespace awq::attention {

constexpr int kTileRows = 16, kBlockColumns = 8, kStepDepth = 16;

// What to subtract before exp2. Where nothing has been seen, infinity less infinity would make a NaN.
__device__ __forceinline__ float reference_point(float maximum) {
  return maximum == negative_infinity() ? 0.f : maximum;
}

// What brings a score, capped or not, to log2 units.
__device__ __forceinline__ float score_to_log2(const Problem& problem) {
  return (problem.softcap > 0 ? problem.softcap : problem.scale) * kLog2E;
}

// Turns each score into tanh(score * scale). The hardware's tanh has too few bits for a cap of 50.
template <int kBlocks>
__device__ __forceinline__ void cap(float (&scores)[kBlocks][4], float scale) {
#pragma unroll
  for (int i = 0; i < kBlocks * 4; ++i) {
    float& score = scores[i / 4][i % 4];
    score = 1.f - __fdividef(2.f, exp2_fast(score * (2 * kLog2E * scale)) + 1.f);
  }
}

// `first_key` is that of this lane's first column.
template <int kBlocks>
__device__ __forceinline__ void mask(float (&scores)[kBlocks][4], int row, KeyRange visible, int first_key) {
  const int first = visible.first - first_key, end = visible.end - first_key;
#pragma unroll
  for (int i = 0; i < kBlocks * 2; ++i) {
    const int column = i / 2 * kBlockColumns + i % 2;
    if (column < first || column >= end) scores[i / 2][2 * row + i % 2] = negative_infinity();
  }
}

// A row's maximum is only its point of reference, so it moves only when a score passes it by this much, in log2 units.
// After the first piece that is rare, and the sums seldom need scaling.
constexpr float kHeadroom = 8;

template <int kHeadSize>
struct Softmax {
  static constexpr int kValueBlocks = kHeadSize / kBlockColumns;

  float weighted[kValueBlocks][4] = {};                           // sums of weight * value
  float maximum[2] = {negative_infinity(), negative_infinity()};  // of the scores, in log2 units
  float total[2] = {};                                            // of this lane's weights

  // Turns scores into weights, as A fragments, and brings the sums so far to the same scale. With `upper_only`, the
  // last 8 rows are known to be padding.
  template <typename T, int kBlocks>
  __device__ __forceinline__ void weigh(uint32_t (&weights)[kBlocks / 2][4], const float (&scores)[kBlocks][4],
                                        float to_log2, bool upper_only = false) {
    float shrink[2] = {1.f, 1.f};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (row == 1 && upper_only) break;
      float largest = negative_infinity();
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) largest = fmaxf(largest, fmaxf(scores[i][2 * row], scores[i][2 * row + 1]));
      largest = warp_max<4>(largest) * to_log2;
      largest = largest > maximum[row] + kHeadroom ? largest : maximum[row];
      const float reference = reference_point(largest);
      shrink[row] = exp2_fast(maximum[row] - reference);
      maximum[row] = largest;
      total[row] *= shrink[row];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const float first = exp2_fast(fmaf(scores[i][2 * row], to_log2, -reference));
        const float second = exp2_fast(fmaf(scores[i][2 * row + 1], to_log2, -reference));
        total[row] += first + second;
        weights[i / 2][i % 2 * 2 + row] = round_pair<T>(first, second);
      }
    }
    if (__any_sync(kAllLanes, shrink[0] != 1.f || shrink[1] != 1.f)) {
#pragma unroll
      for (int i = 0; i < kValueBlocks * 4; ++i) weighted[i / 4][i % 4] *= shrink[i % 4 / 2];
    }
  }

  __device__ __forceinline__ float row_total(int row) const { return warp_sum<4>(total[row]); }
};

// One over a row's total weight, with its head's sink. The weights are relative to `maximum`, and `head_index` is the
// row's place among all tokens' heads. A row that saw no key gives zeros, and so does a sink whose weight overflows.
__device__ __forceinline__ float inverse_total(const Problem& problem, uint32_t head_index, float maximum,
                                               float total) {
  if (problem.sinks) total += exp2_fast(problem.sinks[head_index % problem.heads] * kLog2E - reference_point(maximum));
  return total == 0.f ? 0.f : 1.f / total;
}

}  // namespace awq::attention
