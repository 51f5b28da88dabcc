// The W4A16 matmul on mma.sync, for every card from Turing on. A block computes one CTA tile of y.
#include "gemm/mainloop_sm80.cuh"

namespace awq::gemm {
namespace {

template <typename T, typename S, typename P>
__global__ void __launch_bounds__(S::kThreads, kMmaBlocksPerSm)
    mma_matmul(const __grid_constant__ Problem problem, int stages) {
  extern __shared__ __align__(128) char mma_shared[];
  if constexpr (kHasTensorCores<T>) {
    const int token_tiles = ceil_div(problem.tokens, S::kTokens);
    const int first_panel = blockIdx.x / token_tiles * S::kRowWarps,
              first_token = blockIdx.x % token_tiles * S::kTokens;
    MmaBlock<T, S, P>(problem, first_panel, first_token, stages, shared_address(mma_shared)).run([&](int first_row) {
      return Epilogue<T>(problem, first_row, first_token, threadIdx.x % kWarpSize);
    });
  }
}

template <typename S>
cudaError_t launch(const Problem& problem, const Plan& plan, const Device& device, cudaStream_t stream) {
  const Launch launch(device, dim3(plan.clusters), S::kThreads, plan.shared_bytes, stream);
  return with_type_and_usual_bits(problem, [&](auto type, auto packing) {
    return launch.run<mma_matmul<decltype(type), S, decltype(packing)>>(problem, plan.stages);
  });
}

template <int... kParameters>
Kernel kernel() {
  using S = MmaShape<kParameters...>;
  return {"mma", S::kRows, S::kTokens, S::kWarps, S::kStageKTiles, S::kSumBytes, kMmaBlocksPerSm, launch<S>};
}

}  // namespace

const std::vector<Kernel>& mma_kernels() {
  static const std::vector<Kernel> kernels = {
      // tokens, warps along the rows, warps along the inputs, K tiles a stage
      kernel<64, 4, 2, 1>(), kernel<64, 2, 2, 1>(), kernel<32, 4, 2, 1>(), kernel<32, 1, 4, 2>(),
      kernel<16, 4, 2, 2>(), kernel<16, 1, 8, 4>(), kernel<8, 4, 2, 2>(),  kernel<8, 1, 8, 4>(),
  };
  return kernels;
}

}  // namespace awq::gemm
