// The W4A16 matmul on Hopper for a few tokens, where time goes to reading weights and to the gaps between kernels.
//
// There is one block an SM, small enough for the next kernel's block to wait beside it with its pipeline full. Panels
// are dealt out evenly to clusters of two blocks, which split K. A consumer warp has one panel, and one K tile of it in
// each stage. It uses mma.sync, which at these widths takes weights faster than wgmma does.
#include "common/launch.cuh"
#include "gemm/dispatch.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/mainloop_decode.cuh"
#include "gemm/pipeline_sm90.cuh"

namespace awq::gemm {
namespace {

constexpr int kConsumerWarps = 8;
constexpr int kThreads = (kConsumerWarps + kProducerWarps) * kWarpSize;
constexpr int kBlocksPerSm = 2;
constexpr int kMaxStageKTiles = 4;

template <int kTokens_>
struct Shape {
  static constexpr int kTokens = kTokens_;
  static constexpr int kBlocks = kTokens / kBlockTokens;
  static constexpr int kXTileBytes = kTokens * kSwizzleBytes;
  static constexpr int kSubpanelSumBytes = kBlocks * kSumBlockBytes,
                       kWarpSumBytes = kSubpanelsPerPanel * kSubpanelSumBytes;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// This block's work. A stage's weights are [panel][k_tile].
struct Share : SplitK {
  __device__ __forceinline__ Share(const Problem& problem, int stage_k_tiles)
      : SplitK(problem), stage_k_tiles(stage_k_tiles) {
    const int fewest = problem.panels() / gridDim.y, with_one_more = problem.panels() % gridDim.y;
    first_panel = blockIdx.y * fewest + min(int(blockIdx.y), with_one_more);
    panels = fewest + (blockIdx.y < with_one_more);
  }

  int stage_k_tiles, first_panel, panels;
};

template <typename P>
__device__ __forceinline__ void produce_weights(const Problem& problem, const Share& share, Pipeline pipeline) {
  const int bytes = P::of(problem).panel_bytes();
  const uint64_t policy = cache_policy(true);
  const int64_t panel_stride = int64_t(problem.k_tiles()) * bytes;
  const char* first_panel = static_cast<const char*>(problem.weight) + share.first_panel * panel_stride;
#pragma unroll 1
  for (int k_tile = share.first_k_tile; k_tile < share.end_k_tile; k_tile += share.stage_k_tiles, pipeline.advance()) {
    const int k_tiles = min(share.stage_k_tiles, share.end_k_tile - k_tile);
    fill_weights<kConsumerWarps>(pipeline, first_panel + k_tile * bytes, bytes, panel_stride, share.panels, k_tiles,
                                 share.stage_k_tiles, policy);
  }
}

template <typename S>
__device__ __forceinline__ void produce_activations(const TensorMap& x, const Share& share, Pipeline pipeline) {
  prefetch_tensor_map(x);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int k_tile = share.first_k_tile; k_tile < share.end_k_tile; k_tile += share.stage_k_tiles, pipeline.advance()) {
    fill_activations(pipeline, x, S::kTokens, 0, k_tile, min(share.stage_k_tiles, share.end_k_tile - k_tile));
  }
}

template <typename T, typename S, typename P>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Problem& problem, const Share& share, Pipeline pipeline, int warp)
      : problem_(problem), share_(share), pipeline_(pipeline), warp_(warp), lane_(threadIdx.x % kWarpSize),
        panel_(warp / share.stage_k_tiles), k_slice_(warp % share.stage_k_tiles) {}

  __device__ __forceinline__ void run() {
    wait_for_previous_kernel();
    const int first_row = (share_.first_panel + panel_) * kPanelRows + share_.index() * kSubpanelRows;
    const Epilogue<T> epilogue(problem_, first_row, 0, lane_);  // here, so that the loop hides the read of the bias
#pragma unroll 1
    for (int k_tile = share_.first_k_tile + k_slice_; k_tile < share_.end_k_tile;
         k_tile += share_.stage_k_tiles, pipeline_.advance()) {
      pipeline_.consumer_wait();
      const SharedAddress x_tiles = pipeline_.activations() + k_slice_ * kTileHalves * S::kXTileBytes;
      multiply_panel<T, P>(sums_, pipeline_.weights() + warp_ * P::of(problem_).panel_bytes(), x_tiles, lane_);
      pipeline_.consumer_release();
    }
    reduce_and_store(epilogue);
  }

 private:
  // Block s of the pair adds up subpanel s of each panel. Its inbox is [panel][sender][k_slice][block].
  __device__ __forceinline__ void reduce_and_store(const Epilogue<T>& epilogue) const {
    static_assert(kDecodeSplits == kSubpanelsPerPanel);
    const int parts = kDecodeSplits * share_.stage_k_tiles, own_part = share_.index() * share_.stage_k_tiles + k_slice_;
    const SharedAddress inbox = pipeline_.spare() + panel_ * parts * S::kSubpanelSumBytes + lane_ * kVectorBytes;
    const Barrier delivered = pipeline_.spare_barrier();
#pragma unroll
    for (int s = 0; s < kSubpanelsPerPanel; ++s) {
      const SharedAddress to = in_block(inbox + own_part * S::kSubpanelSumBytes, s);
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        send(to + block * kSumBlockBytes, sums_[s][block], {in_block(delivered.address, s)});
      }
    }
    if (k_slice_ > 0) return;

    delivered.wait(0);
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block) {
      float total[4] = {};
#pragma unroll
      for (int part = 0; part < kDecodeSplits * kMaxStageKTiles; ++part) {
        const SharedAddress from = inbox + part * S::kSubpanelSumBytes + block * kSumBlockBytes;
        add_partial_sums(total, part < parts ? load_partial_sums(from) : float4{});
      }
      epilogue.store(block, total);
    }
  }

  const Problem& problem_;
  const Share& share_;
  Pipeline pipeline_;
  const int warp_, lane_, panel_, k_slice_;  // the slice is this warp's K tile within a stage
  float sums_[kSubpanelsPerPanel][S::kBlocks][4] = {};
};

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <typename T, typename S, typename P>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    decode_matmul(const __grid_constant__ Problem problem, const __grid_constant__ TensorMap x, int stages,
                  int stage_k_tiles) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char decode_shared[];
  let_next_kernel_start();
  const Share share(problem, stage_k_tiles);
  // A block with nothing to do still holds its SM, or the next kernel would put two of its own there.
  if (share.panels == 0) return wait_for_previous_kernel();

  const int busy_warps = share.panels * stage_k_tiles, inbox_bytes = busy_warps * S::kWarpSumBytes;
  const Pipeline pipeline(shared_address(decode_shared), inbox_bytes, stages,
                          stage_k_tiles * kTileHalves * S::kXTileBytes, busy_warps * P::of(problem).panel_bytes());
  pipeline.init_barriers(busy_warps);
  if (threadIdx.x == 0) {
    pipeline.spare_barrier().init(1);
    fence_barrier_init();
  }
  __syncthreads();
  if (threadIdx.x == 0) pipeline.spare_barrier().arrive_expecting(inbox_bytes);
  meet_cluster();  // the other block's inbox must be ready

  const int warp = uniform_warp_index();
  if (warp < busy_warps) {
    Consumer<T, S, P>(problem, share, pipeline, warp).run();
  } else if (warp == kConsumerWarps) {
    if (elect_one()) produce_weights<P>(problem, share, pipeline);
  } else if (warp == kConsumerWarps + 1) {
    if (elect_one()) produce_activations<S>(x, share, pipeline);
  }
#endif
}

template <typename S>
cudaError_t launch(const Problem& problem, const Plan& plan, const Device& device, cudaStream_t stream) {
  TensorMap x;
  AWQ_TRY(make_tensor_map(&x, problem.x, problem.tokens, problem.inputs, S::kTokens));
  const Launch launch(device, dim3(plan.splits, plan.clusters), kThreads, plan.shared_bytes, stream, plan.splits);
  return with_type_and_packing(problem, [&](auto type, auto packing) {
    return launch.run<decode_matmul<decltype(type), S, decltype(packing)>>(problem, x, plan.stages, plan.stage_k_tiles);
  });
}

template <int kTokens>
Kernel kernel() {
  using S = Shape<kTokens>;
  constexpr int kRows = kConsumerWarps * kPanelRows, kSumBytes = kConsumerWarps * S::kWarpSumBytes;
  return {"decode", kRows, kTokens, kConsumerWarps, kMaxStageKTiles, kSumBytes, kBlocksPerSm, launch<S>};
}

}  // namespace

const std::vector<Kernel>& decode_kernels() {
  static const std::vector<Kernel> kernels = {kernel<8>(), kernel<16>()};
  return kernels;
}

}  // namespace awq::gemm
