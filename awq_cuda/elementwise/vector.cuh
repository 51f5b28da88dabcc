// Eight 16-bit values in memory, as floats in registers.
#pragma once

#include "common/numeric.cuh"

namespace awq::elementwise {

struct Vector {
  float values[kVectorValues];
};

template <typename T>
__device__ __forceinline__ Vector widen(uint4 bits) {
  Vector vector;
#pragma unroll
  for (int i = 0; i < kVectorValues; ++i) vector.values[i] = Pair<T>::widen(reinterpret_cast<const T*>(&bits)[i]);
  return vector;
}

template <typename T>
__device__ __forceinline__ uint4 narrow(const Vector& vector) {
  const auto pair = [&](int i) { return round_pair<T>(vector.values[i], vector.values[i + 1]); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

}  // namespace awq::elementwise
