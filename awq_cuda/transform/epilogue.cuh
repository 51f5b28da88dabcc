// The transform's epilogue: from a warp tile's sums, 16 rows of a token, straight to global memory.
//
// The tensor cores leave a lane two columns in every eight. The right factor's rows are held in such an order that
// those are neighbours in the result, so each lane writes whole vectors.
#pragma once

#include "common/tokens.cuh"
#include "transform/products.cuh"

namespace awq::transform {

// Two multiply-adds, with no conversion or comparison: the first clamps by saturating, and the second adds kBias,
// which leaves the code in the lowest byte.
class Rounding {
 public:
  __device__ __forceinline__ Rounding(float scale, int highest_code)
      : scale_(scale), range_(float(2 * highest_code + 1)), gain_(scale > 0 ? 1 / (scale * range_) : 0),
        zero_(float(highest_code + 1) * reciprocal_fast(range_)), lowest_(kBias - float(highest_code + 1)) {}

  __device__ __forceinline__ float value(float x) const { return (biased(x) - kBias) * scale_; }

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
    return fmaf(__saturatef(fmaf(x, gain_, zero_)), range_, lowest_);
  }

  float scale_, range_, gain_, zero_, lowest_;
};

template <int kColumns>
class Epilogue {
 public:
  // Which row of the right factor is to be held as row `n`.
  static __device__ __forceinline__ int column_of(unsigned n, Result result) {
    if (result == Result::kNibbles) return n;
    if (result != Result::kBytes) return 2 * place<kBlocks>(n / 8, n % 8 / 2) + n % 2;
    const int word = place<kTiles>(n / kTile, n % 8 / 2);
    return word / 4 * kTile + n / 8 % 2 * 8 + word % 4 * 2 + n % 2;
  }

  // The warp tile starts at `first_row` of all tokens' rows, and its token has `rows` from there on.
  __device__ __forceinline__ Epilogue(const Sums<kColumns>& sums, void* y, int64_t first_row, int rows, unsigned lane)
      : sums_(sums), y_(static_cast<uint32_t*>(y)), row_(first_row + lane / 4), rows_left_(rows - int(lane / 4)),
        lane_(lane) {}

  // The bits of the warp's largest magnitude. fmaxf drops a NaN unless there is nothing else, but a row with one has
  // no finite value. Compared as integers, a NaN is the largest.
  __device__ __forceinline__ uint32_t peak() const {
    uint32_t peak = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float of_row = sums_[0][2 * half];
#pragma unroll
      for (int i = 1; i < 2 * kBlocks; ++i) of_row = fmaxf(fabsf(of_row), fabsf(sums_[i / 2][2 * half + i % 2]));
      if (has(half)) peak = max(peak, __float_as_uint(of_row));
    }
    return warp_max_unsigned(peak);
  }

  // Writes `map` of each value.
  template <typename T, typename Map>
  __device__ __forceinline__ void store_values(Map map) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[kBlocks];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        words[block] = round_pair<T>(map(sums_[block][2 * half]), map(sums_[block][2 * half + 1]));
      }
      store_row(words, half);
    }
  }

  // Writes bytes or nibbles, and returns the warp's sum of them.
  __device__ __forceinline__ int store_codes(const Rounding& rounding, bool nibbles) const {
    constexpr int kFourOnes = 0x01010101;
    int sum = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const float *low = sums_[2 * tile] + 2 * half, *high = sums_[2 * tile + 1] + 2 * half;
        words[tile] = rounding.codes(low[0], high[0], low[1], high[1]);
        sum = __dp4a(int(words[tile]), has(half) ? kFourOnes : 0, sum);
      }
      nibbles ? store_nibbles(words, half) : store_row(words, half);
    }
    return warp_sum_integer(sum);
  }

 private:
  static constexpr int kTiles = kColumns / kTile, kBlocks = 2 * kTiles;  // a block is 8 columns
  static constexpr int kRowLanes = 4;

  // How many words a lane writes at once, if it has `words` of a row.
  static AWQ_HOST_DEVICE constexpr int run(int words) { return words < 4 ? words : 4; }

  // Where in its row a lane's word goes.
  template <int kWords>
  static __device__ __forceinline__ int place(unsigned word, int row_lane) {
    constexpr int kRun = run(kWords);
    return (word / kRun * kRowLanes + row_lane) * kRun + word % kRun;
  }

  // A lane has a row in each half of the warp tile.
  __device__ __forceinline__ bool has(int half) const { return 8 * half < rows_left_; }

  template <int kWords>
  __device__ __forceinline__ void store_row(const uint32_t (&words)[kWords], int half) const {
    constexpr int kRun = run(kWords);
    using Run = std::conditional_t<kRun == 4, uint4, std::conditional_t<kRun == 2, uint2, uint32_t>>;
    uint32_t* row = y_ + (row_ + 8 * half) * kRowLanes * kWords;
#pragma unroll
    for (int word = 0; word < kWords; word += kRun) {
      Run* to = reinterpret_cast<Run*>(row + place<kWords>(word, lane_ % kRowLanes));
      if (has(half)) *to = reinterpret_cast<const Run&>(words[word]);
    }
  }

  // A word of nibbles takes its bytes from two tiles, which with 16 columns are in two rows.
  __device__ __forceinline__ void store_nibbles(const uint32_t (&words)[kTiles], int half) const {
    uint32_t* to = y_ + (row_ + 8 * half) * kTiles / 2 * kRowLanes + lane_ % kRowLanes;
    if constexpr (kTiles == 1) {
      const uint32_t next_row = __shfl_down_sync(kAllLanes, words[0], kRowLanes);
      if (has(half) && row_ % 2 == 0) *to = low_nibbles(words[0], next_row);
    } else {
#pragma unroll
      for (int tile = 0; tile < kTiles; tile += 2) {
        if (has(half)) to[tile / 2 * kRowLanes] = low_nibbles(words[tile], words[tile + 1]);
      }
    }
  }

  const Sums<kColumns>& sums_;
  uint32_t* const y_;
  const int64_t row_;
  const int rows_left_;
  const unsigned lane_;
};

}  // namespace awq::transform
