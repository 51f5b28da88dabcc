// The W4A16 matmul on mma.sync, for every card from Turing on but Hopper. Persistent blocks divide it as stream_k.h
// says.
#include "gemm/mainloop_sm80.cuh"
#include "gemm/raster.cuh"

namespace awq::gemm {
namespace {

template <typename T, int kTokens, typename P>
__global__ void __launch_bounds__(kMmaThreads, MmaShape{kTokens}.blocks_per_sm())
    mma_matmul(const __grid_constant__ Problem problem, const __grid_constant__ MmaLayout layout,
               const __grid_constant__ StreamK work, const __grid_constant__ Raster raster) {
  extern __shared__ __align__(128) char mma_shared[];
  if constexpr (kHasTensorCores<T> && !kIsHopperCode) {
    work.for_each_segment(blockIdx.x, gridDim.x, [&](const Segment& segment) {
      const auto [row_tile, token_tile] = raster.place<kTokens>(segment.tile);
      MmaBlock<T, kTokens, P>(problem, layout, shared_address(mma_shared))
          .run(row_tile * layout.panels(), token_tile * kTokens, segment, [&](int first_row, int first_token) {
            return Epilogue<T>(problem, first_row, first_token, threadIdx.x % kWarpSize);
          });
    });
  }
}

}  // namespace

cudaError_t launch_mma(const Problem& problem, const Plan& plan, const Device& device, cudaStream_t stream) {
  const Launch launch(device, dim3(plan.clusters), kMmaThreads, plan.shared_bytes, stream);
  const Raster raster = Raster::of(problem, plan.rows, plan.kernel->tokens);
  return with_mma_tokens(plan, [&](auto tokens) {
    return with_type_and_usual_packing(problem, [&](auto type, auto packing) {
      constexpr auto kKernel = mma_matmul<decltype(type), decltype(tokens)::value, decltype(packing)>;
      return launch.run<kKernel>(problem, MmaLayout(plan), plan.work, raster);
    });
  });
}

}  // namespace awq::gemm
