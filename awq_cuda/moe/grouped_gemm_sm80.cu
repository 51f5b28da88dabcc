// The grouped matmul on mma.sync, for every card from Turing on. The grid has room for the most runs possible.
#include <algorithm>

#include "gemm/mainloop_sm80.cuh"
#include "moe/grouped.cuh"

namespace awq::moe {
namespace {

template <typename T, typename S>
__global__ void __launch_bounds__(S::kThreads, gemm::kMmaBlocksPerSm)
    mma_experts(const __grid_constant__ Matmul matmul, int stages) {
  extern __shared__ __align__(128) char mma_experts_shared[];
  if constexpr (kHasTensorCores<T>) {
    const int row_tiles = ceil_div(matmul.all.outputs, S::kRows), index = blockIdx.x / row_tiles;
    wait_for_previous_kernel();
    if (index >= matmul.run_count()) return;
    const Run run = matmul.run(index);
    if (run.tokens == 0) return;
    const gemm::Problem problem = matmul.dense(run);
    const int first_panel = blockIdx.x % row_tiles * S::kRowWarps;
    gemm::MmaBlock<T, S>(problem, first_panel, 0, stages, shared_address(mma_experts_shared)).run([&](int first_row) {
      return Epilogue<T>(matmul, run, first_row, threadIdx.x % kWarpSize);
    });
  }
}

template <typename S>
cudaError_t launch(const Matmul& matmul, Cut cut, const Device& device, cudaStream_t stream) {
  const int slots = matmul.layer.slots();
  const int64_t most_runs =
      matmul.order.sorted ? std::min(slots, slots / cut.most_tokens + matmul.layer.experts) : slots;
  const int stage_bytes = S::kStageKTiles * matmul.all.k_tile_bytes(S::kRows, S::kTokens);
  const int stages =
      std::clamp(device.shared_budget(gemm::kMmaBlocksPerSm) / stage_bytes, gemm::kMinStages, gemm::kMaxMmaStages);
  const dim3 grid = line_of(most_runs * ceil_div(matmul.all.outputs, S::kRows));
  const Launch launch(device, grid, S::kThreads, std::max(stages * stage_bytes, S::kSumBytes), stream);
  return with_type(matmul.all.bfloat16,
                   [&](auto type) { return launch.run<mma_experts<decltype(type), S>>(matmul, stages); });
}

template <int... kParameters>
Kernel kernel() {
  using S = gemm::MmaShape<kParameters...>;
  return {{S::kTokens, S::kTokens}, launch<S>};
}

}  // namespace

// Runs are about a half longer than the mean, so that most experts need one.
Kernel mma_kernel(int tokens_each) {
  if (tokens_each <= kFewTokensEach) return kernel<8, 1, 8, 4>();
  if (tokens_each <= 2 * kFewTokensEach) return kernel<16, 4, 2, 2>();
  if (tokens_each <= 5 * kFewTokensEach) return kernel<32, 4, 2, 1>();
  return kernel<64, 4, 2, 1>();
}

}  // namespace awq::moe
