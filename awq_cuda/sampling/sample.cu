// Sampling in two kernels, so that even one row's logits are read by many SMs.
//
// `survey` gives each warp a segment of a row. It applies the penalties, the mask and the biases, and leaves the
// segment's best token and the result of a race within it. `choose` gives each row a block, which joins those, and goes
// back only to the segments whose best token reaches a filter's cut.
#include "../../awq_common/pages.h"
#include "common/launch.cuh"
#include "common/warp.cuh"
#include "sampling/sampling.h"

namespace awq::sampling {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / kWarpSize;
constexpr int kSurveyThreads = 512;  // so that an SM has several blocks, and one's reads hide another's
constexpr int kLaneTokens = kSegmentTokens / kWarpSize, kBlockTokens = kSurveyThreads * kLaneTokens;
constexpr int kShortlist = kThreads;

struct SurveyShared {
  int seen[kBlockTokens];
  float biases[kBlockTokens];
};

struct ChooseShared {
  Heat by_warp[kWarps];  // or any smaller values
  Rank shortlist[kShortlist];
  int listed;
};

template <typename Shared>
__device__ __forceinline__ Shared& shared() {
  extern __shared__ __align__(16) char sampling_shared[];
  return *reinterpret_cast<Shared*>(sampling_shared);
}

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }

// Each kind of value is joined in a way that any order gives alike.
__device__ __forceinline__ int joined(int a, int b) { return a + b; }
__device__ __forceinline__ Rank joined(Rank a, Rank b) { return a > b ? a : b; }
__device__ __forceinline__ Heat joined(Heat a, const Heat& b) {
  a.weight += b.weight;
  a.enter(b.ratio, b.leader);
  return a;
}

template <typename Value>
__device__ __forceinline__ Value from_lane(Value value, int distance) {
  return __shfl_xor_sync(kAllLanes, value, distance);
}

__device__ __forceinline__ Heat from_lane(const Heat& heat, int distance) {
  return {from_lane(heat.weight, distance), from_lane(heat.ratio, distance), from_lane(heat.leader, distance)};
}

template <typename Value>
__device__ __forceinline__ Value over_warp(Value value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) value = joined(value, from_lane(value, distance));
  return value;
}

template <typename Value>
__device__ __forceinline__ Value over_block(Value value) {
  static_assert(kWarps == kWarpSize && sizeof(Value) <= sizeof(Heat));
  Value* by_warp = reinterpret_cast<Value*>(shared<ChooseShared>().by_warp);
  value = over_warp(value);
  __syncthreads();  // the last result has been read
  if (lane() == 0) by_warp[warp()] = value;
  __syncthreads();
  return over_warp(by_warp[lane()]);
}

// A warp's candidates: the tokens of one segment.
struct SegmentTokens {
  Rank ranks[kLaneTokens];  // 0 past the vocabulary

  template <typename Visit>
  __device__ __forceinline__ void for_each(Rank floor, Visit visit) const {
#pragma unroll
    for (const Rank rank : ranks) {
      if (rank && rank >= floor) visit(rank);
    }
  }
  __device__ __forceinline__ Heat total(const Heat& own) const { return over_warp(own); }
};

// A block's candidates, of which each thread has one, or none if its rank is 0.
struct OnePerThread {
  Rank rank;

  template <typename Visit>
  __device__ __forceinline__ void for_each(Rank floor, Visit visit) const {
    if (rank && rank >= floor) visit(rank);
  }
  __device__ __forceinline__ int total(int own) const { return __syncthreads_count(own); }
  __device__ __forceinline__ Heat total(const Heat& own) const { return over_block(own); }
};

// One row of the problem. As candidates, it is all of its tokens.
template <typename T>
struct Row {
  __device__ __forceinline__ Row(const Problem& problem, int index)
      : settings(problem.settings[index]), vocabulary(problem.vocabulary),
        segment_count(ceil_div(vocabulary, kSegmentTokens)),
        logits(static_cast<const T*>(problem.logits) + int64_t(index) * vocabulary),
        scores(problem.scores + int64_t(index) * vocabulary),
        segments(problem.segments + int64_t(index) * segment_count),
        has_mask(settings.mask >= 0 && settings.mask < problem.mask_count), first_bias(max(settings.bias_start, 0)),
        end_bias(min(settings.bias_end, problem.biases)),
        is_adjusted(has_penalties(settings) || has_mask || first_bias < end_bias) {}

  __device__ __forceinline__ bool races_whole() const { return !is_greedy(settings) && settings.top_k <= 0; }

  template <typename Value>
  __device__ __forceinline__ SegmentTokens read(const Value* from, int segment) const {
    SegmentTokens tokens;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int token = segment * kSegmentTokens + i * kWarpSize + lane();
      const float score = float(from[min(token, vocabulary - 1)]);
      tokens.ranks[i] = token < vocabulary ? rank_of(score, token) : 0;
    }
    return tokens;
  }

  // Likely tokens lie near each other, so neighbouring segments go to different warps.
  template <typename Visit>
  __device__ __forceinline__ void for_each(Rank floor, Visit visit) const {
    for (int first = warp(); first < segment_count; first += kThreads) {
      const int own = first + lane() * kWarps;
      for (unsigned left = __ballot_sync(kAllLanes, own < segment_count && segments[own].best >= floor); left;
           left &= left - 1) {
        const int segment = first + (__ffs(left) - 1) * kWarps;
        (is_adjusted ? read(scores, segment) : read(logits, segment)).for_each(floor, visit);
      }
    }
  }

  template <typename Value>
  __device__ __forceinline__ Value total(const Value& own) const {
    return over_block(own);
  }

  const SamplingRow settings;
  const int vocabulary, segment_count;
  const T* const logits;
  float* const scores;  // written only if the row is adjusted
  Segment* const segments;
  const bool has_mask;
  const int first_bias, end_bias;
  const bool is_adjusted;
};

// Writes the scores of the block's tokens, from `first` on. Each is written by the thread that will read it.
template <typename T>
__device__ __forceinline__ void adjust(const Problem& problem, const Row<T>& row, int first) {
  auto& [seen, biases] = shared<SurveyShared>();
  const auto is_own = [&](int token) { return token >= first && token < first + kBlockTokens; };
  for (int i = threadIdx.x; i < kBlockTokens; i += kSurveyThreads) seen[i] = 0, biases[i] = 0;
  __syncthreads();

  const int slots = problem.page_count * kPageSlots, start = min(max(row.settings.text_start, 0), slots);
  const int length = has_penalties(row.settings) ? min(row.settings.text_length, slots - start) : 0;
  for (int i = threadIdx.x; i < length; i += kSurveyThreads) {
    const int64_t slot = int64_t(problem.pages[(start + i) / kPageSlots]) * kPageSlots + (start + i) % kPageSlots;
    const int token = slot >= 0 && slot < problem.text_slots ? problem.text[slot] : kNoToken;
    if (!is_own(token)) continue;
    i < row.settings.prompt_length ? atomicOr(&seen[token - first], kInPrompt) : atomicAdd(&seen[token - first], 1);
  }
  for (int64_t i = int64_t(row.first_bias) + threadIdx.x; i < row.end_bias; i += kSurveyThreads) {
    if (const int token = problem.bias_tokens[i]; is_own(token)) biases[token - first] = problem.bias_values[i];
  }
  __syncthreads();

  const uint32_t* mask = problem.masks + int64_t(row.settings.mask) * ceil_div(row.vocabulary, 32);
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    const int own = warp() * kSegmentTokens + i * kWarpSize + lane(), token = first + own;
    if (token >= row.vocabulary) break;
    float score = float(row.logits[token]);
    if (seen[own]) score = penalized(row.settings, score, seen[own]);
    row.scores[token] = (row.has_mask && !allows(mask, token) ? negative_infinity() : score) + biases[own];
  }
  __syncwarp();  // a lane past the vocabulary reads the last token's
}

template <typename T>
__global__ void __launch_bounds__(kSurveyThreads) survey(const __grid_constant__ Problem problem, int row_blocks) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Row<T> row(problem, blockIdx.x / row_blocks);
  const int first = blockIdx.x % row_blocks * kBlockTokens, segment = first / kSegmentTokens + warp();
  if (row.is_adjusted) adjust(problem, row, first);
  if (segment >= row.segment_count) return;

  const SegmentTokens tokens = row.is_adjusted ? row.read(row.scores, segment) : row.read(row.logits, segment);
  Rank best = 0;
  tokens.for_each(0, [&](Rank rank) { best = joined(best, rank); });
  best = over_warp(best);
  const Heat heat = row.races_whole() && is_finite(best) ? race(tokens, row.settings, 0, best) : Heat{};
  if (lane() == 0) row.segments[segment] = {best, heat.leader, float(heat.weight), heat.ratio};
}

template <typename T>
__device__ __forceinline__ Heat join_races(const Row<T>& row, Rank best) {
  Heat heat;
  for (int i = threadIdx.x; i < row.segment_count; i += kThreads) {
    const Segment segment = row.segments[i];
    const float scale = weight_of(row.settings, segment.best, best);
    if (scale > 0) heat = joined(heat, {uint64_t(segment.weight * scale), segment.ratio * scale, segment.leader});
  }
  return over_block(heat);
}

// The best k tokens all reach the k-th best of the threads' own best, and few others do. They go to shared memory.
template <typename T>
__device__ __forceinline__ int draw_from_top_k(const Row<T>& row, Rank own_best, Rank best) {
  ChooseShared& memory = shared<ChooseShared>();
  if (threadIdx.x == 0) memory.listed = 0;
  const Rank floor = floor_of_best(OnePerThread{own_best}, row.settings.top_k);  // which synchronizes
  row.for_each(floor, [&](Rank rank) {
    if (const int place = atomicAdd(&memory.listed, 1); place < kShortlist) memory.shortlist[place] = rank;
  });
  __syncthreads();
  if (memory.listed > kShortlist) return settle(row, row.settings, best, first_race(row, row.settings, best));
  const OnePerThread listed = {threadIdx.x < memory.listed ? memory.shortlist[threadIdx.x] : 0};
  return settle(listed, row.settings, best, first_race(listed, row.settings, best));
}

template <typename T>
__global__ void __launch_bounds__(kThreads) choose(const __grid_constant__ Problem problem) {
  wait_for_previous_kernel();
  const Row<T> row(problem, blockIdx.x);
  Rank own_best = 0;
  for (int i = threadIdx.x; i < row.segment_count; i += kThreads) own_best = joined(own_best, row.segments[i].best);
  const Rank best = over_block(own_best);
  const int token = !is_finite(best)          ? kNoToken
                    : is_greedy(row.settings) ? token_of(best)
                    : row.races_whole()       ? settle(row, row.settings, best, join_races(row, best))
                                              : draw_from_top_k(row, own_best, best);
  if (threadIdx.x == 0) problem.tokens[blockIdx.x] = token;
}

template <typename T>
cudaError_t launch_both(const Problem& problem, const Device& device, cudaStream_t stream) {
  const int row_blocks = ceil_div(problem.vocabulary, kBlockTokens);
  const Launch surveying(device, line_of(int64_t(problem.rows) * row_blocks), kSurveyThreads, sizeof(SurveyShared),
                         stream);
  AWQ_TRY(surveying.run<survey<T>>(problem, row_blocks));
  return Launch(device, line_of(problem.rows), kThreads, sizeof(ChooseShared), stream).run<choose<T>>(problem);
}

}  // namespace

cudaError_t launch(const Problem& problem, const Device& device, cudaStream_t stream) {
  if (problem.float32) return launch_both<float>(problem, device, stream);
  return with_type(problem.bfloat16, [&](auto type) { return launch_both<decltype(type)>(problem, device, stream); });
}

}  // namespace awq::sampling
