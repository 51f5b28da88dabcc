// Per-head norm, rotary embedding and the cache write. A warp takes one head of one token.
#include "common/launch.cuh"
#include "common/warp.cuh"
#include "elementwise/elementwise.h"

namespace awq::elementwise {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;

// The places of the two values that turn together. Those that don't turn are simply taken two at a time.
__device__ __forceinline__ int2 places(const Rotary& rotary, int pair) {
  const bool neighbours = rotary.interleaved || pair >= rotary.rotated / 2;
  return neighbours ? int2{2 * pair, 2 * pair + 1} : int2{pair, pair + rotary.rotated / 2};
}

template <typename T, int kLanePairs>
__global__ void __launch_bounds__(kThreads)
    rotate_and_cache(const __grid_constant__ Rotary rotary, int blocks_per_token) {
  const int all_heads = rotary.heads + 2 * rotary.key_heads, lane = threadIdx.x % kWarpSize;
  const int token = blockIdx.x / blocks_per_token,
            head = blockIdx.x % blocks_per_token * kWarps + threadIdx.x / kWarpSize;
  const int key_head = head - rotary.heads, value_head = key_head - rotary.key_heads;
  const bool is_query = key_head < 0, is_value = value_head >= 0;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (head >= all_heads) return;

  const int position = rotary.positions[token], slot = rotary.slots[token];
  const T* from = static_cast<const T*>(rotary.qkv) + (int64_t(token) * all_heads + head) * rotary.head_size;
  float2 pairs[kLanePairs] = {};
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i) {
    const int pair = i * kWarpSize + lane;
    const int2 at = places(rotary, pair);
    if (pair < rotary.head_size / 2) pairs[i] = {Pair<T>::widen(from[at.x]), Pair<T>::widen(from[at.y])};
    squares += pairs[i].x * pairs[i].x + pairs[i].y * pairs[i].y;
  }

  const int known_position = min(max(position, 0), rotary.table_rows - 1);
  if (!is_query && (position != known_position || slot < 0 || slot >= rotary.cache_slots)) return;
  uint16_t* to = is_value ? rotary.values.at(slot, value_head)
                 : is_query
                     ? static_cast<uint16_t*>(rotary.q) + (int64_t(token) * rotary.heads + head) * rotary.head_size
                     : rotary.keys.at(slot, key_head);
  const float* norm = is_value ? nullptr : is_query ? rotary.query_norm : rotary.key_norm;
  const float scale = norm ? rsqrtf(warp_sum(squares) / rotary.head_size + rotary.eps) : 1.f;
  const float* cosines = rotary.cos_sin + int64_t(known_position) * rotary.rotated;
  const int turning_pairs = is_value ? 0 : rotary.rotated / 2;

  // All that is read comes before all that is written, so that the reads are in flight together.
  uint32_t results[kLanePairs];
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i) {
    const int pair = i * kWarpSize + lane;
    const int2 at = places(rotary, pair);
    float2 v = pairs[i];
    if (norm && pair < rotary.head_size / 2) v = {v.x * scale * norm[at.x], v.y * scale * norm[at.y]};
    if (pair < turning_pairs) {
      const float cosine = cosines[pair], sine = cosines[turning_pairs + pair];
      v = {v.x * cosine - v.y * sine, v.y * cosine + v.x * sine};
    }
    results[i] = round_pair<T>(v.x, v.y);
  }
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i) {
    const int pair = i * kWarpSize + lane;
    const int2 at = places(rotary, pair);
    if (pair < rotary.head_size / 2) to[at.x] = uint16_t(results[i]), to[at.y] = uint16_t(results[i] >> 16);
  }
}

}  // namespace

cudaError_t launch(const Rotary& rotary, const Device& device, cudaStream_t stream) {
  constexpr int kMostPairs = kMaxRotaryHeadSize / 2 / kWarpSize;
  const int blocks_per_token = ceil_div(rotary.heads + 2 * rotary.key_heads, kWarps);
  const Launch launch(device, line_of(int64_t(rotary.tokens) * blocks_per_token), kThreads, 0, stream);
  return with_type(rotary.bfloat16, [&](auto type) {
    using T = decltype(type);
    if (rotary.head_size <= kMaxRotaryHeadSize / 2) {
      return launch.run<rotate_and_cache<T, kMostPairs / 2>>(rotary, blocks_per_token);
    }
    return launch.run<rotate_and_cache<T, kMostPairs>>(rotary, blocks_per_token);
  });
}

}  // namespace awq::elementwise
