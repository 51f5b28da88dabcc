// The W4A16 matmul on Hopper for a few tokens, where time goes to reading weights and to the gaps between kernels.
//
// There is one block an SM, small enough for the next kernel's block to wait beside it with its pipeline full. Panels
// are dealt out evenly to clusters of two blocks, which split K. A consumer warp has one panel, and one K tile of it in
// each stage. It uses mma.sync, which at these widths takes weights faster than wgmma does. fused.h says
// what else it can do.
#include "common/launch.cuh"
#include "gemm/dispatch.cuh"
#include "gemm/epilogue_decode.cuh"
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

using Notes = NormNotes<kConsumerWarps>;
static_assert(sizeof(Notes) <= kBarrierBytes - kNotesOffset);

// This block's work. A stage's weights are [panel][k_tile]. With a gate, its panels are gate and up in turn.
struct Share : SplitK {
  __device__ __forceinline__ Share(const FusedProblem& problem, int stage_k_tiles)
      : SplitK(0, problem.k_tiles()), stage_k_tiles(stage_k_tiles), gated(problem.gated) {
    const int all = problem.panels() >> gated, fewest = all / gridDim.y, with_one_more = all % gridDim.y;
    first_panel = blockIdx.y * fewest + min(int(blockIdx.y), with_one_more);
    panels = fewest + (blockIdx.y < with_one_more) << gated;
    up_panels = gated ? all : 0;
  }

  // In the whole weight.
  __device__ __forceinline__ int place_of(int panel) const {
    return first_panel + (panel >> gated) + panel % 2 * up_panels;
  }

  int stage_k_tiles, gated, first_panel, panels, up_panels;
};

// While the previous kernel runs, it fills the stages and then brings every other stage to come as far as L2. The
// mainloop will then draw on L2 and on memory at once. Past one block of tokens that gains nothing: with x, an SM then
// reads as much as it can, wherever that comes from.
template <typename S, typename P>
__device__ __forceinline__ void produce_weights(const Problem& problem, const Share& share, Pipeline pipeline,
                                                int stages, Pacer pacer) {
  const int bytes = P::of(problem).panel_bytes(), step = share.stage_k_tiles, stage_bytes = share.panels * step * bytes;
  const uint64_t policy = cache_policy(true);
  const auto start = [&](int panel, int k_tile) {
    return static_cast<const char*>(problem.weight) + k_tile * bytes +
           int64_t(share.place_of(panel)) * (problem.k_tiles() * bytes);
  };
  const auto run = [&](int k_tile) { return min(step, share.end_k_tile - k_tile); };
  const int first_waiting = share.first_k_tile + stages * step;
#pragma unroll 1
  for (int k_tile = share.first_k_tile; k_tile < share.end_k_tile; k_tile += step, pipeline.advance()) {
    if (k_tile < first_waiting) pacer.admits(stage_bytes);
    if (S::kBlocks == 1 && k_tile == first_waiting) {
#pragma unroll 1
      for (int ahead = k_tile + step, sent = 0;
           ahead < share.end_k_tile && sent < kMostPrefetchedBytes && pacer.admits(stage_bytes);
           ahead += 2 * step, sent += stage_bytes) {
#pragma unroll 1
        for (int panel = 0; panel < share.panels; ++panel) prefetch_bulk(start(panel, ahead), run(ahead) * bytes);
      }
    }
    const auto from = [&](int panel) { return start(panel, k_tile); };
    fill_weights<kConsumerWarps>(pipeline, from, bytes, share.panels, run(k_tile), step, policy);
  }
}

template <typename S>
__device__ __forceinline__ void produce_activations(const TensorMap& x, const Share& share, Pipeline pipeline) {
  wait_for_previous_kernel();
  pipeline.start_barrier().arrive();
#pragma unroll 1
  for (int k_tile = share.first_k_tile; k_tile < share.end_k_tile; k_tile += share.stage_k_tiles, pipeline.advance()) {
    fill_activations(pipeline, x, S::kTokens, 0, k_tile, min(share.stage_k_tiles, share.end_k_tile - k_tile));
  }
}

template <typename T, typename S, typename P>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const FusedProblem& problem, const Share& share, Pipeline pipeline, Notes& notes,
                                      int warp)
      : problem_(problem), share_(share), pipeline_(pipeline), notes_(notes), warp_(warp),
        lane_(threadIdx.x % kWarpSize), panel_(warp / share.stage_k_tiles), k_slice_(warp % share.stage_k_tiles) {}

  __device__ __forceinline__ void run() {
    prepare();
#pragma unroll 1
    for (int k_tile = share_.first_k_tile + k_slice_; k_tile < share_.end_k_tile;
         k_tile += share_.stage_k_tiles, pipeline_.advance()) {
      pipeline_.consumer_wait();
      const SharedAddress x_tiles = pipeline_.activations() + k_slice_ * kTileHalves * S::kXTileBytes;
      multiply_panel<T, P>(sums_, pipeline_.weights() + warp_ * P::of(problem_).panel_bytes(), x_tiles, lane_);
      pipeline_.consumer_release();
    }
    send_sums();
    if (stores()) store();
  }

 private:
  // Block s of the pair adds up subpanel s of each panel. Its inbox is [panel][sender][k_slice][block].
  static_assert(kDecodeSplits == kSubpanelsPerPanel);
  __device__ __forceinline__ int warps() const { return share_.panels * share_.stage_k_tiles; }
  __device__ __forceinline__ int parts() const { return kDecodeSplits * share_.stage_k_tiles; }
  __device__ __forceinline__ bool stores() const { return k_slice_ == 0 && !(share_.gated & panel_); }
  __device__ __forceinline__ SharedAddress inbox(int panel, int part, int block) const {
    return pipeline_.spare() + (panel * parts() + part) * S::kSubpanelSumBytes + block * kSumBlockBytes +
           lane_ * kVectorBytes;
  }
  __device__ __forceinline__ DecodeEpilogue<T> epilogue() const {
    return {problem_, share_.place_of(panel_) * kPanelRows + share_.index() * kSubpanelRows, lane_};
  }

  // These reads are in flight beside those of the first activations.
  __device__ __forceinline__ void prepare() {
    if (kIsHalf<T> && problem_.residual) notes_.find_largest(problem_, warp_, warps(), lane_);
    wait_for_previous_kernel();
    if (stores()) epilogue().prefetch_constants();
    if (problem_.x_squares) notes_.find_factors(problem_, warp_, warps(), lane_);
    pipeline_.spare_barrier().arrive();
    if (!problem_.residual || !stores()) return;
#pragma unroll
    for (int i = 0; i < kSubpanelsPerPanel * S::kBlocks; ++i) {
      if (i / S::kBlocks == share_.index())
        epilogue().load_residual(i % S::kBlocks, sums_[i / S::kBlocks][i % S::kBlocks]);
    }
  }

  __device__ __forceinline__ void send_sums() const {
    wait_for_cluster();
#pragma unroll
    for (int s = 0; s < kSubpanelsPerPanel; ++s) {
      const SharedAddress to = in_block(inbox(panel_, share_.index() * share_.stage_k_tiles + k_slice_, 0), s);
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        send(to + block * kSumBlockBytes, sums_[s][block], {in_block(pipeline_.spare_barrier().address, s)});
      }
    }
  }

  __device__ __forceinline__ void add_up(float (&total)[4], int panel, int block) const {
#pragma unroll
    for (int part = 0; part < kDecodeSplits * kMaxStageKTiles; ++part) {
      add_partial_sums(total, part < parts() ? load_partial_sums(inbox(panel, part, block)) : float4{});
    }
  }

  __device__ __forceinline__ void store() const {
    DecodeEpilogue<T> out = epilogue();
    out.load_constants();
    pipeline_.spare_barrier().wait(0);  // for the inbox and the notes
    const float* const factors = problem_.x_squares ? notes_.factors : nullptr;
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block) {
      float total[4] = {}, up[4] = {};
      add_up(total, panel_, block);
      if (share_.gated) {
        add_up(up, panel_ + 1, block);
        out.store_gated(block, total, up, factors);
      } else if (problem_.residual) {
        out.store_normed(block, total, kIsHalf<T> ? notes_.weight_scale(warps()) : 1.f);
      } else {
        out.store(block, total, factors);
      }
    }
  }

  const FusedProblem& problem_;
  const Share& share_;
  Pipeline pipeline_;
  Notes& notes_;
  const int warp_, lane_, panel_, k_slice_;  // the slice is this warp's K tile within a stage
  float sums_[kSubpanelsPerPanel][S::kBlocks][4] = {};
};

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <typename T, typename S, typename P>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    decode_matmul(const __grid_constant__ FusedProblem problem, const __grid_constant__ TensorMap x, int stages,
                  int stage_k_tiles, int clocks_per_kilobyte) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char decode_shared[];
  let_next_kernel_start();
  if (threadIdx.x == kThreads - 1) prefetch_tensor_map(x);
  const Share share(problem, stage_k_tiles);
  // A block with nothing to do still holds its SM, or the next kernel would put two of its own there.
  if (share.panels == 0) return wait_for_previous_kernel();

  const int busy_warps = share.panels * stage_k_tiles, inbox_bytes = busy_warps * S::kWarpSumBytes;
  const Pipeline pipeline(shared_address(decode_shared), inbox_bytes, stages,
                          stage_k_tiles * kTileHalves * S::kXTileBytes, busy_warps * P::of(problem).panel_bytes());
  pipeline.init_barriers(busy_warps);
  if (threadIdx.x == 0) {
    pipeline.spare_barrier().init(1 + busy_warps * kWarpSize);
    pipeline.start_barrier().init(1);
    fence_barrier_init();
  }
  __syncthreads();
  if (threadIdx.x == 0) pipeline.spare_barrier().arrive_expecting(inbox_bytes);
  arrive_at_cluster();  // this block's inbox is ready

  const int warp = uniform_warp_index();
  if (warp < busy_warps) {
    Consumer<T, S, P>(problem, share, pipeline, *reinterpret_cast<Notes*>(decode_shared + kNotesOffset), warp).run();
  } else if (warp == kConsumerWarps) {
    const Pacer pacer(pipeline.start_barrier(), clocks_per_kilobyte);
    if (elect_one()) produce_weights<S, P>(problem, share, pipeline, stages, pacer);
  } else if (warp == kConsumerWarps + 1) {
    if (elect_one()) produce_activations<S>(x, share, pipeline);
  }
#endif
}

template <typename S>
cudaError_t launch_fused(const FusedProblem& problem, const Plan& plan, const Device& device, cudaStream_t stream) {
  TensorMap x;
  AWQ_TRY(make_tensor_map(&x, problem.x, problem.tokens, problem.inputs, S::kTokens));
  Launch launch(device, dim3(plan.splits, plan.clusters), kThreads, plan.shared_bytes, stream, plan.splits);
  launch.keep_blocks_apart(device, plan.clusters, plan.splits);
  return with_type_and_packing(problem, [&](auto type, auto packing) {
    return launch.run<decode_matmul<decltype(type), S, decltype(packing)>>(problem, x, plan.stages, plan.stage_k_tiles,
                                                                           Pacer::fair_share(device));
  });
}

template <int kTokens>
Kernel kernel() {
  using S = Shape<kTokens>;
  constexpr int kRows = kConsumerWarps * kPanelRows, kSumBytes = kConsumerWarps * S::kWarpSumBytes;
  const auto launch = [](const Problem& problem, const Plan& plan, const Device& device, cudaStream_t stream) {
    return launch_fused<S>({problem}, plan, device, stream);
  };
  return {"decode", kRows, kTokens, kConsumerWarps, kMaxStageKTiles, kSumBytes, 0, kBlocksPerSm, launch};
}

}  // namespace

const std::vector<Kernel>& decode_kernels() {
  static const std::vector<Kernel> kernels = {kernel<kBlockTokens>(), kernel<kMaxFusedTokens>()};
  return kernels;
}

cudaError_t launch(const FusedProblem& problem, const Device& device, cudaStream_t stream) {
  if (!device.has_wgmma) return cudaErrorInvalidValue;
  const auto start =
      problem.tokens <= kBlockTokens ? launch_fused<Shape<kBlockTokens>> : launch_fused<Shape<kMaxFusedTokens>>;
  return start(problem, fused_plan(problem, device), device, stream);
}

}  // namespace awq::gemm
