// fp16 and bf16 values in pairs, held as the 32-bit registers that tensor-core instructions take.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "common/integers.h"

namespace awq {

using bfloat16 = __nv_bfloat16;

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, half>;

// Whether the architecture being compiled has tensor cores for T.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
template <typename T>
constexpr bool kHasTensorCores = kIsHalf<T>;
#else
template <typename T>
constexpr bool kHasTensorCores = true;
#endif

template <typename To, typename From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  return reinterpret_cast<const To&>(from);
}

template <typename T>
struct Pair;

template <>
struct Pair<half> {
  using Type = half2;
  static __device__ __forceinline__ Type round(float low, float high) { return __floats2half2_rn(low, high); }
  static __device__ __forceinline__ float widen(half value) { return __half2float(value); }
};

template <>
struct Pair<bfloat16> {
  using Type = __nv_bfloat162;
  static __device__ __forceinline__ Type round(float low, float high) { return __floats2bfloat162_rn(low, high); }
  static __device__ __forceinline__ float widen(bfloat16 value) { return __bfloat162float(value); }
};

template <typename T>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  return bit_cast<uint32_t>(Pair<T>::round(low, high));
}

template <typename T>
__device__ __forceinline__ float2 widen_pair(uint32_t pair) {
  return {Pair<T>::widen(bit_cast<T>(uint16_t(pair))), Pair<T>::widen(bit_cast<T>(uint16_t(pair >> 16)))};
}

constexpr float kLog2E = 1.4426950409f;

__device__ __forceinline__ float negative_infinity() { return __uint_as_float(0xFF800000); }

__device__ __forceinline__ float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Calls `function` with a value of the chosen type.
template <typename Function>
cudaError_t with_type(bool is_bfloat16, Function function) {
  return is_bfloat16 ? function(bfloat16{}) : function(half{});
}

// (bits & mask) | set in one instruction; the compiler would spend two, as it has room for one constant only.
__device__ __forceinline__ uint32_t mask_and_set(uint32_t bits, uint32_t mask, uint32_t set) {
  constexpr int kTruthTable = (0xF0 & 0xCC) | 0xAA;
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(bits), "r"(mask), "r"(set), "n"(kTruthTable));
  return result;
}

}  // namespace awq
