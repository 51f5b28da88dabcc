// The integer matmul on Hopper. Its int4 tensor cores are too slow to use, so 4-bit tokens come as bytes too.
//
// It is the W4A16 kernel's pipeline with another mainloop. A K tile of a token is one swizzled row, and a word of
// weights needs only a shift and two masks to become two registers of a fragment.
#include <algorithm>

#include "gemm/epilogue_sm90.cuh"
#include "gemm/schedule_sm90.cuh"
#include "integer/operands.cuh"

namespace awq::integer {
namespace {

using namespace gemm;

template <int kRows, int kTokens>
struct Shape : CtaTileShape<kRows, kTokens> {
  using CtaTile = CtaTileShape<kRows, kTokens>;
  static constexpr int kWeightBytes = CtaTile::kPanels * kPanelBytes, kStageBytes = CtaTile::kXTileBytes + kWeightBytes;
  static_assert(kTileInputs == kSwizzleBytes && kTokens <= kSpareTokenScales);

  // The producers' warps are part of a whole warpgroup, which hands its registers to three or four of consumers.
  static constexpr int kConsumers = CtaTile::kConsumerWarps / kWarpgroupWarps;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupWarps * kWarpSize;

  // The pipeline's spare bytes: the results, then each warpgroup's copy of the tokens' scales.
  static constexpr int kTokenScaleBytes = kTokens * sizeof(TokenScale);
  static constexpr int kSpareBytes = CtaTile::kOutputBytes + round_up(kConsumers * kTokenScaleBytes, 1024);
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kProducerRegisters = 32, kRegistersOfThree = 160, kRegistersOfFour = 112;

template <typename S>
__device__ __forceinline__ void produce_tokens(const TensorMap& x, const TileScheduler<S>& scheduler,
                                               Pipeline pipeline) {
  prefetch_tensor_map(x);
  wait_for_previous_kernel();
  scheduler.for_each_cta_tile([&](auto cta_tile) {
#pragma unroll 1
    for (int k_tile = cta_tile.first_k_tile; k_tile < cta_tile.end_k_tile; ++k_tile, pipeline.advance()) {
      pipeline.producer_acquire(S::kXTileBytes);
      tma_load(pipeline.activations(), x, cta_tile.first_token, k_tile * kSwizzleBytes / kValueBytes,
               pipeline.full_barrier());
    }
  });
}

// One half of a K tile is always running, so a stage is released only once the next one's first half has been started.
template <int kBlocks>
__device__ __forceinline__ void multiply(int (&sums)[kBlocks][4], Pipeline& pipeline, int k_tiles, int warp, int lane) {
  constexpr int kFragmentInputs = kHalfInputs / Bytes::kHalfFragments;
  Pipeline previous = pipeline;
  pin(sums);
  int k_tile = 0;
#pragma unroll 1
  do {
    pipeline.consumer_wait();
    const SharedAddress subpanel = pipeline.weights() + warp * kSubpanelBytes;
    const Codes<kWeightBits> codes[kTileHalves] = {load_codes<kWeightBits>(subpanel, 0, lane),
                                                   load_codes<kWeightBits>(subpanel, 1, lane)};
    const uint64_t x_tile = swizzled_operand(pipeline.activations());
#pragma unroll
    for (int half = 0; half < kTileHalves; ++half) {
      uint32_t a[Bytes::kHalfFragments][4];
#pragma unroll
      for (int i = 0; i < Bytes::kHalfFragments; ++i) Bytes::unpack(a[i], codes[half], i);
      pin(a);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < Bytes::kHalfFragments; ++i) {
        integer_wgmma(sums, a[i], advance_operand(x_tile, half * kHalfInputs + i * kFragmentInputs));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (half == 0 && k_tile > 0) previous.consumer_release();
    }
    previous = pipeline;
    pipeline.advance();
  } while (++k_tile < k_tiles);
  wgmma_wait<0>();
  pin(sums);
  previous.consumer_release();
}

// A consumer warp has one subpanel of each CTA tile.
template <typename T, typename S>
__device__ __forceinline__ void consume(const Problem& problem, const TensorMap& y, const TileScheduler<S>& scheduler,
                                        Pipeline pipeline, TokenScale* token_scales, int warp) {
  const int lane = threadIdx.x % kWarpSize;
  const TmaEpilogue<S> tma_epilogue(pipeline, warp, lane);
  token_scales += warp / kWarpgroupWarps * S::kTokens;
  wait_for_previous_kernel();
  let_next_kernel_start();
  scheduler.for_each_cta_tile([&](auto cta_tile) {
    const int first_row = cta_tile.first_panel * kPanelRows + warp * kSubpanelRows;
    // Here, so that the loop hides the reads of the rows' and tokens' scales and of the bias.
    const RowScales row_scales(problem, first_row, lane);
    const Epilogue<T> epilogue(problem, first_row, cta_tile.first_token, lane);
    if (const int token = threadIdx.x % (kWarpgroupWarps * kWarpSize) * 2; token < S::kTokens) {
      const TokenScale* from = static_cast<const TokenScale*>(problem.token_scales) + cta_tile.first_token;
      copy_async(shared_address(token_scales + token), from + token);
    }
    commit_copies();
    int sums[S::kBlocks][4] = {};
    multiply(sums, pipeline, cta_tile.end_k_tile - cta_tile.first_k_tile, warp, lane);
    wait_for_copies<0>();
    if (!scheduler.complete(sums, cta_tile, problem.scratch, warp)) return;

    float values[S::kBlocks][4];
    tma_epilogue.wait_until_free();
    row_scales.apply(values, sums, token_scales, lane);
    tma_epilogue.send(values, epilogue, y, cta_tile.first_token, first_row);
  });
  tma_epilogue.wait_until_sent();
}

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <typename T, typename S>
__global__ void __launch_bounds__(S::kThreads, 1)
    wgmma_matmul(const __grid_constant__ Problem problem, const __grid_constant__ TensorMap x,
                 const __grid_constant__ TensorMap y, const __grid_constant__ TileScheduler<S> scheduler, int stages) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char integer_wgmma_shared[];
  const Pipeline pipeline(shared_address(integer_wgmma_shared), S::kSpareBytes, stages, S::kXTileBytes,
                          S::kWeightBytes);
  pipeline.init_barriers(S::kConsumerWarps);
  __syncthreads();

  const int warp = uniform_warp_index();
  if (warp < S::kConsumerWarps) {
    if constexpr (S::kConsumers > 2) raise_registers<S::kConsumers == 3 ? kRegistersOfThree : kRegistersOfFour>();
    auto* token_scales = reinterpret_cast<TokenScale*>(integer_wgmma_shared + kBarrierBytes + S::kOutputBytes);
    consume<T>(problem, y, scheduler, pipeline, token_scales, warp);
  } else {
    if constexpr (S::kConsumers > 2) lower_registers<kProducerRegisters>();
    if (warp == S::kConsumerWarps && elect_one())
      produce_weights<S, KnownPacking<kWeightBits, kGroup>>(problem, scheduler, pipeline);
    if (warp == S::kConsumerWarps + 1 && elect_one()) produce_tokens(x, scheduler, pipeline);
  }
#endif
}

template <typename S>
cudaError_t launch(const Problem& problem, const Plan& plan, const Device& device, cudaStream_t stream) {
  if (problem.nibbles) return cudaErrorInvalidValue;
  TensorMap x, y;
  AWQ_TRY(make_tensor_map(&x, problem.x, problem.tokens, problem.inputs / kValueBytes, S::kTokens));  // as byte pairs
  AWQ_TRY(make_tensor_map(&y, problem.y, problem.tokens, problem.outputs, S::kTokens));
  const TileScheduler<S> scheduler = {plan.work, Raster::of(problem, S::kRows, S::kTokens)};
  const int shared_bytes = device.shared_budget(1);
  const int stages = std::min((shared_bytes - kBarrierBytes - S::kSpareBytes) / S::kStageBytes, kMaxPipelineStages);
  const Launch launch(device, dim3(1, plan.blocks), S::kThreads, shared_bytes, stream);
  return with_type(problem.bfloat16, [&](auto type) {
    return launch.run<wgmma_matmul<decltype(type), S>>(problem, x, y, scheduler, stages);
  });
}

template <int kRows, int kTokens>
Kernel kernel() {
  return {"wgmma", kRows, kTokens, kRows / kSubpanelRows, 1, launch<Shape<kRows, kTokens>>};
}

}  // namespace

const std::vector<Kernel>& wgmma_kernels() {
  static const std::vector<Kernel> kernels = {kernel<256, 128>(), kernel<192, 192>(), kernel<128, 128>(),
                                              kernel<128, 64>(), kernel<64, 64>()};
  return kernels;
}

}  // namespace awq::integer
