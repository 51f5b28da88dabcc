// A stable counting sort of the slots by expert, in one launch.
//
// A block has a stretch of the slots. It counts all of them for itself, which is quicker than hearing from the others.
#include "common/warp.cuh"
#include "moe/grouped.cuh"

namespace awq::moe {
namespace {

constexpr int kWarps = 16, kThreads = kWarps * kWarpSize;

// For each expert.
struct Counts {
  int earlier[kMaxExperts];  // its slots before this block's
  int later[kMaxExperts];    // the rest
  int next[kMaxExperts];     // the place of its next slot
};

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

// Returns `total` plus the values of the lanes before, and adds all lanes' to `total`.
__device__ __forceinline__ int running_sum(int value, int& total) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane() >= distance) sum += before;
  }
  const int result = total + sum - value;
  total += __shfl_sync(kAllLanes, sum, kWarpSize - 1);
  return result;
}

// Calls `visit(expert, first, tokens)` in each lane of one warp. `first` is the place of the expert's first slot.
template <typename Visit>
__device__ __forceinline__ void for_each_expert(const Layer& layer, const Counts& counts, Visit visit) {
  int places = 0;
  for (int expert = lane(); expert < round_up(layer.experts, kWarpSize); expert += kWarpSize) {
    const int tokens = counts.earlier[expert] + counts.later[expert];
    visit(expert, running_sum(tokens, places), tokens);
  }
}

__device__ __forceinline__ void write_runs(const Layer& layer, const Order& order, Cut cut, const Counts& counts) {
  int all_runs = 0;
  for_each_expert(layer, counts, [&](int expert, int first, int tokens) {
    const bool is_long = tokens > cut.most_tokens;
    const int runs = is_long ? ceil_div(tokens, cut.most_tokens) : tokens > 0;
    const int length = is_long ? round_up(ceil_div(tokens, runs), cut.step) : tokens;
    Run* to = order.runs + running_sum(runs, all_runs);
    for (int i = 0; i < runs; ++i) to[i] = {expert, first + i * length, min(length, tokens - i * length)};
  });
  if (lane() == 0) *order.run_count = all_runs;
}

// Memory is idle until the routing is known. Where most experts will be in use and reading them takes all the time,
// any of their weights are worth having in L2.
__device__ __forceinline__ void prefetch_weights(const Layer& layer) {
  constexpr int kPieces = 1536, kPieceBytes = 8192;  // what the bus brings meanwhile
  const gemm::Problem gate_up = {{},
                                 {},
                                 {},
                                 {},
                                 0,
                                 layer.gate_up_outputs(),
                                 layer.hidden,
                                 layer.gate_up_bits,
                                 layer.gate_up_group,
                                 layer.bfloat16};
  const int64_t bytes = layer.experts * gate_up.weight_bytes();
  const int64_t stride = bytes / kPieces / kPieceBytes * kPieceBytes;
  const bool worthwhile = layer.slots() >= layer.experts && layer.slots() <= kFewTokensEach * layer.experts;
  if (!worthwhile || stride == 0 || lane() > 0) return;
  for (int piece = threadIdx.x / kWarpSize * gridDim.x + blockIdx.x; piece < kPieces; piece += kWarps * gridDim.x) {
    prefetch_bulk(static_cast<const char*>(layer.gate_up) + piece * stride, kPieceBytes);
  }
}

// By one warp. A slot that names no expert gets place 0, so that reading there is harmless.
__device__ __forceinline__ void place(const Layer& layer, const Order& order, int first, int end, Counts& counts) {
  for_each_expert(layer, counts,
                  [&](int expert, int first, int) { counts.next[expert] = first + counts.earlier[expert]; });
  for (int slot = first + lane(); slot - lane() < end; slot += kWarpSize) {
    const int expert = slot < end ? layer.indices[slot] : -1;
    const unsigned alike = __match_any_sync(kAllLanes, expert);
    const int rank = __popc(alike & ((1u << lane()) - 1));
    __syncwarp();
    if (slot < end) order.places[slot] = layer.is_expert(expert) ? counts.next[expert] + rank : 0;
    __syncwarp();
    if (layer.is_expert(expert) && rank == 0) counts.next[expert] += __popc(alike);
  }
}

// A warp takes one piece of one slot's token at a time.
__device__ __forceinline__ void copy_tokens(const Layer& layer, const Order& order, int first, int end) {
  constexpr int kAtOnce = 8, kPieceVectors = kAtOnce * kWarpSize;
  const int vectors = layer.hidden / kVectorValues, pieces = ceil_div(vectors, kPieceVectors);
  for (int piece = threadIdx.x / kWarpSize; piece < (end - first) * pieces; piece += kWarps) {
    const int slot = first + piece / pieces, v = piece % pieces * kPieceVectors + lane();
    const uint4* from = static_cast<const uint4*>(layer.x) + int64_t(slot / layer.chosen) * vectors + v;
    uint4* to = static_cast<uint4*>(layer.outer) + int64_t(order.places[slot]) * vectors + v;
    const bool wanted = layer.is_expert(layer.indices[slot]);
    uint4 values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) values[i] = load_if(v + i * kWarpSize < vectors, from + i * kWarpSize);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (wanted && v + i * kWarpSize < vectors) to[i * kWarpSize] = values[i];
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    sort_slots(const __grid_constant__ Layer layer, const Order order, Cut cut, int stretch) {
  extern __shared__ Counts sort_shared[];
  Counts& counts = sort_shared[0];
  const int first = blockIdx.x * stretch, end = min(first + stretch, layer.slots());
  for (int expert = threadIdx.x; expert < kMaxExperts; expert += kThreads)
    counts.earlier[expert] = counts.later[expert] = 0;
  __syncthreads();
  let_next_kernel_start();
  prefetch_weights(layer);
  wait_for_previous_kernel();

#pragma unroll 16
  for (int slot = threadIdx.x; slot < layer.slots(); slot += kThreads) {
    const int expert = layer.indices[slot];
    if (layer.is_expert(expert)) atomicAdd((slot < first ? counts.earlier : counts.later) + expert, 1);
  }
  __syncthreads();
  const int warp = uniform_warp_index();
  if (warp == 0) place(layer, order, first, end, counts);
  if (warp == 1 && blockIdx.x == 0) write_runs(layer, order, cut, counts);
  __syncthreads();
  copy_tokens(layer, order, first, end);
}

}  // namespace

cudaError_t sort(const Layer& layer, Cut cut, const Device& device, cudaStream_t stream) {
  const int stretch = ceil_div(layer.slots(), device.sm_count);
  const Launch launch(device, dim3(ceil_div(layer.slots(), stretch)), kThreads, sizeof(Counts), stream);
  return launch.run<sort_slots>(layer, Order(layer), cut, stretch);
}

}  // namespace awq::moe
