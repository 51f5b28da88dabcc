// Rotates queries and keys, and appends keys and values to a quantized cache. A warp takes one head of one token, and
// a lane every 32nd of its values.
#include "attention/attention.h"
#include "common/launch.cuh"
#include "common/warp.cuh"

namespace awq::attention {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kLaneValues = kMaxHeadSize / kWarpSize;

using Head = float[kLaneValues];

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

// The orthonormal Hadamard transform, on blocks of the largest power of two that divides the head.
__device__ __forceinline__ void rotate(Head& head, int size) {
  const int block = size & -size;
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    if (i * kWarpSize >= size) break;
    head[i] *= rsqrtf(float(block));
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      head[i] = __shfl_xor_sync(kAllLanes, head[i], distance) + (lane() & distance ? -head[i] : head[i]);
    }
  }
#pragma unroll
  for (int distance = 1; distance < kLaneValues; distance *= 2) {
    if (distance * kWarpSize >= block) break;
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      if (i & distance) continue;
      const float first = head[i], second = head[i | distance];
      head[i] = first + second, head[i | distance] = first - second;
    }
  }
}

template <typename T>
__device__ __forceinline__ float rounded(float value) {
  return Pair<T>::widen(Pair<T>::round(value, value).x);
}

template <typename T>
__device__ __forceinline__ void quantize(const Head& head, int size, int bits, uint16_t* units, uint32_t* grid) {
  float most = head[0], least = head[0];
  bool spoilt = isnan(head[0]);  // fmaxf would hide it
#pragma unroll
  for (int i = 1; i < kLaneValues; ++i) {
    if (i * kWarpSize < size) most = fmaxf(most, head[i]), least = fminf(least, head[i]), spoilt |= isnan(head[i]);
  }
  most = __any_sync(kAllLanes, spoilt) ? nanf("") : warp_max(most), least = -warp_max(-least);
  const float top = (1 << bits) - 1, middle = 1 << (bits - 1), exact_scale = (most - least) / top;
  const float scale = rounded<T>(exact_scale), centre = rounded<T>(least + middle * exact_scale);
  if (lane() == 0) *grid = round_pair<T>(scale, centre);

  const int field = lane() / kVectorValues % (16 / bits);
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    if (i * kWarpSize >= size) break;
    const float level = scale > 0 ? rintf((head[i] - centre) / scale) : 0.f;
    uint32_t unit = uint32_t(fminf(fmaxf(level + middle, 0.f), top)) << field * bits;
    unit |= __shfl_xor_sync(kAllLanes, unit, kVectorValues);
    if (bits == 4) unit |= __shfl_xor_sync(kAllLanes, unit, 2 * kVectorValues);
    const int vector = (i * kWarpSize + lane()) * bits / (8 * kVectorBytes);
    if (field == 0) units[vector * kVectorValues + lane() % kVectorValues] = uint16_t(unit);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    quantize_and_cache(const __grid_constant__ Append append, int blocks_per_token) {
  const int token = blockIdx.x / blocks_per_token,
            index = blockIdx.x % blocks_per_token * kWarps + threadIdx.x / kWarpSize;
  const bool is_query = index < append.heads, is_value = index >= append.heads + append.key_heads;
  const int key_head = is_query ? index / (append.heads / append.key_heads) : (index - append.heads) % append.key_heads;
  const int size = append.head_size;
  const int64_t offset =
      (is_query ? int64_t(token) * append.heads + index : int64_t(token) * append.key_heads + key_head) * size + lane();
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (index >= append.heads + 2 * append.key_heads) return;

  const int slot = append.slots[token];
  const T* from = static_cast<const T*>(is_query ? append.q : is_value ? append.v : append.k) + offset;
  Head head, offsets, scales;
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    const int value = min(i * kWarpSize, size - kWarpSize), channel = key_head * size + value + lane();
    head[i] = Pair<T>::widen(from[value]), offsets[i] = append.key_offsets[channel],
    scales[i] = append.key_scales[channel];
  }
  if (!is_value) {
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i)
      head[i] = is_query ? head[i] * scales[i] : __fdividef(head[i] - offsets[i], scales[i]);
    rotate(head, size);
  }

  if (is_query) {
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      if (i * kWarpSize < size) append.rotated_q[offset + i * kWarpSize] = uint16_t(round_pair<T>(head[i], 0.f));
    }
  } else if (slot >= 0 && slot < append.cache_slots) {
    const Cache &codes = is_value ? append.values : append.keys,
                &grids = is_value ? append.value_grids : append.key_grids;
    quantize<T>(head, size, append.bits, codes.at(slot, key_head),
                reinterpret_cast<uint32_t*>(grids.at(slot, key_head)));
  }
}

}  // namespace

cudaError_t launch(const Append& append, const Device& device, cudaStream_t stream) {
  const int blocks_per_token = ceil_div(append.heads + 2 * append.key_heads, kWarps);
  const Launch launch(device, line_of(int64_t(append.tokens) * blocks_per_token), kThreads, 0, stream);
  return with_type(append.bfloat16,
                   [&](auto type) { return launch.run<quantize_and_cache<decltype(type)>>(append, blocks_per_token); });
}

}  // namespace awq::attention
