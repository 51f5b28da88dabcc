// The grouped matmul on Hopper for runs of a few tokens, where time goes to reading weights.
//
// The panels of all runs are dealt out evenly to the blocks, and a block works through its own in passes of up to one
// panel a warp. In a shorter pass, several warps split a panel's K.
#include "gemm/dispatch.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/mainloop_decode.cuh"
#include "gemm/pipeline_sm90.cuh"
#include "moe/grouped.cuh"

namespace awq::moe {
namespace {

using namespace gemm;

constexpr int kConsumerWarps = 8;
constexpr int kThreads = (kConsumerWarps + kProducerWarps) * kWarpSize;
constexpr int kBlocksPerSm = 2;
constexpr int kMaxStageKTiles = 4;
constexpr int kTileActivationBytes = kTileHalves * kBlockTokens * kSwizzleBytes;
constexpr int kWarpSumBytes = kSubpanelsPerPanel * kSumBlockBytes;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kConsumerBarrier = 1;

// A stage's weights are [panel][k_tile], and warp w has the w-th of these.
struct Pass {
  Run run;
  int first_panel, panels, stage_k_tiles;
};

template <typename Visit>
__device__ __forceinline__ void for_each_pass(const Matmul& matmul, Visit visit) {
  const int run_panels = matmul.all.panels(), all_panels = matmul.run_count() * run_panels;
  const int fewest = all_panels / gridDim.x, with_one_more = all_panels % gridDim.x;
  int panel = blockIdx.x * fewest + min(int(blockIdx.x), with_one_more);
  const int end = panel + fewest + (blockIdx.x < with_one_more);
#pragma unroll 1
  while (panel < end) {
    const int first_panel = panel % run_panels,
              panels = min(min(end - panel, run_panels - first_panel), kConsumerWarps);
    const Pass pass = {matmul.run(panel / run_panels), first_panel, panels,
                       min(kConsumerWarps / panels, kMaxStageKTiles)};
    if (pass.run.tokens > 0) visit(pass);
    panel += panels;
  }
}

template <typename P>
__device__ __forceinline__ void produce_weights(const Matmul& matmul, Pipeline pipeline) {
  const int bytes = P::of(matmul.all).panel_bytes();
  const uint64_t policy = cache_policy(true);
  const int k_tiles = matmul.all.k_tiles();
  const int64_t panel_stride = int64_t(k_tiles) * bytes;
  for_each_pass(matmul, [&](const Pass& pass) {
    const char* first = static_cast<const char*>(matmul.dense(pass.run).weight) + pass.first_panel * panel_stride;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; k_tile += pass.stage_k_tiles, pipeline.advance()) {
      const auto from = [&](int panel) { return first + k_tile * bytes + panel * panel_stride; };
      fill_weights<kConsumerWarps>(pipeline, from, bytes, pass.panels, min(pass.stage_k_tiles, k_tiles - k_tile),
                                   pass.stage_k_tiles, policy);
    }
  });
}

// A lone token's second matmul gets no room on the card until the first has ended. So the first, as its own reads end,
// brings those weights as far as L2.
__device__ __forceinline__ void prefetch_second_weights(const Matmul& matmul) {
  const Layer& layer = matmul.layer;
  const int blocks_each = gridDim.x / layer.chosen, slot = blockIdx.x / max(blocks_each, 1);
  if (!matmul.is_first() || matmul.order.sorted || blocks_each == 0 || slot >= layer.chosen) return;
  const int64_t all = int64_t(ceil_div(layer.hidden, kPanelRows)) * ceil_div(layer.intermediate, kTileInputs) *
                      Packing{layer.down_bits, layer.down_group}.panel_bytes();
  const int64_t share = all / kVectorBytes / blocks_each * kVectorBytes;
  const Run run = matmul.run(slot);
  if (run.tokens == 0 || share == 0 || share > kMostPrefetchedBytes) return;
  prefetch_bulk(static_cast<const char*>(layer.down) + run.expert * all + blockIdx.x % blocks_each * share, int(share));
}

__device__ __forceinline__ void produce_activations(const Matmul& matmul, const TensorMap& x, Pipeline pipeline) {
  const int k_tiles = matmul.all.k_tiles();
  for_each_pass(matmul, [&](const Pass& pass) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; k_tile += pass.stage_k_tiles, pipeline.advance()) {
      fill_activations(pipeline, x, kBlockTokens, matmul.first_input(pass.run), k_tile,
                       min(pass.stage_k_tiles, k_tiles - k_tile));
    }
  });
}

// Leaves a panel's total in the first of its warps.
__device__ __forceinline__ void reduce(float (&sums)[kSubpanelsPerPanel][1][4], SharedAddress own, int k_slice,
                                       int k_slices) {
  sync_warps(kConsumerBarrier, kConsumerWarps);  // the last pass's sums have been read
#pragma unroll
  for (int s = 0; s < kSubpanelsPerPanel; ++s) store_partial_sums(own + s * kSumBlockBytes, sums[s][0]);
  sync_warps(kConsumerBarrier, kConsumerWarps);
#pragma unroll
  for (int other = 1; other < kMaxStageKTiles; ++other) {
    if (k_slice > 0 || other >= k_slices) break;
#pragma unroll
    for (int s = 0; s < kSubpanelsPerPanel; ++s)
      add_partial_sums(sums[s][0], load_partial_sums(own + other * kWarpSumBytes + s * kSumBlockBytes));
  }
}

template <typename T, typename P>
__device__ __forceinline__ void consume(const Matmul& matmul, Pipeline pipeline, int warp) {
  const int lane = threadIdx.x % kWarpSize, k_tiles = matmul.all.k_tiles();
  for_each_pass(matmul, [&](const Pass& pass) {
    const int panel = warp / pass.stage_k_tiles, k_slice = warp % pass.stage_k_tiles;
    const int own_end = panel < pass.panels ? k_tiles - k_slice : 0;
    float sums[kSubpanelsPerPanel][1][4] = {};
    wait_for_previous_kernel();
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; k_tile += pass.stage_k_tiles, pipeline.advance()) {
      pipeline.consumer_wait();
      const SharedAddress x_tiles = pipeline.activations() + k_slice * kTileActivationBytes;
      if (k_tile < own_end)
        multiply_panel<T, P>(sums, pipeline.weights() + warp * P::of(matmul.all).panel_bytes(), x_tiles, lane);
      pipeline.consumer_release();
    }
    if (pass.stage_k_tiles > 1)
      reduce(sums, pipeline.spare() + warp * kWarpSumBytes + lane * kVectorBytes, k_slice, pass.stage_k_tiles);
    if (panel >= pass.panels || k_slice > 0) return;
#pragma unroll
    for (int s = 0; s < kSubpanelsPerPanel; ++s) {
      moe::Epilogue<T>(matmul, pass.run, (pass.first_panel + panel) * kPanelRows + s * kSubpanelRows, lane)
          .store(sums[s]);
    }
  });
  wait_for_previous_kernel();  // even with nothing to do, so that this grid can't end before that one
}

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <typename T, typename P>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    decode_experts(const __grid_constant__ Matmul matmul, const __grid_constant__ TensorMap x, int stages) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char decode_experts_shared[];
  const Pipeline pipeline(shared_address(decode_experts_shared), kConsumerWarps * kWarpSumBytes, stages,
                          kMaxStageKTiles * kTileActivationBytes, kConsumerWarps * P::of(matmul.all).panel_bytes());
  pipeline.init_barriers(kConsumerWarps);
  if (threadIdx.x == 0) prefetch_tensor_map(x);
  __syncthreads();

  const int warp = uniform_warp_index();
  if (warp < kConsumerWarps) {
    consume<T, P>(matmul, pipeline, warp);
  } else if (warp == kConsumerWarps) {
    if (elect_one()) produce_weights<P>(matmul, pipeline), prefetch_second_weights(matmul);
  } else {
    matmul.wait_for_runs();
    let_next_kernel_start();
    if (elect_one()) produce_activations(matmul, x, pipeline);
  }
#endif
}

cudaError_t launch(const Matmul& matmul, Cut, const Device& device, cudaStream_t stream) {
  const Problem& all = matmul.all;
  TensorMap x;
  AWQ_TRY(make_tensor_map(&x, all.x, all.tokens, all.inputs, kBlockTokens));
  const int budget = device.half_budget();
  const int stage_bytes = kMaxStageKTiles * kTileActivationBytes + kConsumerWarps * all.packing().panel_bytes();
  const int stages = (budget - kBarrierBytes - kConsumerWarps * kWarpSumBytes) / stage_bytes;
  const Launch launch(device, dim3(device.sm_count * kBlocksPerSm), kThreads, budget, stream);
  return with_type_and_packing(all, [&](auto type, auto packing) {
    return launch.run<decode_experts<decltype(type), decltype(packing)>>(matmul, x, stages);
  });
}

}  // namespace

Kernel decode_kernel() { return {{kBlockTokens, kBlockTokens}, launch}; }

}  // namespace awq::moe
