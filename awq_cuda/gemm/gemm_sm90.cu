// The W4A16 matmul on Hopper for more than a few tokens.
//
// Consumer warpgroups dequantize one half of a K tile into registers while the tensor cores multiply the one before.
// Persistent blocks divide the CTA tiles as stream_k.h says. With very few, the blocks of a cluster may split one CTA
// tile's K instead, and reduce through distributed shared memory, which is quicker than through L2.
#include "gemm/dispatch.cuh"
#include "gemm/epilogue_sm90.cuh"
#include "gemm/schedule_sm90.cuh"

namespace awq::gemm {
namespace {

template <int kRows, int kTokens>
struct Shape : CtaTileShape<kRows, kTokens> {
  static constexpr int kSumBytes = kRows * kTokens * sizeof(float);
  static constexpr int kBlocksPerSm = kTokens <= 64 ? 2 : 1;
  static constexpr bool kIsForLongPrompts = kTokens == 128;  // the widest that every packing has room for

  // The widest sums need registers from the producers, whose warps are then part of a whole warpgroup.
  static constexpr bool kLendsRegisters = kTokens > 192;
  static constexpr int kThreads =
      (kRows / kSubpanelRows + (kLendsRegisters ? kWarpgroupWarps : kProducerWarps)) * kWarpSize;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

template <typename S>
__device__ __forceinline__ void produce_activations(const TensorMap& x, const TileScheduler<S>& scheduler,
                                                    Pipeline pipeline) {
  prefetch_tensor_map(x);
  scheduler.for_each_cta_tile([&](auto cta_tile) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int k_tile = cta_tile.first_k_tile; k_tile < cta_tile.end_k_tile; ++k_tile, pipeline.advance()) {
      fill_activations(pipeline, x, S::kTokens, cta_tile.first_token, k_tile, 1);
    }
  });
}

// A consumer warp. It has one subpanel of each CTA tile.
template <typename T, typename S, typename P>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Problem& problem, const TileScheduler<S>& scheduler, Pipeline pipeline,
                                      int warp)
      : problem_(problem), scheduler_(scheduler), pipeline_(pipeline), warp_(warp), lane_(threadIdx.x % kWarpSize) {}

  __device__ __forceinline__ void run(const TensorMap& y, bool staged_output) {
    wait_for_previous_kernel();
    let_next_kernel_start();  // no sooner, or its blocks would pile up on the SMs that this grid leaves free
    scheduler_.for_each_cta_tile([&](auto cta_tile) {
      const int first_row = cta_tile.first_panel * kPanelRows + warp_ * kSubpanelRows;
      Sums sums = {};
      accumulate<T, P>(sums, pipeline_, P::of(problem_), cta_tile.end_k_tile - cta_tile.first_k_tile, warp_, lane_,
                       [&](auto& a, int half) { start_half<T>(sums, a, pipeline_.activations(), half); });
      if (!scheduler_.complete(sums, cta_tile, problem_.scratch, warp_)) return;
      const Epilogue<T> epilogue(problem_, first_row, cta_tile.first_token, lane_);
      if (SplitK::count() > 1) {
        reduce_and_store(sums, epilogue);
      } else if (staged_output) {
        tma_epilogue().wait_until_free();
        tma_epilogue().send(sums, epilogue, y, cta_tile.first_token, first_row);
      } else {
        epilogue.store(sums);
      }
    });
    if (staged_output) tma_epilogue().wait_until_sent();
  }

 private:
  using Sums = float[S::kBlocks][4];

  __device__ __forceinline__ TmaEpilogue<S> tma_epilogue() const { return {pipeline_, warp_, lane_}; }

  // A cluster has one CTA tile only, so the stages are free to hold the partial sums.
  __device__ __forceinline__ void reduce_and_store(const Sums& sums, const Epilogue<T>& epilogue) const {
    const SharedAddress partial_sums = pipeline_.spare() + warp_ * S::kBlocks * kSumBlockBytes + lane_ * kVectorBytes;
    sync_warps(kConsumerBarrier, S::kConsumerWarps);
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block) {
      store_partial_sums(partial_sums + block * kSumBlockBytes, sums[block]);
    }
    sync_cluster();

    const int splits = SplitK::count();
    for (int block = (SplitK::index() + warp_) % splits; block < S::kBlocks; block += splits) {
      float4 parts[kMaxClusterSize];
      float total[4] = {};
#pragma unroll
      for (int split = 0; split < kMaxClusterSize; ++split) {
        parts[split] = split < splits ? load_from_block(partial_sums + block * kSumBlockBytes, split) : float4{};
      }
#pragma unroll
      for (const float4& part : parts) add_partial_sums(total, part);
      epilogue.store(block, total);
    }
    arrive_at_cluster(), wait_for_cluster();  // a block must outlive the reads of its shared memory
  }

  const Problem& problem_;
  const TileScheduler<S>& scheduler_;
  Pipeline pipeline_;
  const int warp_, lane_;
};

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <typename T, typename S, typename P>
__global__ void __launch_bounds__(S::kThreads, S::kBlocksPerSm)
    wgmma_matmul(const __grid_constant__ Problem problem, const __grid_constant__ TensorMap x,
                 const __grid_constant__ TensorMap y, const __grid_constant__ TileScheduler<S> scheduler, int stages,
                 bool staged_output) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char wgmma_shared[];
  const Pipeline pipeline(shared_address(wgmma_shared), staged_output ? S::kOutputBytes : 0, stages,
                          kTileHalves * S::kXTileBytes, S::kPanels * P::of(problem).panel_bytes());
  pipeline.init_barriers(S::kConsumerWarps);
  __syncthreads();

  const int warp = uniform_warp_index();
  if (warp < S::kConsumerWarps) {
    if constexpr (S::kLendsRegisters) raise_registers<kConsumerRegisters>();
    Consumer<T, S, P>(problem, scheduler, pipeline, warp).run(y, staged_output);
  } else {
    if constexpr (S::kLendsRegisters) lower_registers<kProducerRegisters>();
    if (warp == S::kConsumerWarps && elect_one()) produce_weights<S, P>(problem, scheduler, pipeline);
    if (warp == S::kConsumerWarps + 1 && elect_one()) produce_activations(x, scheduler, pipeline);
  }
#endif
}

template <typename S>
cudaError_t launch(const Problem& problem, const Plan& plan, const Device& device, cudaStream_t stream) {
  TensorMap x, y = {};
  AWQ_TRY(make_tensor_map(&x, problem.x, problem.tokens, problem.inputs, S::kTokens));
  if (plan.staged_output) AWQ_TRY(make_tensor_map(&y, problem.y, problem.tokens, problem.outputs, S::kTokens));
  Launch launch(device, dim3(plan.splits, plan.clusters), S::kThreads, plan.shared_bytes, stream, plan.splits);
  if (plan.blocks_per_sm > 1) launch.keep_blocks_apart(device, plan.clusters, plan.splits);
  const TileScheduler<S> scheduler = {plan.work, Raster::of(problem, S::kRows, S::kTokens)};
  return with_type_and_bits<S::kIsForLongPrompts>(problem, [&](auto type, auto packing) {
    constexpr auto kKernel = wgmma_matmul<decltype(type), S, decltype(packing)>;
    return launch.run<kKernel>(problem, x, y, scheduler, plan.stages, plan.staged_output);
  });
}

template <int kRows, int kTokens>
Kernel kernel() {
  using S = Shape<kRows, kTokens>;
  return {"wgmma", S::kRows, S::kTokens, S::kConsumerWarps, 1, S::kSumBytes, S::kBlocks, S::kBlocksPerSm, launch<S>};
}

}  // namespace

const std::vector<Kernel>& wgmma_kernels() {
  static const std::vector<Kernel> kernels = {
      kernel<64, 32>(),   kernel<64, 48>(),  kernel<64, 64>(),   kernel<128, 32>(),  kernel<128, 48>(),
      kernel<128, 64>(),  kernel<128, 96>(), kernel<128, 128>(), kernel<128, 160>(), kernel<128, 192>(),
      kernel<128, 256>(), kernel<192, 96>(), kernel<192, 128>(),
  };
  return kernels;
}

}  // namespace awq::gemm
