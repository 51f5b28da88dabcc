// From a problem's run-time properties to template arguments.
//
// The more a kernel knows of the packing, the leaner its mainloop, and the more kernels there are to compile. So each
// family of kernels chooses how much it knows.
#pragma once

#include "common/numeric.cuh"
#include "gemm/w4a16.h"

namespace awq::gemm {

constexpr int kAny = 0;  // as bits or a group: the kernel reads them from the problem

template <int kBits_, int kGroup_>
struct KnownPacking {
  static constexpr int kBits = kBits_, kGroup = kGroup_;
  static __device__ __forceinline__ Packing of(const Problem& problem) {
    return {kBits == kAny ? problem.bits : kBits, kGroup == kAny ? problem.group : kGroup};
  }
};

template <int kBits, typename Function>
cudaError_t with_group(int group, Function function) {
  if (group == 32) return function(KnownPacking<kBits, 32>{});
  if (group == 64) return function(KnownPacking<kBits, 64>{});
  return function(KnownPacking<kBits, 128>{});
}

// These call `function` with a value of the activations' type, and a KnownPacking.

// It knows all.
template <typename Function>
cudaError_t with_type_and_packing(const Problem& problem, Function function) {
  return with_type(problem.bfloat16, [&](auto type) {
    return with_bits(problem.bits, [&](auto bits) {
      return with_group<decltype(bits)::value>(problem.group, [&](auto packing) { return function(type, packing); });
    });
  });
}

// It knows the bits, and the group too if they are 4, or with `kEveryGroup`.
template <bool kEveryGroup = false, typename Function>
cudaError_t with_type_and_bits(const Problem& problem, Function function) {
  return with_type(problem.bfloat16, [&](auto type) {
    return with_bits(problem.bits, [&](auto bits) {
      constexpr int kBits = decltype(bits)::value;
      if constexpr (kBits == 4 || kEveryGroup) {
        return with_group<kBits>(problem.group, [&](auto packing) { return function(type, packing); });
      } else {
        return function(type, KnownPacking<kBits, kAny>{});
      }
    });
  });
}

// It knows only whether the bits are 4, and if so whether the group is a K tile.
template <typename Function>
cudaError_t with_type_and_usual_packing(const Problem& problem, Function function) {
  return with_type(problem.bfloat16, [&](auto type) {
    if (problem.bits != 4) return function(type, KnownPacking<kAny, kAny>{});
    if (problem.group != kTileInputs) return function(type, KnownPacking<4, kAny>{});
    return function(type, KnownPacking<4, kTileInputs>{});
  });
}

}  // namespace awq::gemm
