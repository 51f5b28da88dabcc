// One warp's strip of a transformed token: 16 rows, held as the sums of mma.sync.
#pragma once

#include "common/tokens.cuh"
#include "common/warp.cuh"
#include "transform/transform.h"

namespace awq::transform {

// Rounds without a conversion, which has a quarter of the rate: adding kBias leaves the code in the lowest byte.
class Rounding {
 public:
  __device__ __forceinline__ Rounding(float step, int highest_code)
      : step_(step), inverse_(step > 0 ? 1 / step : 0), highest_(float(highest_code)) {}

  __device__ __forceinline__ float value(float x) const { return (biased(x) - kBias) * step_; }

  __device__ __forceinline__ uint32_t codes(float a, float b, float c, float d) const {
    constexpr uint32_t kLowestBytes = 0x0040, kLowHalves = 0x5410;
    const auto pair = [&](float low, float high) {
      return __byte_perm(__float_as_uint(biased(low)), __float_as_uint(biased(high)), kLowestBytes);
    };
    return __byte_perm(pair(a, b), pair(c, d), kLowHalves);
  }

 private:
  static constexpr float kBias = 3 << 22;

  __device__ __forceinline__ float biased(float x) const {
    return fminf(fmaxf(x * inverse_, -highest_ - 1), highest_) + kBias;
  }

  float step_, inverse_, highest_;
};

template <typename T, int kColumns>
class Strip {
 public:
  static constexpr int kRowBytes = row_bytes(kColumns);

  // `left` is this strip's 16 rows of that factor, in shared or global memory.
  __device__ __forceinline__ Strip(const char* left, int rows, SharedAddress token, SharedAddress right, int lane)
      : lane_(lane) {
    uint32_t mixed[kTiles][4];
    mix_rows(mixed, left, rows, token);
    mix_columns(mixed, right);
  }

  // The bits of the warp's largest magnitude. Compared as integers, a NaN is the largest.
  __device__ __forceinline__ uint32_t peak() const {
    uint32_t peak = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) peak = max(peak, __float_as_uint(sums_[block][i]) & INT32_MAX);
    }
    return warp_max_unsigned(peak);
  }

  // Writes `map` of each value to the 16 rows at `rows`.
  template <typename Map>
  __device__ __forceinline__ void store_values(SharedAddress rows, Map map) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        store_shared(word(rows, i, block), round_pair<T>(map(sums_[block][i]), map(sums_[block][i + 1])));
      }
    }
  }

  // Writes bytes of codes to the start of each row, and returns the warp's sum of them.
  __device__ __forceinline__ int store_codes(SharedAddress rows, const Rounding& rounding) const {
    constexpr int kFourOnes = 0x01010101;
    int sum = 0;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float (&low)[4] = sums_[2 * tile], (&high)[4] = sums_[2 * tile + 1];
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const uint32_t codes = rounding.codes(low[i], high[i], low[i + 1], high[i + 1]);
        store_shared(word(rows, i, tile), codes);
        sum = __dp4a(int(codes), kFourOnes, sum);
      }
    }
    return int(warp_sum(float(sum)));  // exact, being far below 2^24
  }

 private:
  static constexpr int kTiles = kColumns / kTile, kBlocks = 2 * kTiles;  // a block is 8 columns
  static constexpr int kTileBytes = kTile * kValueBytes;

  // This lane's word in a vector of the row that holds its sums i and i + 1.
  __device__ __forceinline__ SharedAddress word(SharedAddress rows, int i, int vector) const {
    return rows + (i / 2 * 8 + lane_ / 4) * kRowBytes + vector * kVectorBytes + lane_ % 4 * 4;
  }

  // left * X. Two blocks of sums, once rounded, are an A fragment of the next product.
  __device__ __forceinline__ void mix_rows(uint32_t (&mixed)[kTiles][4], const char* left, int rows,
                                           SharedAddress token) const {
    const int stride = row_bytes(rows);
    left += lane_ / 4 * stride + lane_ % 4 * 4;
    token += lane_ % kTile * kRowBytes + lane_ / kTile * kVectorBytes;
    float sums[kBlocks][4] = {};
#pragma unroll 1
    for (int row = 0; row < rows; row += kTile, left += kTileBytes, token += kTile * kRowBytes) {
      uint32_t a[4], b[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        a[r] = *reinterpret_cast<const uint32_t*>(left + r % 2 * 8 * stride + r / 2 * kVectorBytes);
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        load_transposed_matrices(b, token + tile * kTileBytes);
        mma<T>(sums[2 * tile], a, b[0], b[1]);
        mma<T>(sums[2 * tile + 1], a, b[2], b[3]);
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const float (&block)[4] = sums[2 * tile + r / 2];
        mixed[tile][r] = round_pair<T>(block[r % 2 * 2], block[r % 2 * 2 + 1]);
      }
    }
  }

  __device__ __forceinline__ void mix_columns(const uint32_t (&mixed)[kTiles][4], SharedAddress right) {
    right += (lane_ / kTile * 8 + lane_ % 8) * kRowBytes + lane_ / 8 % 2 * kVectorBytes;
#pragma unroll
    for (int step = 0; step < kTiles; ++step) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        uint32_t b[4];
        load_matrices(b, right + tile * kTile * kRowBytes + step * kTileBytes);
        mma<T>(sums_[2 * tile], mixed[step], b[0], b[1]);
        mma<T>(sums_[2 * tile + 1], mixed[step], b[2], b[3]);
      }
    }
  }

  const int lane_;
  float sums_[kBlocks][4] = {};
};

}  // namespace awq::transform
