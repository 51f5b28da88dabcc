// Hopper's warpgroup matmul, with B in shared memory and A, as a rule, in registers.
#pragma once

#include "common/warp.cuh"

namespace awq {

constexpr int kWarpgroupWarps = 4;

// Orders register writes before the wgmmas that follow.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPendingGroups>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
}

// A warpgroup's share of the block's registers, for each thread. One gives up what the others take.
template <int kRegisters>
__device__ __forceinline__ void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Keeps the compiler from moving a register's reads and writes across a fence or a wait.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <typename Element, int kCount>
__device__ __forceinline__ void pin(Element (&array)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(array[i]);
}

// Options of `wgmma`.
constexpr int kTransposedB = 1, kOverwrite = 2;

// B as rows of 128 swizzled bytes, from a 1024-byte boundary: N rows or, if transposed, 16 rows in each of N / 64
// blocks that start `leading_bytes` apart.
__device__ __forceinline__ uint64_t swizzled_operand(SharedAddress start, uint64_t leading_bytes = 1024) {
  constexpr uint64_t kUnitBytes = 16, kEightRows = 1024 / kUnitBytes, kAddressMask = 0x3FFFF, kSwizzle128 = 1;
  return (start & kAddressMask) / kUnitBytes | leading_bytes / kUnitBytes << 16 | kEightRows << 32 | kSwizzle128 << 62;
}

// The address is in the low word, and never carries out of it.
__device__ __forceinline__ uint64_t advance_operand(uint64_t operand, int bytes) {
  uint2 words = bit_cast<uint2>(operand);
  words.x += bytes / 16;
  return bit_cast<uint64_t>(words);
}

// Inline PTX takes its operands one by one, so each width is spelled out, on top of the one before.
// clang-format off
#define AWQ_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define AWQ_NAMES_32 AWQ_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define AWQ_NAMES_48 AWQ_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define AWQ_NAMES_64 AWQ_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define AWQ_NAMES_80 AWQ_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define AWQ_NAMES_96 AWQ_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define AWQ_NAMES_112 AWQ_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define AWQ_NAMES_128 AWQ_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define AWQ_NAMES_144 AWQ_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define AWQ_NAMES_160 AWQ_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define AWQ_NAMES_176 AWQ_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define AWQ_NAMES_192 AWQ_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define AWQ_NAMES_224 AWQ_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define AWQ_NAMES_256 AWQ_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define AWQ_BLOCK(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define AWQ_BLOCKS_2(i) AWQ_BLOCK(i), AWQ_BLOCK(i + 1)
#define AWQ_SUMS_16 AWQ_BLOCKS_2(0)
#define AWQ_SUMS_32 AWQ_SUMS_16, AWQ_BLOCKS_2(2)
#define AWQ_SUMS_48 AWQ_SUMS_32, AWQ_BLOCKS_2(4)
#define AWQ_SUMS_64 AWQ_SUMS_48, AWQ_BLOCKS_2(6)
#define AWQ_SUMS_80 AWQ_SUMS_64, AWQ_BLOCKS_2(8)
#define AWQ_SUMS_96 AWQ_SUMS_80, AWQ_BLOCKS_2(10)
#define AWQ_SUMS_112 AWQ_SUMS_96, AWQ_BLOCKS_2(12)
#define AWQ_SUMS_128 AWQ_SUMS_112, AWQ_BLOCKS_2(14)
#define AWQ_SUMS_144 AWQ_SUMS_128, AWQ_BLOCKS_2(16)
#define AWQ_SUMS_160 AWQ_SUMS_144, AWQ_BLOCKS_2(18)
#define AWQ_SUMS_176 AWQ_SUMS_160, AWQ_BLOCKS_2(20)
#define AWQ_SUMS_192 AWQ_SUMS_176, AWQ_BLOCKS_2(22)
#define AWQ_SUMS_256 AWQ_SUMS_192, AWQ_BLOCKS_2(24), AWQ_BLOCKS_2(26), AWQ_BLOCKS_2(28), AWQ_BLOCKS_2(30)

// INPUTS are a, b, whether to add to d, the signs of a and b, and whether they are transposed.
#define AWQ_WGMMA_INSTRUCTION(N, TYPE, INPUTS, ...)                                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE                          \
               " {" AWQ_NAMES_##N "}, " INPUTS ";"                                                      \
               : AWQ_SUMS_##N : __VA_ARGS__, "l"(b),                                                    \
                 "n"(kOptions & kOverwrite ? 0 : 1), "n"(kOptions & kTransposedB ? 1 : 0))

// Starts d[64 x N] += a[64 x 16] * b[N x 16]'. Each warp holds 16 rows of a and d, laid out as for mma.sync.
#define AWQ_DEFINE_ANY_WGMMA(N, A, INPUTS, ...)                                                         \
  template <typename T, int kOptions = 0>                                                               \
  __device__ __forceinline__ void wgmma(float (&d)[N / 8][4], A, uint64_t b) {                          \
    if constexpr (kIsHalf<T>) {                                                                         \
      AWQ_WGMMA_INSTRUCTION(N, "f16", INPUTS, __VA_ARGS__);                                             \
    } else {                                                                                            \
      AWQ_WGMMA_INSTRUCTION(N, "bf16", INPUTS, __VA_ARGS__);                                            \
    }                                                                                                   \
  }
#define AWQ_DEFINE_WGMMA(N, INPUTS)                                                                     \
  AWQ_DEFINE_ANY_WGMMA(N, const uint32_t (&a)[4], INPUTS, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))

AWQ_DEFINE_WGMMA(16, "{%8,%9,%10,%11}, %12, %13, 1, 1, %14")
AWQ_DEFINE_WGMMA(32, "{%16,%17,%18,%19}, %20, %21, 1, 1, %22")
AWQ_DEFINE_WGMMA(48, "{%24,%25,%26,%27}, %28, %29, 1, 1, %30")
AWQ_DEFINE_WGMMA(64, "{%32,%33,%34,%35}, %36, %37, 1, 1, %38")
AWQ_DEFINE_WGMMA(80, "{%40,%41,%42,%43}, %44, %45, 1, 1, %46")
AWQ_DEFINE_WGMMA(96, "{%48,%49,%50,%51}, %52, %53, 1, 1, %54")
AWQ_DEFINE_WGMMA(112, "{%56,%57,%58,%59}, %60, %61, 1, 1, %62")
AWQ_DEFINE_WGMMA(128, "{%64,%65,%66,%67}, %68, %69, 1, 1, %70")
AWQ_DEFINE_WGMMA(144, "{%72,%73,%74,%75}, %76, %77, 1, 1, %78")
AWQ_DEFINE_WGMMA(160, "{%80,%81,%82,%83}, %84, %85, 1, 1, %86")
AWQ_DEFINE_WGMMA(176, "{%88,%89,%90,%91}, %92, %93, 1, 1, %94")
AWQ_DEFINE_WGMMA(192, "{%96,%97,%98,%99}, %100, %101, 1, 1, %102")
AWQ_DEFINE_WGMMA(256, "{%128,%129,%130,%131}, %132, %133, 1, 1, %134")

// The same with a in shared memory, laid out as an untransposed b is.
AWQ_DEFINE_ANY_WGMMA(64, uint64_t a, "%32, %33, %34, 1, 1, 0, %35", "l"(a))
AWQ_DEFINE_ANY_WGMMA(128, uint64_t a, "%64, %65, %66, 1, 1, 0, %67", "l"(a))

#undef AWQ_BLOCK
#define AWQ_BLOCK(i) "+r"(d[i][0]), "+r"(d[i][1]), "+r"(d[i][2]), "+r"(d[i][3])

// Starts d[64 x N] += a[64 x 32] * b[N x 32]', for signed bytes. CUDA 12.1 cannot mix them with unsigned ones.
#define AWQ_DEFINE_INTEGER_WGMMA(N, INPUTS)                                                                 \
  __device__ __forceinline__ void integer_wgmma(int (&d)[N / 8][4], const uint32_t (&a)[4], uint64_t b) {   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.s32.s8.s8 {" AWQ_NAMES_##N "}, " INPUTS ", 1;" \
                 : AWQ_SUMS_##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                      \
  }

AWQ_DEFINE_INTEGER_WGMMA(64, "{%32,%33,%34,%35}, %36")
AWQ_DEFINE_INTEGER_WGMMA(128, "{%64,%65,%66,%67}, %68")
AWQ_DEFINE_INTEGER_WGMMA(192, "{%96,%97,%98,%99}, %100")
// clang-format on

}  // namespace awq
