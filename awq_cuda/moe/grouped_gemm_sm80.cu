// The grouped matmul on mma.sync, for every card from Turing on. The grid has room for the most runs possible.
#include <algorithm>

#include "gemm/mainloop_sm80.cuh"
#include "moe/grouped.cuh"

namespace awq::moe {
namespace {

template <typename T, typename S, typename P>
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
    gemm::MmaBlock<T, S, P>(problem, first_panel, 0, stages, shared_address(mma_experts_shared))
        .run([&](int first_row) { return Epilogue<T>(matmul, run, first_row, threadIdx.x % kWarpSize); });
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
  return gemm::with_type_and_usual_bits(matmul.all, [&](auto type, auto packing) {
    return launch.run<mma_experts<decltype(type), S, decltype(packing)>>(matmul, stages);
  });
}

// The first of the shapes whose runs are about a half longer than the mean, so that most experts need one. It is the
// last that fits the card if none are.
template <typename... Shapes>
Kernel choose(int tokens_each, const Layer& layer, const Device& device) {
  constexpr double kFullest = 0.72;
  const gemm::Packing widest = {std::max(layer.gate_up_bits, layer.down_bits),
                                std::min(layer.gate_up_group, layer.down_group)};
  const struct {
    Kernel kernel;
    int shared_bytes;
  } choices[] = {{{{Shapes::kTokens, Shapes::kTokens}, launch<Shapes>}, Shapes::least_shared_bytes(widest)}...};
  Kernel chosen = choices[0].kernel;
  for (const auto& [kernel, shared_bytes] : choices) {
    if (shared_bytes > device.shared_bytes_per_block) continue;
    chosen = kernel;
    if (tokens_each <= kFullest * kernel.cut.most_tokens) break;
  }
  return chosen;
}

}  // namespace

Kernel mma_kernel(int tokens_each, const Layer& layer, const Device& device) {
  using gemm::MmaShape;
  return choose<gemm::SmallestMmaShape, MmaShape<16, 4, 2, 2>, MmaShape<32, 4, 2, 1>, MmaShape<64, 4, 2, 1>>(
      tokens_each, layer, device);
}

}  // namespace awq::moe
