// How a token and the factors lie in shared memory, for ldmatrix and wgmma alike.
#pragma once

#include "common/warp.cuh"
#include "transform/transform.h"

namespace awq::transform {

constexpr int kLineBytes = 128, kLineValues = kLineBytes / kValueBytes;

// A row-major matrix of 16-bit values, cut into blocks of columns whose rows are at most a 128-byte line. Each line's
// vectors are swizzled by its number, so that a column of eight is in all banks. wgmma needs blocks on 1024-byte
// boundaries.
template <int kWidth>
struct SwizzledMatrix {
  static constexpr unsigned kRowBytes = (kWidth < kLineValues ? kWidth : kLineValues) * kValueBytes;
  static constexpr unsigned kRowVectors = kRowBytes / kVectorBytes;

  SharedAddress start;
  int rows;  // in whole tiles

  __device__ __forceinline__ int block_bytes() const { return rows * kRowBytes; }

  // The part from a row on. The swizzle repeats after eight.
  __device__ __forceinline__ SwizzledMatrix from(int row) const { return {start + row * kRowBytes, rows}; }

  __device__ __forceinline__ SharedAddress at(unsigned row, unsigned vector) const {
    const unsigned swizzled = (vector ^ row * kRowBytes / kLineBytes) % kRowVectors;
    return start + vector / kRowVectors * block_bytes() + (row * kRowBytes + swizzled * kVectorBytes);
  }
};

using LeftMatrix = SwizzledMatrix<kLineValues>;

}  // namespace awq::transform
