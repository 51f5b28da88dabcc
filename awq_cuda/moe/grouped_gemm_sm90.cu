// The grouped matmul on Hopper for longer runs.
//
// Persistent blocks work through CTA tiles of some outputs by one run. Each takes the narrowest wgmma that holds its
// run, so experts of unequal load waste little.
#include <algorithm>

#include "gemm/dispatch.cuh"
#include "gemm/schedule_sm90.cuh"
#include "moe/grouped.cuh"

namespace awq::moe {
namespace {

using namespace gemm;

constexpr int kStep = 16;  // tokens, from one width of wgmma to the next

template <int kRows_, int kMostTokens_, int kConsumerRegisters_>
struct Shape {
  static constexpr int kRows = kRows_, kMostTokens = kMostTokens_, kWidths = kMostTokens / kStep;
  static constexpr int kPanels = kRows / kPanelRows, kConsumerWarps = kRows / kSubpanelRows;
  static constexpr int kThreads = (kConsumerWarps + kWarpgroupWarps) * kWarpSize;
  static constexpr int kConsumerRegisters = kConsumerRegisters_;
};

// The shorter the runs, the more registers are left for tall CTA tiles, which read the tokens from L2 less often.
using Tall = Shape<256, 96, 112>;
using Square = Shape<192, 160, 160>;
using Wide = Shape<128, 192, 232>;

template <typename S>
struct Maps {
  TensorMap by_width[S::kWidths];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kProducerRegisters = 32;

// Calls `visit(run, first_panel)`.
template <typename S, typename Visit>
__device__ __forceinline__ void for_each_cta_tile(const Matmul& matmul, Visit visit) {
  const Raster raster = {ceil_div(matmul.all.outputs, S::kRows), matmul.run_count()};
  for (int tile = blockIdx.y; tile < raster.row_tiles * raster.token_tiles; tile += gridDim.y) {
    const auto [row_tile, index] = raster.place<S::kMostTokens>(tile);
    visit(matmul.run(index), row_tile * S::kPanels);
  }
}

template <typename S, typename P>
__device__ __forceinline__ void produce_weights(const Matmul& matmul, Pipeline pipeline) {
  const uint64_t policy = cache_policy(matmul.run_count() <= matmul.layer.experts);
  for_each_cta_tile<S>(matmul, [&](const Run& run, int first_panel) {
    stream_weights<P, S::kPanels>(pipeline, matmul.dense(run), first_panel, 0, matmul.all.k_tiles(), policy);
  });
}

// What an x tile holds past its run reaches only sums that are dropped.
template <typename S>
__device__ __forceinline__ void produce_activations(const Matmul& matmul, const Maps<S>& maps, Pipeline pipeline) {
  wait_for_previous_kernel();
  for_each_cta_tile<S>(matmul, [&](const Run& run, int) {
    const int steps = ceil_div(run.tokens, kStep);
#pragma unroll 1
    for (int k_tile = 0; k_tile < matmul.all.k_tiles(); ++k_tile, pipeline.advance()) {
      fill_activations(pipeline, maps.by_width[steps - 1], steps * kStep, run.first, k_tile, 1);
    }
  });
}

// The width is a branch around the wgmmas inside one loop: given a loop for each width, ptxas serializes them all.
template <typename T, typename S, int kLeast = 1, int kMost = S::kWidths, typename Sums>
__device__ __forceinline__ void start_narrowest(Sums& sums, uint32_t (&a)[kHalfSteps][4], SharedAddress x_tiles,
                                                int half, int steps) {
  constexpr int kMiddle = (kLeast + kMost) / 2;
  if constexpr (kLeast == kMost) {
    start_half<T>(reinterpret_cast<float (&)[kLeast * kStep / kBlockTokens][4]>(sums), a, x_tiles, half);
  } else if (steps <= kMiddle) {
    start_narrowest<T, S, kLeast, kMiddle>(sums, a, x_tiles, half, steps);
  } else {
    start_narrowest<T, S, kMiddle + 1, kMost>(sums, a, x_tiles, half, steps);
  }
}

template <typename T, typename S, typename P>
__device__ __forceinline__ void consume(const Matmul& matmul, Pipeline pipeline, int warp) {
  const int lane = threadIdx.x % kWarpSize;
  wait_for_previous_kernel();
  let_next_kernel_start();
  for_each_cta_tile<S>(matmul, [&](const Run& run, int first_panel) {
    const int steps = uniform(ceil_div(run.tokens, kStep));
    float sums[S::kMostTokens / kBlockTokens][4] = {};
    accumulate<T, P>(sums, pipeline, P::of(matmul.all), matmul.all.k_tiles(), warp, lane,
                     [&](auto& a, int half) { start_narrowest<T, S>(sums, a, pipeline.activations(), half, steps); });
    Epilogue<T>(matmul, run, first_panel * kPanelRows + warp * kSubpanelRows, lane).store(sums, steps * kStep);
  });
}

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <typename T, typename S, typename P>
__global__ void __launch_bounds__(S::kThreads, 1)
    wgmma_experts(const __grid_constant__ Matmul matmul, const __grid_constant__ Maps<S> maps, int stages,
                  int most_tokens) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char wgmma_experts_shared[];
  const Pipeline pipeline(shared_address(wgmma_experts_shared), 0, stages, kTileHalves * most_tokens * kSwizzleBytes,
                          S::kPanels * P::of(matmul.all).panel_bytes());
  pipeline.init_barriers(S::kConsumerWarps);
  __syncthreads();

  const int warp = uniform_warp_index();
  if (warp < S::kConsumerWarps) {
    raise_registers<S::kConsumerRegisters>();
    consume<T, S, P>(matmul, pipeline, warp);
  } else {
    lower_registers<kProducerRegisters>();
    if (warp == S::kConsumerWarps && elect_one()) produce_weights<S, P>(matmul, pipeline);
    if (warp == S::kConsumerWarps + 1 && elect_one()) produce_activations<S>(matmul, maps, pipeline);
  }
#endif
}

template <typename S>
cudaError_t launch(const Matmul& matmul, Cut cut, const Device& device, cudaStream_t stream) {
  const Problem& all = matmul.all;
  Maps<S> maps = {};
  for (int steps = 1; steps * kStep <= cut.most_tokens; ++steps) {
    AWQ_TRY(make_tensor_map(&maps.by_width[steps - 1], all.x, all.tokens, all.inputs, steps * kStep));
  }
  const int budget = device.shared_budget(1),
            stages = (budget - kBarrierBytes) / all.k_tile_bytes(S::kRows, cut.most_tokens);
  const Launch launch(device, dim3(1, device.sm_count), S::kThreads, budget, stream);
  return with_type_and_usual_packing(all, [&](auto type, auto packing) {
    return launch.run<wgmma_experts<decltype(type), S, decltype(packing)>>(matmul, maps, stages, cut.most_tokens);
  });
}

// Square CTA tiles are the quicker, unless they leave more SMs idle in the last round.
cudaError_t launch_square_or_wide(const Matmul& matmul, Cut cut, const Device& device, cudaStream_t stream) {
  constexpr double kSquareTime = 0.92;  // for each output, over a wide CTA tile's
  const auto rows_each_sm = [&](int rows) {
    return rows * ceil_div(matmul.layer.experts * ceil_div(matmul.all.outputs, rows), device.sm_count);
  };
  const bool square = kSquareTime * rows_each_sm(Square::kRows) < rows_each_sm(Wide::kRows);
  return (square ? launch<Square> : launch<Wide>)(matmul, cut, device, stream);
}

}  // namespace

// An expert that needs a second run is dequantized twice, so the longest run lies well above the mean.
Kernel wgmma_kernel(int tokens_each) {
  constexpr double kFullest = 0.82;
  if (tokens_each > kFullest * Square::kMostTokens) return {{Wide::kMostTokens, kStep}, launch<Wide>};
  if (tokens_each > kFullest * Tall::kMostTokens) return {{Square::kMostTokens, kStep}, launch_square_or_wide};
  return {{std::min(round_up(2 * tokens_each + kStep, kStep), Tall::kMostTokens), kStep}, launch<Tall>};
}

}  // namespace awq::moe
