// A block samples one row, and a thread takes every kThreads-th token.
//
// The best k tokens all reach the k-th best of the threads' own best. So with top-k, one more pass gathers a shortlist
// of little more than k in shared memory, and the draw never returns to the row.
#include "../../awq_common/pages.h"
#include "common/launch.cuh"
#include "common/warp.cuh"
#include "sampling/sampling.h"

namespace awq::sampling {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / kWarpSize;
constexpr int kShortlist = 2 * kThreads;
constexpr int kReadsInFlight = 16;

struct Shared {
  Heat by_warp[kWarps];  // or any smaller values
  Rank shortlist[kShortlist];
  int listed;
};

__device__ __forceinline__ Shared& shared() {
  extern __shared__ __align__(16) char sampling_shared[];
  return *reinterpret_cast<Shared*>(sampling_shared);
}

template <typename Value>
__device__ __forceinline__ Value from_lane(Value value, int distance) {
  return __shfl_xor_sync(kAllLanes, value, distance);
}

__device__ __forceinline__ Heat from_lane(const Heat& heat, int distance) {
  return {from_lane(heat.weight, distance), from_lane(heat.ratio, distance), from_lane(heat.leader, distance)};
}

// Joins the block's values, by a function that any order gives alike. Every thread gets the result.
template <typename Value, typename Join>
__device__ __forceinline__ Value over_block(Value value, Join join) {
  static_assert(kWarps == kWarpSize && sizeof(Value) <= sizeof(Heat));
  Value* by_warp = reinterpret_cast<Value*>(shared().by_warp);
  const auto over_warp = [&] {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) value = join(value, from_lane(value, distance));
  };
  over_warp();
  __syncthreads();  // the last result has been read
  if (threadIdx.x % kWarpSize == 0) by_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = by_warp[threadIdx.x % kWarpSize];
  over_warp();
  return value;
}

// Each thread's best, as candidates.
struct OwnBest {
  Rank rank;

  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    visit(rank);
  }
  __device__ __forceinline__ int total(int own) const { return __syncthreads_count(own); }
};

// A row's scores, or a shortlist of them.
template <typename T>
struct Scores {
  const T* logits;
  const float* adjusted;  // in their place, or null
  int vocabulary;
  const Rank* shortlist = nullptr;
  int listed = 0;

  __device__ __forceinline__ float logit(int token) const { return float(logits[token]); }

  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    if (shortlist) {
      for (int i = threadIdx.x; i < listed; i += kThreads) visit(shortlist[i]);
      return;
    }
    for (int first = threadIdx.x; first < vocabulary; first += kReadsInFlight * kThreads) {
      float scores[kReadsInFlight];
#pragma unroll
      for (int i = 0; i < kReadsInFlight; ++i) {
        const int token = min(first + i * kThreads, vocabulary - 1);
        scores[i] = adjusted ? adjusted[token] : logit(token);
      }
#pragma unroll
      for (int i = 0; i < kReadsInFlight; ++i) {
        if (first + i * kThreads < vocabulary) visit(rank_of(scores[i], first + i * kThreads));
      }
    }
  }

  __device__ __forceinline__ int total(int own) const {
    if (shortlist && listed <= kThreads) return __syncthreads_count(own);
    return over_block(own, [](int a, int b) { return a + b; });
  }

  __device__ __forceinline__ Heat total(const Heat& own) const {
    return over_block(own, [](Heat a, const Heat& b) { return a.weight += b.weight, a.enter(b.ratio, b.leader), a; });
  }
};

// Counts the tokens of the row's text in `seen` [vocabulary].
__device__ __forceinline__ void count_text(const Problem& problem, const SamplingRow& row, int* seen) {
  for (int token = threadIdx.x; token < problem.vocabulary; token += kThreads) seen[token] = 0;
  __syncthreads();
  const int slots = problem.page_count * kPageSlots, start = min(max(row.text_start, 0), slots);
  for (int i = threadIdx.x; i < min(row.text_length, slots - start); i += kThreads) {
    const int64_t slot = int64_t(problem.pages[(start + i) / kPageSlots]) * kPageSlots + (start + i) % kPageSlots;
    const int token = slot >= 0 && slot < problem.text_slots ? problem.text[slot] : kNoToken;
    if (token < 0 || token >= problem.vocabulary) continue;
    i < row.prompt_length ? atomicOr(seen + token, kInPrompt) : atomicAdd(seen + token, 1);
  }
  __syncthreads();
}

// The scores after the penalties, the mask and the biases, or null for a row that has none of them.
template <typename T>
__device__ __forceinline__ const float* adjust(const Problem& problem, const SamplingRow& row, const Scores<T>& raw) {
  const bool has_mask = row.mask >= 0 && row.mask < problem.mask_count;
  const int first_bias = min(max(row.bias_start, 0), problem.biases), end_bias = min(row.bias_end, problem.biases);
  if (!has_penalties(row) && !has_mask && first_bias >= end_bias) return nullptr;
  float* scores = problem.scores + int64_t(blockIdx.x) * problem.vocabulary;
  int* words = reinterpret_cast<int*>(scores);  // each token's count, until its score takes that place
  if (has_penalties(row)) count_text(problem, row, words);
  const uint32_t* mask = problem.masks + int64_t(row.mask) * ceil_div(problem.vocabulary, 32);
#pragma unroll 8
  for (int token = threadIdx.x; token < problem.vocabulary; token += kThreads) {
    const int seen = has_penalties(row) ? words[token] : 0;
    const float score = seen ? penalized(row, raw.logit(token), seen) : raw.logit(token);
    words[token] = __float_as_int(has_mask && !allows(mask, token) ? negative_infinity() : score);
  }
  __syncthreads();
  for (int i = first_bias + threadIdx.x; i < end_bias; i += kThreads) {
    const int token = problem.bias_tokens[i];
    if (token >= 0 && token < problem.vocabulary) atomicAdd(scores + token, problem.bias_values[i]);
  }
  __syncthreads();
  return scores;
}

// Leaves the candidates as they are if too many reach the floor.
template <typename T>
__device__ __forceinline__ void narrow(Scores<T>& candidates, Rank floor) {
  Rank* shortlist = shared().shortlist;
  int& listed = shared().listed;
  if (threadIdx.x == 0) listed = 0;
  __syncthreads();
  candidates.for_each([&](Rank rank) {
    if (rank < floor) return;
    if (const int place = atomicAdd(&listed, 1); place < kShortlist) shortlist[place] = rank;
  });
  __syncthreads();
  if (listed <= kShortlist) candidates.shortlist = shortlist, candidates.listed = listed;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) sample(const __grid_constant__ Problem problem) {
  wait_for_previous_kernel();
  const SamplingRow row = problem.settings[blockIdx.x];
  const T* logits = static_cast<const T*>(problem.logits) + int64_t(blockIdx.x) * problem.vocabulary;
  Scores<T> candidates = {logits, nullptr, problem.vocabulary};
  candidates.adjusted = adjust(problem, row, candidates);

  const auto higher = [](Rank a, Rank b) { return a > b ? a : b; };
  OwnBest own = {0};
  candidates.for_each([&](Rank rank) { own.rank = higher(own.rank, rank); });
  const Rank best = over_block(own.rank, higher);
  int token = is_finite(best) ? token_of(best) : kNoToken;
  if (token != kNoToken && !is_greedy(row)) {
    if (row.top_k > 0 && row.top_k <= kThreads) narrow(candidates, floor_of_best(own, row.top_k));
    token = draw(candidates, row, best);
  }
  if (threadIdx.x == 0) problem.tokens[blockIdx.x] = token;
}

}  // namespace

cudaError_t launch(const Problem& problem, const Device& device, cudaStream_t stream) {
  const Launch launch(device, line_of(problem.rows), kThreads, sizeof(Shared), stream);
  if (problem.float32) return launch.run<sample<float>>(problem);
  return with_type(problem.bfloat16, [&](auto type) { return launch.run<sample<decltype(type)>>(problem); });
}

}  // namespace awq::sampling
