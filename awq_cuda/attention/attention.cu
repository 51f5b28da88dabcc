// Chooses the attention kernel. Where several blocks divide a sequence's keys, a second kernel merges their results
// in a fixed order.
#include <algorithm>

#include "attention/kernel.cuh"

namespace awq::attention {
namespace {

constexpr int kFewSplits = 4;

// A block takes one head of one token, a thread one value. Lane s weighs split s. With few splits it needs few
// registers, so that all blocks can wait beside attention's, and let the next kernel start.
template <typename T, int kMostSplits>
__global__ void __launch_bounds__(kMaxHeadSize) merge_splits(const __grid_constant__ Problem problem) {
  static_assert(kMostSplits <= kWarpSize);
  const int lane = threadIdx.x % kWarpSize, value = min(int(threadIdx.x), problem.head_size - 1);
  const int64_t first_part = int64_t(blockIdx.x) * problem.splits;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float parts[kMostSplits];
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split) {
    parts[split] = split < problem.splits ? problem.partial[(first_part + split) * problem.head_size + value] : 0.f;
  }
  const float log_weight = lane < problem.splits ? problem.log_weights()[first_part + lane] : negative_infinity();
  const float maximum = warp_max(log_weight), weight = exp2_fast(log_weight - reference_point(maximum));
  float sum = 0;
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split)
    sum = fmaf(parts[split], __shfl_sync(kAllLanes, weight, split), sum);
  const uint16_t result =
      uint16_t(round_pair<T>(sum * inverse_total(problem, blockIdx.x, maximum, warp_sum(weight)), 0.f));
  if (threadIdx.x < problem.head_size) problem.out[int64_t(blockIdx.x) * problem.head_size + value] = result;
}

Kernel choose_kernel(const Problem& problem, const Device& device) {
  return device.has_wgmma && problem.head_size <= kMaxWgmmaHeadSize && problem.bits == 16 ? wgmma_kernel(problem)
                                                                                          : mma_kernel(problem, device);
}

// A second key head saves a block's start, but a small grid would end on its longer blocks with the card half idle.
LaunchGrid lay_out(const Problem& problem, const Kernel& kernel, const Device& device, int splits) {
  constexpr int kManyRounds = 6;
  const int row_blocks = kernel.for_few_rows
                             ? ceil_div(problem.max_queries * problem.group(), kernel.rows)
                             : first_row_block(problem.tokens, problem.sequences, problem.group(), kernel.rows);
  const int64_t all = int64_t(kernel.for_few_rows ? problem.sequences : 1) * row_blocks * problem.key_heads;
  const bool in_pairs = kernel.takes_several_heads && problem.key_heads % 2 == 0 &&
                        all >= kManyRounds * kernel.blocks_per_sm * device.sm_count;
  const int block_heads = in_pairs ? 2 : 1;
  return {dim3(line_of(all / block_heads).x, splits), row_blocks, problem.key_heads / block_heads, block_heads};
}

}  // namespace

// As many as fill the card, but none with less than a piece to do.
int choose_splits(const Problem& problem, const Device& device) {
  const Kernel kernel = choose_kernel(problem, device);
  if (!kernel.for_few_rows) return 1;
  const int64_t keys = problem.window ? std::min(problem.window, problem.cache_slots) : problem.cache_slots;
  const int64_t to_fill =
      device.sm_count * kernel.blocks_per_sm / std::max(lay_out(problem, kernel, device, 1).blocks.x, 1u);
  return int(std::clamp<int64_t>(std::min(to_fill, keys / kernel.piece_keys), 1, kMaxSplits));
}

cudaError_t launch(const Problem& problem, const Device& device, cudaStream_t stream) {
  const Kernel kernel = choose_kernel(problem, device);
  Problem each_split = problem;
  if (problem.splits > 1) each_split.sinks = nullptr;  // a sink counts once, in the merge
  AWQ_TRY(kernel.launch(each_split, lay_out(problem, kernel, device, problem.splits), device, stream));
  if (problem.splits == 1) return cudaSuccess;
  const int threads = ceil_div(problem.head_size, kWarpSize) * kWarpSize;
  const Launch merging(device, line_of(int64_t(problem.tokens) * problem.heads), threads, 0, stream);
  return with_type(problem.bfloat16, [&](auto type) {
    using T = decltype(type);
    return problem.splits <= kFewSplits ? merging.run<merge_splits<T, kFewSplits>>(problem)
                                        : merging.run<merge_splits<T, kMaxSplits>>(problem);
  });
}

}  // namespace awq::attention
