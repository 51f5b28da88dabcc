// Warp-wide, shared-memory and tensor-core instructions of Turing and later cards.
#pragma once

#include "common/numeric.cuh"

namespace awq {

constexpr unsigned kAllLanes = 0xFFFFFFFF;

// Over each run of `kLanes` neighbouring lanes, which all get the result.
template <int kLanes = kWarpSize>
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int kLanes = kWarpSize>
__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

__device__ __forceinline__ uint32_t warp_max_unsigned(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
#endif
}

__device__ __forceinline__ int warp_sum_integer(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
#endif
}

// A barrier for some of the block's warps. Number 0 belongs to __syncthreads.
__device__ __forceinline__ void sync_warps(int number, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(warps * kWarpSize) : "memory");
}

// The shuffle tells the compiler that the value is the same in every lane.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ __forceinline__ int uniform_warp_index() { return uniform(threadIdx.x / kWarpSize); }

using SharedAddress = uint32_t;  // bytes

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint32_t load_shared_word(SharedAddress address) {
  uint32_t v;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
  return v;
}

__device__ __forceinline__ uint2 load_shared_uint2(SharedAddress address) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
  return v;
}

__device__ __forceinline__ uint4 load_shared_uint4(SharedAddress address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

__device__ __forceinline__ void store_shared(SharedAddress address, uint32_t v) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(v) : "memory");
}

__device__ __forceinline__ void store_shared(SharedAddress address, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

// Starts a copy of 16 bytes, or of zeros if not `valid`. Turing has no asynchronous copy, and copies at once.
__device__ __forceinline__ void copy_async(SharedAddress to, const void* from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
#else
  store_shared(to, valid ? *static_cast<const uint4*>(from) : uint4{});
#endif
}

// The same if `wanted`, with no branch.
__device__ __forceinline__ void copy_async_if(bool wanted, SharedAddress to, const void* from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{ .reg .pred p, zeros; setp.ne.u32 p, %2, 0; setp.eq.u32 zeros, %3, 0;\n"
      "@p cp.async.cg.shared.global [%0], [%1], 16, zeros; }" ::"r"(to),
      "l"(from), "r"(int(wanted)), "r"(int(valid))
      : "memory");
#else
  if (wanted) copy_async(to, from, valid);
#endif
}

// As `copy_async`, for 4 bytes.
__device__ __forceinline__ void copy_word_async(SharedAddress to, const void* from, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(valid ? 4 : 0) : "memory");
#else
  store_shared(to, valid ? *static_cast<const uint32_t*>(from) : 0);
#endif
}

__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until no more than this many of the thread's committed groups are in flight.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// A vector, or zeros. The compiler keeps such reads in their order, so a row of them is in flight together.
__device__ __forceinline__ uint4 load_if(bool wanted, const uint4* address) {
  uint4 v = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(address), "r"(int(wanted))
               : "memory");
  return v;
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address) : "memory");
}

// Whole vectors, as far as L2. Cards before Hopper ignore it.
__device__ __forceinline__ void prefetch_bulk(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Four 8 x 8 matrices of 16-bit values. Lane i names row i % 8 of matrix i / 8.
__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void load_transposed_matrices(uint32_t (&matrices)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row)
               : "memory");
}

// d[16 x 8] += a[16 x 16] * b[16 x 8]
template <typename T>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define AWQ_MMA(TYPE)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsHalf<T>) {
    AWQ_MMA("f16");
  } else {
    AWQ_MMA("bf16");
  }
#undef AWQ_MMA
#else
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
  }
#endif
}

// d[16 x 8] += a[16 x K] * b[K x 8], for unsigned a and signed b. K is 32 bytes or 64 nibbles.
template <int kBits>
__device__ __forceinline__ void integer_mma(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define AWQ_MMA(SHAPE, TURING_SHAPE, TYPES)                             \
  asm("mma.sync.aligned." SHAPE ".row.col.s32." TYPES                   \
      ".s32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#else
#define AWQ_MMA(SHAPE, TURING_SHAPE, TYPES)                                                                      \
  _Pragma("unroll") for (int r = 0; r < 4; ++r) asm("mma.sync.aligned." TURING_SHAPE ".row.col.s32." TYPES       \
                                                    ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(d[r % 2 * 2]), \
                                                    "+r"(d[r % 2 * 2 + 1]) : "r"(a[r]), "r"(r < 2 ? b0 : b1))
#endif
  if constexpr (kBits == 8) {
    AWQ_MMA("m16n8k32", "m8n8k16", "u8.s8");
  } else {
    AWQ_MMA("m16n8k64", "m8n8k32", "u4.s4");
  }
#undef AWQ_MMA
}

}  // namespace awq
